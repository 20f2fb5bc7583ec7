package proc

// #include <signal.h>
// #include <sys/wait.h>
//
// // exited_child returns the pid of a child that has exited, and leaves that child unreaped. It returns 0
// // if there is none, and -1 if there are no children at all.
// static int exited_child(int options) {
//   siginfo_t info = {0};
//   if (waitid(P_ALL, 0, &info, WEXITED | WNOWAIT | __WALL | options) < 0) return -1;
//   return info.si_pid;
// }
import "C"

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// orphanPause is the least time between two rounds of reaping orphans.
const orphanPause = 50 * time.Millisecond

// awaited holds the children whose exit status some code of ours is going to collect.
var awaited = awaitedChildren{pids: map[int]bool{}}

type awaitedChildren struct {
	mu   sync.Mutex
	pids map[int]bool
	// starting counts the children that may exist although their pids are not yet known.
	starting int
}

// start calls a function that starts a child and returns its pid. The caller must reap that child, and
// then call remove.
func (a *awaitedChildren) start(fork func() (int, error)) (int, error) {
	a.mu.Lock()
	a.starting++
	a.mu.Unlock()

	pid, err := fork()

	a.mu.Lock()
	defer a.mu.Unlock()
	a.starting--
	if err == nil {
		a.pids[pid] = true
	}
	return pid, err
}

func (a *awaitedChildren) add(pid int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pids[pid] = true
}

func (a *awaitedChildren) remove(pid int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.pids, pid)
}

// reapIfOrphan reaps a dead child that nobody is waiting for, and reports whether it has.
func (a *awaitedChildren) reapIfOrphan(pid int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.starting > 0 || a.pids[pid] {
		return false
	}
	// A thread that a look has halted shows as an exited child too. Waiting for that thread would discard
	// its pending signal.
	if p, err := Find(pid); err == nil && p.State != "Z" {
		return false
	}
	reaped, _ := syscall.Wait4(pid, nil, unix.WNOHANG|unix.WALL, nil)
	return reaped == pid
}

// startSelf starts this program in another role. The caller must wait for the child.
func startSelf(argv []string, attr *syscall.ProcAttr) (int, error) {
	return awaited.start(func() (int, error) { return syscall.ForkExec(self, argv, attr) })
}

// StartDetached starts this program in a role that outlives us. It gets a session of its own, and no
// descriptors but the given standard input and output.
func StartDetached(role string, stdin, stdout int) error {
	files := descriptors(uintptr(stdin), uintptr(stdout), closed)
	for inherited := 3; inherited < len(files); inherited++ {
		files[inherited] = closed
	}
	attr := &syscall.ProcAttr{Dir: "/", Env: Public(), Files: files, Sys: &syscall.SysProcAttr{Setsid: true}}
	_, err := syscall.ForkExec(self, []string{role}, attr)
	return err
}

// ReapOrphans starts to reap the children that we have not started. As a subreaper we inherit what the
// user's commands leave behind, and as PID 1 every orphan of the container. A plain wait for any child
// would steal the exit statuses of our own helpers.
func ReapOrphans() {
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for {
			pid := int(C.exited_child(C.WNOHANG))
			switch {
			case pid <= 0:
				<-exits
				time.Sleep(orphanPause)
			case !awaited.reapIfOrphan(pid):
				time.Sleep(orphanPause) // waitid keeps returning this child until its owner has reaped it
			}
		}
	}()
}

// awaitAnyExit returns the pid of a child that has exited, and leaves that child unreaped. It returns false
// once there are no children.
func awaitAnyExit() (int, bool) {
	for {
		pid, err := C.exited_child(0)
		if pid > 0 || !errors.Is(err, unix.EINTR) {
			return int(pid), pid > 0
		}
	}
}

// awaitExit returns once a child has exited, and leaves it unreaped. Until it is reaped, the child keeps its
// pid, and with that the id of its process group, from being reused.
func awaitExit(pid int) {
	var info unix.Siginfo
	for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WNOWAIT, nil)
	}
}

// wait reaps one child.
func wait(pid, options int) (status syscall.WaitStatus) {
	for {
		// A child also shows here while a snapshot halts it.
		reaped, err := syscall.Wait4(pid, &status, options, nil)
		if errors.Is(err, unix.EINTR) || err == nil && options&unix.WNOHANG == 0 && status.Stopped() {
			continue
		}
		if reaped != 0 {
			awaited.remove(pid)
		}
		return status
	}
}
