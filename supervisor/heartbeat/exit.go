package heartbeat

import (
	"context"
	"slices"
	"time"

	"stepwatch/internal/proc"
)

const (
	// maxOrphanedPages bounds the pages that are still read after their clients have ended.
	maxOrphanedPages = 32
	// maxClosedClients bounds the clients that are remembered after they have ended.
	maxClosedClients = 1024
)

// keepUntilProcessExits is called when a client's connection has ended. It waits for as long as the client's process
// can still write to a shared page. The end of the connection says nothing about that process: the Python client
// closes its connection at once, and a job may close the descriptor of any other client.
func (s *Server) keepUntilProcessExits(c *clientState) {
	c.conn.Close()
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	if s.beginExitWait(c, cancel) {
		proc.AwaitExitOf(ctx, c.info.PID)
	}
}

// beginExitWait reports whether a client should be kept until its process exits. If so, a call of cancel must end that
// wait.
func (s *Server) beginExitWait(c *clientState, cancel context.CancelFunc) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A process outside the supervisor's pid namespace has the pid 0, and cannot be waited for.
	if !c.saidHello || c.page == nil || c.info.PID == 0 {
		return false
	}
	c.cancelExitWait = cancel
	// A process hands over a new page after an exec, and the new page replaces the earlier one. A process may use both
	// the Python client and the C client, though, and only the Python client sends "farewell".
	for _, other := range s.clients {
		isSameClient := other.info.PID == c.info.PID && other.info.PromisedExitReport == c.info.PromisedExitReport
		if other == c || !isSameClient || other.cancelExitWait == nil {
			continue
		}
		earlier := other
		if c.serial < other.serial {
			earlier = c
		}
		earlier.pageReplaced = true
		earlier.cancelExitWait()
	}
	return true
}

// removeClient takes the last progress of a client that has ended, and records how the client has ended.
func (s *Server) removeClient(c *clientState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.conn.Close()
	s.clients = slices.DeleteFunc(s.clients, func(other *clientState) bool { return other == c })
	s.pollClient(c) // A page outlives its process, so the last count is never lost.
	c.forgetQuestion()

	// The Python client makes a new page in a forked child, so nobody writes to its page once its process has exited.
	pageMayBeInUse := !c.info.PromisedExitReport || c.pageReplaced
	if c.page != nil && pageMayBeInUse && !s.closed {
		s.keepOrphanedPage(c)
	} else {
		c.page.Close()
	}

	// A one-shot client closes its connection while its process lives on.
	processStillRuns := c.pageReplaced || c.oneShot && c.info.ExitReport == ""
	if c.info.PromisedExitReport && !c.info.RankInherited && !processStillRuns {
		s.rememberClosed(c)
	}
}

// keepOrphanedPage makes Poll go on reading a page that may still be in use, although its client has ended. A C program
// that has made itself a daemon beats on the page of its parent, and a Python process that has imported the client
// twice counts on both of its pages. The caller must hold s.mu.
func (s *Server) keepOrphanedPage(c *clientState) {
	s.orphanedPages = append(s.orphanedPages, c)
	if len(s.orphanedPages) > maxOrphanedPages {
		s.orphanedPages[0].page.Close()
		s.orphanedPages = slices.Delete(s.orphanedPages, 0, 1)
	}
}

// rememberClosed keeps a client whose process has exited in the result of Clients. The caller must hold s.mu.
func (s *Server) rememberClosed(c *clientState) {
	c.info.Closed = true
	if c.info.ExitReport == "" {
		c.info.EndedAt = time.Now()
	}
	if len(s.closedClients) == maxClosedClients {
		s.closedClients = s.closedClients[1:]
	}
	s.closedClients = append(s.closedClients, c.info)
}
