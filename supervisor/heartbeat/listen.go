package heartbeat

import (
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

const (
	maxClients           = 4096
	maxClientsPerProcess = 64
	// helloTimeout is the time that a new connection has for its "hello" line.
	helloTimeout = 10 * time.Second
)

// abstractAddress returns the second address of the socket at path. An abstract address is not a file, so nobody can
// remove it. It has no permissions either, so accept must reject the clients of other users.
func abstractAddress(path string) string {
	return "@" + path
}

// ListenAbstract also serves the abstract address that belongs to path, until the result is closed.
func (s *Server) ListenAbstract(path string) (io.Closer, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: abstractAddress(path), Net: "unix"})
	if err != nil {
		return nil, err
	}
	go s.ServeAlso(listener)
	return listener, nil
}

// ServeAlso accepts clients from a listener until that listener is closed. A Server can serve several listeners.
func (s *Server) ServeAlso(listener *net.UnixListener) {
	guard.AcceptAll(listener, func(conn net.Conn) { s.accept(conn.(*net.UnixConn)) })
}

// accept starts to serve a new connection. It closes a connection of another user, and one that is beyond a limit.
func (s *Server) accept(conn *net.UnixConn) {
	pid, isOwnUser := proc.Peer(conn)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || !isOwnUser || !s.hasRoomFor(pid) {
		conn.Close()
		s.droppedCount++
		return
	}
	s.acceptedCount++
	c := &clientState{conn: conn, serial: s.acceptedCount, info: Client{PID: pid, Rank: launcher.NoRank}}
	s.clients = append(s.clients, c)
	_ = conn.SetReadDeadline(time.Now().Add(s.helloTimeout))
	go s.serveClient(c)
}

// hasRoomFor reports whether a process may open one more connection. The caller must hold s.mu.
func (s *Server) hasRoomFor(pid int) bool {
	clientsOfProcess := 0
	for _, c := range s.clients {
		if c.info.PID == pid {
			clientsOfProcess++
		}
	}
	return clientsOfProcess < maxClientsPerProcess && len(s.clients) < s.clientLimit
}

// serveClient follows a client from its first line to its end. A panic ends only this client.
func (s *Server) serveClient(c *clientState) {
	const task = "reading a heartbeat"
	defer guard.Run(task, func() { s.removeClient(c) })
	guard.Run(task, func() {
		s.readLines(c)
		s.keepUntilProcessExits(c)
	})
}

// clientLimit returns the number of clients that can be served with at most half of the supervisor's file
// descriptors. Each client takes two descriptors.
func clientLimit() int {
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) != nil {
		return maxClients
	}
	return int(min(files.Cur/4, maxClients))
}
