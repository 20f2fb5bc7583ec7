// Package proc is the only code that starts, reaps, lists or signals processes. Begin reading at Start, in tree.go.
//
// In this package "the supervisor" and "we" are the stepwatch process that the user has started, "the command" is the
// first process of the job, and "the job" is the command with all its descendants.
//
// # The other processes of stepwatch
//
// Each of them is this same program, started again in another role.
//
//   - The keeper (sw-keeper) starts the command, and is the subreaper of one attempt and of nothing else. The job's
//     processes are therefore exactly the keeper's descendants, however they detach themselves. If the supervisor is
//     killed, the keeper ends the job. If the keeper is killed, the supervisor adopts the job.
//   - A witness (sw-witness) is an idle member of a process group, and reports the signals that it receives. The job
//     usually shares the supervisor's process group, and nothing in a signal says where the signal was aimed. If the
//     witness has received a signal too, the job already has that signal and must not get it a second time.
//   - A helper does one task that can hang or crash, such as a call into a GPU driver, under a deadline.
//   - The shell guard (sw-guard) is the helper that runs one of the user's shell commands. It ends the descendants of
//     that command if the supervisor is killed.
//
// # The files
//
// Running a job:
//
//	tree.go           Tree, the supervisor's handle on a running job
//	tree_keeper.go    how a Tree starts its keeper, listens to the keeper, and replaces a killed keeper
//	keeper.go         the keeper process, and the messages that it exchanges with the supervisor
//	takeover.go       replacing the command and its keeper by forks of the standby, for --warm-restart
//	standby.go        running the standby
//	history.go        the job's processes, remembered for a while after they have exited
//	kill.go           TERM, then KILL, until no process is left
//
// Signals and the terminal:
//
//	signals.go        which signals are forwarded, and the signal settings of this process
//	receiver.go       catching signals together with their senders
//	signals.c         the work on signals that the Go runtime offers no way to do
//	notify.go         which of the caught signals go to the event loop
//	forward.go        which processes a signal is forwarded to
//	signallog.go      matching our signals with those that the keeper or a witness has received
//	witness.go        the supervisor's handle on a witness
//	witness.c         the witness process
//	groupkill.go      recognising the job's own "kill 0"
//	owngroup.go       which commands are started in a process group of their own
//	jobcontrol.go     Ctrl-C, Ctrl-Z, fg and bg for a job outside our process group
//	terminal.go       the foreground group of the controlling terminal
//
// Any process:
//
//	process.go        one process, identified by its pid and its start time
//	table.go          all processes, by parent
//	files.go          the files that a process writes
//	scripts.go        the shell scripts that a command is about to run
//	peer.go           the process at the other end of a Unix socket
//	spawn.go          starting stepwatch's own children, with the right descriptors and variables
//	exec.go           finding and executing the user's command as a shell would
//	pidfd.go          waiting for the exit of a process that is not our child
//	reap.go           waiting for children without stealing each other's exit statuses
//	helper.go         running a helper
//	program.go        running a program that must clean up after itself, such as srun
//	shellguard.go     the shell guard process
//
// The resources of stepwatch itself:
//
//	limits.go         checking ulimit -n, and reserving threads
//	limits.c          keeping the Go runtime alive under ulimit -v, -d and -u
//	threadlimiter.go  bounding the threads that block on other processes
//	codepages.go      giving back memory after the start
package proc
