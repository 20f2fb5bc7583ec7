package proc

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// guardName is the argv[0] of the process that runs a shell command for the supervisor.
const guardName = "sw-guard"

// init runs the guard if argv[0] asks for it. Doing so here lets every program that uses a Helper act as the
// guard, test programs included.
func init() {
	if os.Args[0] != guardName {
		return
	}
	code, err := runGuard(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "cannot start /bin/sh:", err)
		code = 126
	}
	os.Exit(code)
}

// guard runs /bin/sh with the given arguments, and exits as the shell does. If the supervisor dies first, the
// guard ends all of the shell's descendants, even those that have detached themselves.
func runGuard(args []string) (int, error) {
	Rename(guardName)
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	// A scheduler signals every process of a job. The guard ignores those signals, and leaves the reaction to
	// the shell.
	signals, err := newReceiver(func(arrival) {})
	if err != nil {
		return 0, err
	}
	signals.catchPassedOn()

	shell, err := syscall.ForkExec("/bin/sh", append([]string{"/bin/sh"}, args...), &syscall.ProcAttr{
		Env: os.Environ(), Files: descriptors(0, 1, 2), Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return 0, err
	}
	exited := make(chan syscall.WaitStatus, 1)
	empty := make(chan struct{})
	go func() {
		reapBelowGuard(shell, exited)
		close(empty)
	}()
	orphaned := make(chan struct{})
	go func() {
		awaitParentsEnd(-1)
		close(orphaned)
	}()

	var status syscall.WaitStatus
	select {
	case status = <-exited:
	case <-orphaned:
	}
	if awaitParentsEnd(0) { // the supervisor's death may have killed the shell, by SIGPIPE
		sweep(descendants, empty, orphanGrace, 0, func() {})
		return 1, nil
	}
	if status.Signaled() {
		_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
		raise(status.Signal())
	}
	return ExitCode(status), nil
}

// reapBelowGuard reaps children until there are none. The shell's process group ends with the shell.
func reapBelowGuard(shell int, exited chan<- syscall.WaitStatus) {
	for {
		pid, found := awaitAnyExit()
		if !found {
			return
		}
		if pid != shell {
			wait(pid, unix.WALL)
			continue
		}
		_ = unix.Kill(-shell, unix.SIGKILL)
		exited <- wait(shell, 0)
		shell = 0
	}
}

// awaitParentsEnd waits for some milliseconds, or for ever if that is -1, and reports whether the parent of
// a helper is gone. The reading end of the helper's standard output closes with the parent.
func awaitParentsEnd(milliseconds int) bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: 1}}, milliseconds)
		if err == nil {
			return ready > 0
		}
	}
}

// descendants lists all processes below this one.
func descendants() []Process {
	all := readTable()
	return all.family(all[os.Getpid()])
}

// killDescendants kills all processes below a helper that is late. It does not wait for those that are
// beyond the reach of KILL.
func killDescendants(helper int) {
	// A guard that is stopped starts nothing, and stays there to inherit the orphans.
	_ = unix.Kill(helper, unix.SIGSTOP)
	killed := map[int]bool{}
	for giveUp := time.Now().Add(time.Second); time.Now().Before(giveUp); {
		before := len(killed)
		all := readTable()
		for _, p := range all.family(all[helper]) {
			p.Signal(unix.SIGKILL)
			killed[p.PID] = true
		}
		if len(killed) == before {
			return
		}
	}
}
