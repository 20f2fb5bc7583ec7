package proc

// #include <signal.h>
// #include <sys/wait.h>
//
// // exited_child returns the pid of a child that has exited, and leaves that child unreaped. It returns 0 if no child
// // has exited, and -1 if there are no children at all.
// static int exited_child(int options) {
//   siginfo_t info = {0};
//   if (waitid(P_ALL, 0, &info, WEXITED | WNOWAIT | __WALL | options) < 0) {
//     return -1;
//   }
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

// orphanReapPause is the least time between two rounds of reaping orphans.
const orphanReapPause = 50 * time.Millisecond

// ownedChildren holds the children whose exit status some code of ours is going to collect. It is global because the
// kernel keeps one list of children for the whole process.
var ownedChildren = childRegistry{pids: map[int]bool{}}

// childRegistry tells children that have an owner from orphans, which anybody may reap.
type childRegistry struct {
	mu   sync.Mutex
	pids map[int]bool
	// starting counts the children that may exist although their pids are not yet known.
	starting int
}

// start calls fork, which starts a child and returns the child's pid, and registers that child. The caller must reap
// the child, and then call remove.
func (r *childRegistry) start(fork func() (int, error)) (int, error) {
	r.mu.Lock()
	r.starting++
	r.mu.Unlock()

	pid, err := fork()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.starting--
	if err == nil {
		r.pids[pid] = true
	}
	return pid, err
}

func (r *childRegistry) add(pid int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pids[pid] = true
}

func (r *childRegistry) remove(pid int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.pids, pid)
}

// reapIfOrphan reaps a dead child that has no owner, and reports whether it has reaped the child.
func (r *childRegistry) reapIfOrphan(pid int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.starting > 0 || r.pids[pid] {
		return false
	}
	// A thread that the stack reader has stopped with ptrace shows as an exited child too. Waiting for that thread
	// would discard its pending signal.
	if p, err := Find(pid); err == nil && p.State != "Z" {
		return false
	}
	reaped, _ := syscall.Wait4(pid, nil, unix.WNOHANG|unix.WALL, nil)
	return reaped == pid
}

// ReapOrphans starts a goroutine that reaps the children which we have not started. As a subreaper we inherit what the
// user's commands leave behind, and as PID 1 we inherit every orphan of the container. A plain wait for any child would
// steal the exit statuses of our own helpers.
func ReapOrphans() {
	childExited := make(chan os.Signal, 1)
	signal.Notify(childExited, unix.SIGCHLD)
	go func() {
		for {
			pid := int(C.exited_child(C.WNOHANG))
			if pid <= 0 {
				<-childExited
				time.Sleep(orphanReapPause)
				continue
			}
			if !ownedChildren.reapIfOrphan(pid) {
				// waitid keeps returning this child until the child's owner has reaped it.
				time.Sleep(orphanReapPause)
			}
		}
	}()
}

// becomeSubreaper makes the orphans among this process's descendants its own children, and not those of init.
func becomeSubreaper() error { return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }

// awaitAnyExit returns the pid of a child that has exited, and leaves that child unreaped. It returns false once there
// are no children.
func awaitAnyExit() (pid int, found bool) {
	for {
		child, err := C.exited_child(0)
		if child > 0 || !errors.Is(err, unix.EINTR) {
			return int(child), child > 0
		}
	}
}

// awaitExit returns once a child has exited, and leaves that child unreaped. Until the child is reaped, the kernel
// reuses neither its pid nor the id of the process group that it leads.
func awaitExit(pid int) {
	var info unix.Siginfo
	for {
		err := unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WNOWAIT, nil)
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// reap collects the wait status of one child, and takes the child out of ownedChildren. The options are those of wait4.
func reap(pid, options int) syscall.WaitStatus {
	blocking := options&unix.WNOHANG == 0
	var status syscall.WaitStatus
	for {
		reaped, err := syscall.Wait4(pid, &status, options, nil)
		// wait4 also returns when the stack reader stops the child with ptrace.
		onlyStopped := err == nil && status.Stopped()
		if errors.Is(err, unix.EINTR) || blocking && onlyStopped {
			continue
		}
		if reaped != 0 {
			ownedChildren.remove(pid)
		}
		return status
	}
}
