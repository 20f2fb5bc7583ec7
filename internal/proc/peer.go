package proc

import (
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Peer asks the kernel for the process at the other end of a connection. The pid is 0 for a process outside our pid
// namespace. isOwnUser is false if that process belongs to another user, or is unknown.
func Peer(conn *net.UnixConn) (pid int, isOwnUser bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, false
	}
	var credentials *unix.Ucred
	_ = raw.Control(func(fd uintptr) {
		credentials, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err != nil || credentials == nil {
		return 0, false
	}
	return int(credentials.Pid), int(credentials.Uid) == os.Geteuid()
}

// DialOwnUser connects to an abstract address. Any user can listen at such an address, so the owner is checked.
func DialOwnUser(address string, timeout time.Duration) (*net.UnixConn, error) {
	dialed, err := net.DialTimeout("unix", "@"+address, timeout)
	if err != nil {
		return nil, err
	}
	conn := dialed.(*net.UnixConn)
	if _, isOwnUser := Peer(conn); !isOwnUser {
		conn.Close()
		return nil, errors.New("its address belongs to another user")
	}
	return conn, nil
}
