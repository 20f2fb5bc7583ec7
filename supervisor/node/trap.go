package node

import (
	"syscall"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
)

// signalOf returns the signal that an exit code stands for, or 0. A wrapper script passes its child's signal
// on in this way.
func signalOf(code int) syscall.Signal {
	if code > 128 && code < 128+32 {
		return syscall.Signal(code - 128)
	}
	return 0
}

// endsJob reports whether a death by this signal means that someone has ended the job, or stopped reading it.
func endsJob(signal syscall.Signal) bool { return proc.Ends(signal) || signal == syscall.SIGPIPE }

// failureBehindTrap tells how a job had failed before it killed its own process group. It returns "" if
// nothing shows a failure.
//
// A wrapper with "trap 'kill 0' EXIT" dies of TERM after a success and after a crash alike, so its status
// says nothing. Such a job may have finished, so it is restarted only on evidence of a failure.
func (a *Attempt) failureBehindTrap(lastCommand int, gone []diagnose.RankExit) string {
	failure, commandKnown := a.failureBeforeGroupKill(lastCommand)
	if failure != "" {
		return failure
	}
	// The last command may be only the tee of a pipeline, so the ranks count too.
	for _, rank := range gone {
		failure, rankKnown := a.failureBeforeGroupKill(rank.PID)
		if failure != "" {
			return failure
		}
		// os._exit(0) also looks like a sudden death, so Sudden counts only if the last command's status is
		// unknown.
		looksFailed := rank.Error != "" || rank.Sudden && !commandKnown
		if looksFailed && !rankKnown && a.tree.EndedBeforeGroupKill(rank.PID) {
			return "a failure"
		}
	}
	return ""
}

// failureBeforeGroupKill describes a process's failure, or returns "". The answer is known if the process ended
// before the job killed its group, and the kernel tells how.
func (a *Attempt) failureBeforeGroupKill(pid int) (failure string, known bool) {
	status, known := a.tree.StatusOf(pid)
	if !known || !a.tree.EndedBeforeGroupKill(pid) {
		return "", false
	}
	code := proc.ExitCode(status)
	signal := signalOf(code)
	if code == 0 || endsJob(signal) {
		return "", true
	}
	return diagnose.DescribeExit(code, signal), true
}
