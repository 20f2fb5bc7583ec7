package proc

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// exitPollInterval is the time between checks for a process's exit, on a kernel without pidfds.
const exitPollInterval = 50 * time.Millisecond

// AwaitExitOf returns when a process has exited, or when ctx has ended. The process need not be our child.
func AwaitExitOf(ctx context.Context, pid int) {
	original, _ := Find(pid)
	hasExited := func() bool {
		current, err := Find(pid)
		if err != nil { // Find also fails when the supervisor is out of descriptors.
			return errors.Is(unix.Kill(pid, 0), unix.ESRCH)
		}
		pidWasReused := original.Start != 0 && current.Start != original.Start
		return current.Dead() || pidWasReused
	}
	if awaitPidfd(ctx, pid, hasExited) {
		return
	}
	for ctx.Err() == nil && !hasExited() {
		time.Sleep(exitPollInterval)
	}
}

// awaitPidfd waits for a process's exit without polling, so that two exits are seen in their true order. It returns
// false if no pidfd can be used, as before Linux 5.3.
func awaitPidfd(ctx context.Context, pid int, hasExited func() bool) bool {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	_ = unix.SetNonblock(fd, true) // Go's poller then waits for the descriptor, and no thread is blocked.
	file := os.NewFile(uintptr(fd), "pidfd")
	defer file.Close()
	stopWatchingCtx := context.AfterFunc(ctx, func() { file.Close() })
	defer stopWatchingCtx()
	raw, err := file.SyscallConn()
	if err == nil {
		err = raw.Read(func(uintptr) bool { return hasExited() })
	}
	return err == nil || ctx.Err() != nil
}
