package proc

import "golang.org/x/sys/unix"

// terminal is our controlling terminal. The zero value stands for no terminal.
type terminal struct {
	fd     int
	opened bool
}

func openTerminal() terminal {
	if unix.Getpgrp() == 0 {
		// Our process group lies outside our pid namespace, so we could not name it to take the terminal back.
		return terminal{}
	}
	fd, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	return terminal{fd: fd, opened: err == nil}
}

func (t terminal) exists() bool { return t.opened }

// foregroundGroup returns the process group that has the terminal, or -1.
func (t terminal) foregroundGroup() int {
	if !t.opened {
		return -1
	}
	group, err := unix.IoctlGetUint32(t.fd, unix.TIOCGPGRP)
	if err != nil {
		return -1
	}
	return int(group)
}

// setForegroundGroup gives the terminal to a process group. A background process may do so only while it blocks TTOU.
func (t terminal) setForegroundGroup(group int) {
	withSignalMask(signalSetOf(unix.SIGTTOU), func() {
		_ = unix.IoctlSetPointerInt(t.fd, unix.TIOCSPGRP, group)
	})
}

func (t terminal) close() {
	if t.opened {
		unix.Close(t.fd)
	}
}
