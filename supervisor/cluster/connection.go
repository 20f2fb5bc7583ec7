package cluster

import (
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"sync"
	"syscall"

	"stepwatch/internal/proc"
	"stepwatch/supervisor/node"
)

// connection wraps the net.Conn between a leader and an agent, and records the error that ended it.
//
// A broken connection alone says nothing about the process at its other end: a firewall can reset it, and
// a proxy can close it. The methods closedByOtherKernel and otherHasExited give real evidence that the
// process has exited.
type connection struct {
	net.Conn
	// direct means that both ends see the agent under the same address, so no proxy lies between them.
	direct bool
	// other is the process at the other end if that process is on this machine, and nil if not.
	other *Process

	breaking sync.Once
	broken   chan struct{} // closed by the first read that fails
	err      error         // the error of that read
}

func newConnection(conn net.Conn, direct bool, other Process) *connection {
	c := &connection{Conn: conn, direct: direct, broken: make(chan struct{})}
	if other.Machine != proc.Machine() {
		return c
	}
	found, err := proc.Find(other.PID)
	if err == nil && found.Start == other.Birth {
		c.other = &other
	}
	return c
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil {
		c.breaking.Do(func() {
			c.err = err
			close(c.broken)
		})
	}
	return n, err
}

// readError returns nil for as long as no read has failed.
func (c *connection) readError() error {
	select {
	case <-c.broken:
		return c.err
	default:
		return nil
	}
}

// closedWithFIN reports whether a FIN has come, in place of a reset or a timeout.
func (c *connection) closedWithFIN() bool {
	return errors.Is(c.readError(), io.EOF) || errors.Is(c.readError(), io.ErrUnexpectedEOF)
}

// closedOrReset reports whether the connection was closed or reset. A node that has died does neither.
func (c *connection) closedOrReset() bool {
	return c.closedWithFIN() || errors.Is(c.readError(), syscall.ECONNRESET)
}

// closedByOtherKernel reports whether the other end's own kernel has closed the connection, as a kernel
// does for a process that exits. Only a proxy could send a FIN in its place; firewalls drop or reset.
func (c *connection) closedByOtherKernel() bool { return c.direct && c.closedWithFIN() }

// otherHasExited reports whether the other end was a process on this machine, and has exited.
func (c *connection) otherHasExited() bool {
	if c.other == nil {
		return false
	}
	found, err := proc.Find(c.other.PID)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	return found.Dead() || found.Start != c.other.Birth
}

// Process identifies a stepwatch to another one on the same machine.
type Process struct {
	Machine string `json:"machine"`
	PID     int    `json:"pid"`
	Birth   uint64 `json:"birth"`
}

var ownProcess = sync.OnceValue(func() Process {
	machine, birth := node.Identity()
	return Process{Machine: machine, PID: os.Getpid(), Birth: birth}
})
