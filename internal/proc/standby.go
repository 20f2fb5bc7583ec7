package proc

import (
	"context"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// StandbyName is what ps shows for the standby of --warm-restart, and for those of its forks that wait to be used.
const StandbyName = "sw-standby"

// StandbyCommand describes how to start the standby.
type StandbyCommand struct {
	Argv, Env     []string
	Stdin, Stdout *os.File
}

// Run runs the standby until it exits or ctx ends, and returns its wait status. started is called with its pid.
//
// The standby stays in our session, so that its forks can join our process group. It has a group of its own, which the
// terminal's signals do not reach. The kernel kills the standby if we die.
func (c StandbyCommand) Run(ctx context.Context, started func(pid int)) (syscall.WaitStatus, error) {
	// Pdeathsig follows the thread that has started the child, so that thread must live until the child has exited.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	devNull, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return 0, err
	}
	defer devNull.Close()
	attr := &syscall.ProcAttr{
		Dir:   "/",
		Env:   c.Env,
		Files: []uintptr{c.Stdin.Fd(), c.Stdout.Fd(), devNull.Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL},
	}
	pid, err := ownedChildren.start(func() (int, error) { return syscall.ForkExec(c.Argv[0], c.Argv, attr) })
	if err != nil {
		return 0, &StartError{Command: c.Argv[0], Errno: errnoOf(err, unix.EINVAL)}
	}
	standby := findChild(pid)
	started(pid)
	stopWaiting := context.AfterFunc(ctx, func() { standby.Signal(unix.SIGKILL) })
	defer stopWaiting()
	awaitExit(pid)
	_ = unix.Kill(-pid, unix.SIGKILL) // An import may have started a process.
	return reap(pid, 0), nil
}
