package heartbeat

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

const (
	// exitPeriod is the interval at which a process is polled for its exit, on a kernel without pidfds.
	exitPeriod = 50 * time.Millisecond
	// maxLeftoverPages bounds the pages that are still read after their process has exited.
	maxLeftoverPages = 32
)

// keepUntilProcessExits keeps a peer whose connection has closed for as long as its process can write to its
// page. The Python client closes its connection at once, and a job may close the descriptor of any other
// client.
func (s *Server) keepUntilProcessExits(p *peer) {
	p.conn.Close()
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	if s.markDisconnected(p, cancel) {
		awaitExit(ctx, p.PID)
	}
}

// markDisconnected reports whether the peer should stay until its process exits.
func (s *Server) markDisconnected(p *peer, release context.CancelFunc) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !p.greeted || p.page == nil || p.PID == 0 { // The pid is 0 for a process outside our namespace.
		return false
	}
	p.release = release
	// A process that hands over a page again, as it does after an exec, has left its earlier page behind.
	for _, other := range s.peers {
		if other.PID == p.PID && other.Farewell == p.Farewell && other.release != nil && other != p {
			earlier := other
			if p.serial < other.serial {
				earlier = p
			}
			earlier.replaced = true
			earlier.release()
		}
	}
	return true
}

// awaitExit returns once a process has exited, or ctx has ended.
func awaitExit(ctx context.Context, pid int) {
	process, _ := proc.Find(pid)
	hasExited := func() bool {
		now, err := proc.Find(pid)
		if err != nil { // Find also fails when we are out of descriptors.
			return errors.Is(unix.Kill(pid, 0), unix.ESRCH)
		}
		return now.Dead() || process.Start != 0 && now.Start != process.Start
	}
	if awaitPidfd(ctx, pid, hasExited) {
		return
	}
	for ctx.Err() == nil && !hasExited() {
		time.Sleep(exitPeriod)
	}
}

// awaitPidfd waits for a process's exit without polling, so that two exits are seen in their true order. It
// returns false if no pidfd can be used, as before Linux 5.3.
func awaitPidfd(ctx context.Context, pid int, hasExited func() bool) bool {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	_ = unix.SetNonblock(fd, true)
	file := os.NewFile(uintptr(fd), "pidfd")
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })()
	raw, err := file.SyscallConn()
	if err == nil {
		err = raw.Read(func(uintptr) bool { return hasExited() })
	}
	return err == nil || ctx.Err() != nil
}

// keepLeftoverPage goes on reading the counters of a page that may still be in use, although its client has ended.
// A C program that has made itself a daemon beats on the page of its parent, and a Python process that has
// imported the client twice counts on both of its pages.
func (s *Server) keepLeftoverPage(p *peer) {
	s.leftoverPages = append(s.leftoverPages, p)
	if len(s.leftoverPages) > maxLeftoverPages {
		s.leftoverPages[0].page.Close()
		s.leftoverPages = slices.Delete(s.leftoverPages, 0, 1)
	}
}
