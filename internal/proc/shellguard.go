package proc

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// shellGuardName is the argv[0] of the process that runs a shell command for the supervisor.
const shellGuardName = "sw-guard"

// init runs the shell guard if argv[0] asks for it. Doing so here lets every program that uses a Helper act as the
// shell guard, test programs included.
func init() {
	if os.Args[0] != shellGuardName {
		return
	}
	exitCode, err := runShellGuard(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "cannot start /bin/sh:", err)
		exitCode = exitCannotExecute
	}
	os.Exit(exitCode)
}

// runShellGuard runs /bin/sh with the given arguments, and ends as the shell does: with the same exit code, or by the
// same signal. If the supervisor dies first, the guard ends all of the shell's descendants, even those that have
// detached themselves.
func runShellGuard(args []string) (exitCode int, err error) {
	SetProcessName(shellGuardName)
	if err := becomeSubreaper(); err != nil {
		return 0, err
	}
	// A scheduler signals every process of a job. The guard discards those signals, and leaves the reaction to the
	// shell.
	receiver, err := newSignalReceiver(func(receivedSignal) {})
	if err != nil {
		return 0, err
	}
	receiver.catchForwardedSignals()

	shellPID, err := syscall.ForkExec("/bin/sh", append([]string{"/bin/sh"}, args...), &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: childDescriptors(0, 1, 2),
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return 0, err
	}
	shellExited := make(chan syscall.WaitStatus, 1)
	empty := make(chan struct{})
	go func() {
		reapShellAndOrphans(shellPID, shellExited)
		close(empty)
	}()
	supervisorDied := make(chan struct{})
	go func() {
		awaitParentDeath()
		close(supervisorDied)
	}()

	var status syscall.WaitStatus
	select {
	case status = <-shellExited:
	case <-supervisorDied:
	}
	// The check is needed after the shell's exit too, because the supervisor's death can kill the shell by SIGPIPE.
	if parentIsDead() {
		endOwnDescendants(empty)
		return 1, nil
	}
	if status.Signaled() {
		_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // A core dump of the guard would be of no use.
		raise(status.Signal())
	}
	return ExitCode(status), nil
}

// reapShellAndOrphans reaps children until there are none. When the shell exits, the rest of the shell's process group
// is killed.
func reapShellAndOrphans(shellPID int, shellExited chan<- syscall.WaitStatus) {
	for {
		pid, found := awaitAnyExit()
		if !found {
			return
		}
		if pid != shellPID {
			reap(pid, unix.WALL)
			continue
		}
		_ = unix.Kill(-shellPID, unix.SIGKILL)
		shellExited <- reap(shellPID, 0)
		shellPID = 0 // Another process may get the same pid.
	}
}

// RunsInUserCommand reports whether this process descends from a shell command that another stepwatch is running.
// A variable could not tell that, since sbatch would carry the variable into jobs that such a command submits.
func RunsInUserCommand() bool {
	for pid := os.Getppid(); pid > 1; {
		ancestor, err := Find(pid)
		if err != nil {
			return false
		}
		if ancestor.Name == shellGuardName {
			return true
		}
		pid = ancestor.Parent
	}
	return false
}
