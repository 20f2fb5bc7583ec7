package transport

import (
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
)

// Conn is a connection between a leader and an agent, after the handshake. It records how it has ended.
//
// A broken connection alone says nothing about the process at its other end: a firewall can reset a connection, and a
// proxy can close one. ClosedByOtherKernel and OtherProcessIsGone give real evidence that the process has exited.
type Conn struct {
	stream net.Conn
	// direct is as in Welcome.
	direct bool
	// other is the process at the other end if that process is on this machine, and nil if not.
	other *Process

	breaking sync.Once
	// broken is closed by the first read that fails, after readErr has been set to that read's error.
	broken  chan struct{}
	readErr error
}

func newConn(stream net.Conn, direct bool, other Process) *Conn {
	conn := &Conn{stream: stream, direct: direct, broken: make(chan struct{})}
	if other.isVisible() {
		conn.other = &other
	}
	return conn
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.stream.Read(p)
	if err != nil {
		c.breaking.Do(func() {
			c.readErr = err
			close(c.broken)
		})
	}
	return n, err
}

func (c *Conn) Write(p []byte) (int, error) {
	return c.stream.Write(p)
}

// Close can block for seconds, because TLS first tries to tell the other end.
func (c *Conn) Close() error {
	return c.stream.Close()
}

// Broken reports whether a read has failed.
func (c *Conn) Broken() bool {
	select {
	case <-c.broken:
		return true
	default:
		return false
	}
}

// endedWith reports whether a read has failed with this error.
func (c *Conn) endedWith(target error) bool {
	return c.Broken() && errors.Is(c.readErr, target)
}

func (c *Conn) endedWithFIN() bool {
	return c.endedWith(io.EOF) || c.endedWith(io.ErrUnexpectedEOF)
}

// ClosedOrReset reports whether a FIN or a reset has come. A node that has died sends neither.
func (c *Conn) ClosedOrReset() bool {
	return c.endedWithFIN() || c.endedWith(syscall.ECONNRESET)
}

// ClosedByOtherKernel reports whether the other end's own kernel has closed the connection, as a kernel does for a
// process that exits. Only a proxy could send a FIN in that kernel's place, since firewalls drop or reset.
func (c *Conn) ClosedByOtherKernel() bool {
	return c.direct && c.endedWithFIN()
}

// OtherProcessIsGone reports whether the other end was a process on this machine, and has exited.
func (c *Conn) OtherProcessIsGone() bool {
	return c.other != nil && c.other.hasExited()
}
