package proc

import "golang.org/x/sys/unix"

// terminal is our controlling terminal. Its zero value stands for none.
type terminal struct {
	fd   int
	open bool
}

func openTerminal() terminal {
	if unix.Getpgrp() == 0 { // our group lies outside our pid namespace, so we could not take the terminal back
		return terminal{}
	}
	fd, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	return terminal{fd: fd, open: err == nil}
}

func (t terminal) exists() bool { return t.open }

// foreground returns the process group that has the terminal, or -1.
func (t terminal) foreground() int {
	if !t.open {
		return -1
	}
	group, err := unix.IoctlGetUint32(t.fd, unix.TIOCGPGRP)
	if err != nil {
		return -1
	}
	return int(group)
}

// giveTo puts a process group in the foreground. A background process may do so only while it blocks TTOU.
func (t terminal) giveTo(group int) {
	withSignalMask(bit(unix.SIGTTOU), func() {
		_ = unix.IoctlSetPointerInt(t.fd, unix.TIOCSPGRP, group)
	})
}

func (t terminal) close() {
	if t.open {
		unix.Close(t.fd)
	}
}
