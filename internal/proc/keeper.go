package proc

import (
	"encoding/gob"
	"errors"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// KeeperName is the keeper's argv[0]. It avoids the word "stepwatch", and the job's arguments travel
// over a socket, so that a pkill aimed at either does not take the keeper along.
const KeeperName = "sw-keeper"

// orphanGrace is the time from TERM to KILL once the supervisor is gone.
const orphanGrace = 2 * time.Second

// order is what the supervisor tells the keeper. The first one starts the job.
type order struct {
	Argv, Env []string
	Ignored   uint64 // signals that the job inherits as ignored
	Blocked   uint64 // and as blocked
	Scratch   string // removed if the supervisor dies
	Release   bool   // exit, and leave the remaining processes running
}

// notice is what the keeper tells the supervisor. Only one field is set, except that Separated accompanies
// Started.
type notice struct {
	Started *Process
	// Separated means that the job was started in a process group of its own.
	Separated bool
	// Reaping is the pid of a process that the keeper is about to reap.
	Reaping int
	Failed  syscall.Errno
	Signal  syscall.Signal
	Exited  *struct{ Status syscall.WaitStatus }
	Empty   bool
}

// Keep is the keeper's main function. It returns once the attempt has no process left.
func Keep(args []string) error {
	if len(args) != 1 {
		return errors.New(KeeperName + " is started by stepwatch only")
	}
	fd, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	Rename(KeeperName)
	unix.CloseOnExec(fd)
	control := os.NewFile(uintptr(fd), "control")
	orders, notices := gob.NewDecoder(control), gob.NewEncoder(control)
	var job order
	if err := orders.Decode(&job); err != nil {
		return err
	}

	received := make(chan syscall.Signal, 16)
	signals, err := newReceiver(func(a arrival) { received <- a.signal })
	if err != nil {
		return err
	}
	signals.catchPassedOn()
	stopWatching := exitIfOrphaned(fd, job.Scratch)
	separated := needsOwnGroup(job.Argv)
	main, err := startJob(job, separated)
	stopWatching()
	if err != nil {
		errno := unix.EINVAL
		errors.As(err, &errno)
		return notices.Encode(notice{Failed: errno})
	}
	signals.catchPassedOn() // again, for those that the job had to inherit as ignored
	_ = notices.Encode(notice{Started: &main, Separated: separated})

	released, orphaned, empty := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		var next order
		if orders.Decode(&next) == nil && next.Release {
			close(released)
			return
		}
		close(orphaned)
	}()
	go func() {
		for sig := range received {
			_ = notices.Encode(notice{Signal: sig})
		}
	}()
	go func() {
		reap(main.PID, notices)
		close(empty)
	}()

	select {
	case <-released:
		return nil
	case <-empty:
		if notices.Encode(notice{Empty: true}) == nil {
			return nil
		}
	case <-orphaned:
		sweep(descendants, empty, orphanGrace, 0, func() {})
	}
	return os.RemoveAll(job.Scratch)
}

// startJob starts the job in the supervisor's process group, unless it is to be separated from that. It
// then moves the keeper out of the way: out of that group, and off the job's descriptors.
func startJob(job order, separated bool) (Process, error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return Process{}, err
	}
	for sig := syscall.Signal(1); sig <= lastSignal; sig++ {
		// With CHLD ignored the kernel would discard the job's exit status.
		if job.Ignored&bit(sig) != 0 && sig != unix.SIGCHLD {
			signal.Ignore(sig)
		}
	}
	files := descriptors(0, 1, 2)
	attr := &syscall.ProcAttr{Env: job.Env, Files: files, Sys: &syscall.SysProcAttr{Setpgid: separated}}
	var pid int
	var err error
	withSignalMask(job.Blocked, func() {
		pid, err = execute(job.Argv, attr)
	})
	if err != nil {
		return Process{}, err
	}
	leaveGroup()
	if null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
		for _, fd := range files {
			if fd != closed {
				_ = unix.Dup3(null, int(fd), 0)
			}
		}
	}
	main, _ := Find(pid)
	main.PID = pid
	return main, nil
}

// leaveGroup moves the keeper to where a KILL for the supervisor's process group misses it.
//
// On a terminal the keeper stays in the session. Otherwise a group that the job makes would be an orphaned
// process group. There a read from the terminal fails at once, instead of waiting until we have put the
// group in the foreground.
func leaveGroup() {
	tty := openTerminal()
	defer tty.close()
	if tty.exists() {
		_ = unix.Setpgid(0, 0)
	} else {
		_, _ = unix.Setsid()
	}
}

// reap collects children until there are none, which for a subreaper means no descendant at all.
func reap(main int, notices *gob.Encoder) {
	for {
		pid, found := awaitAnyExit()
		if !found {
			return
		}
		// Report the pid before reaping it. The supervisor can then always identify a signal's sender,
		// either in /proc or from this notice.
		_ = notices.Encode(notice{Reaping: pid})
		status := wait(pid, unix.WALL)
		if pid == main {
			_ = notices.Encode(notice{Exited: &struct{ Status syscall.WaitStatus }{status}})
			main = 0
		}
	}
}

// sweep ends the listed processes: TERM, and after grace and reprieve KILL, again and again, since they
// may fork while it scans. It gives up after patience (never, if that is 0) and returns those that are left.
func sweep(list func() []Process, empty <-chan struct{}, grace, patience time.Duration, reprieve func()) []Process {
	if grace > 0 {
		for _, p := range list() {
			p.Signal(unix.SIGTERM)
			p.Signal(unix.SIGCONT) // a stopped process handles TERM only once it runs
		}
		select {
		case <-empty:
			return nil
		case <-time.After(grace):
			reprieve()
		}
	}
	// Pauses are added up, not read from the clock, so that a suspension makes no survivors.
	var waited time.Duration
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		left := list()
		if patience > 0 && waited >= patience {
			return left
		}
		for _, p := range left {
			p.Signal(unix.SIGKILL)
		}
		select {
		case <-empty:
			return nil
		case <-time.After(pause):
			waited += pause
		}
	}
}
