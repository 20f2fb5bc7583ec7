package heartbeat

import (
	"io"
	"net"

	"stepwatch/internal/guard"
)

// abstractAddress is the second address of the socket at path. It is no file, so nobody can remove it.
// Any user can connect to it, so admit rejects clients of other users.
func abstractAddress(path string) string { return "@" + path }

// ListenAbstract also serves the abstract address that belongs to path, until the result is closed.
func (s *Server) ListenAbstract(path string) (io.Closer, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: abstractAddress(path), Net: "unix"})
	if err != nil {
		return nil, err
	}
	go s.ServeAlso(listener)
	return listener, nil
}

// ServeAlso takes clients from one more listener, until that listener is closed.
func (s *Server) ServeAlso(listener *net.UnixListener) {
	guard.AcceptAll(listener, func(conn net.Conn) { s.admit(conn.(*net.UnixConn)) })
}
