package proc

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// closedFD marks a descriptor in syscall.ProcAttr.Files that the child must not have.
const closedFD = ^uintptr(0)

// childDescriptors returns the descriptor table for a child: the given standard streams, and then every descriptor that
// we have inherited, under its own number.
//
// The inherited descriptors must be listed, because Go puts a pipe of its own just above the highest descriptor that it
// is told of, whatever is there. A descriptor near or above ulimit -n would leave no room for that pipe. Such a
// descriptor is not listed, and the child inherits it as it is.
func childDescriptors(stdin, stdout, stderr uintptr) []uintptr {
	const roomForGo = 8
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	files := []uintptr{stdin, stdout, stderr}
	for _, fd := range procfs.Self.FDs() {
		if fd <= unix.Stderr || uint64(fd+roomForGo) >= limit.Cur || !survivesExec(fd) {
			continue
		}
		for len(files) <= fd {
			files = append(files, closedFD)
		}
		files[fd] = uintptr(fd)
	}
	return files
}

// survivesExec reports whether a descriptor is open, and stays open across exec. Go opens everything with
// close-on-exec, so such a descriptor is one that we have inherited.
func survivesExec(fd int) bool {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	return err == nil && flags&unix.FD_CLOEXEC == 0
}

// startSelf starts this program in another role. The caller must reap the child.
func startSelf(argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	return ownedChildren.start(func() (int, error) { return syscall.ForkExec(procfs.SelfExe, argv, attr) })
}

// StartDetached starts this program in a role that outlives us. The child gets a session of its own, and no descriptors
// but the given standard input and output.
func StartDetached(role string, stdin, stdout int) error {
	files := childDescriptors(uintptr(stdin), uintptr(stdout), closedFD)
	for inherited := unix.Stderr + 1; inherited < len(files); inherited++ {
		files[inherited] = closedFD
	}
	attr := &syscall.ProcAttr{
		Dir:   "/",
		Env:   EnvironForChildren(),
		Files: files,
		Sys:   &syscall.SysProcAttr{Setsid: true},
	}
	_, err := syscall.ForkExec(procfs.SelfExe, []string{role}, attr)
	return err
}

// privateVariables are for stepwatch alone: the cluster's secret, and launcher.ContactVariable, whose package this
// package may not import.
var privateVariables = []string{"STEPWATCH_SECRET=", "OMPI_STEPWATCH_CONTACT="}

// EnvironForChildren returns our environment without the variables that are for stepwatch alone.
func EnvironForChildren() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc(privateVariables, func(prefix string) bool {
			return strings.HasPrefix(entry, prefix)
		})
	})
}

// socketPair returns the two ends of a new connection to a child. Our end supports deadlines.
func socketPair() (ourEnd, childEnd *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot create a socket pair: %w", err)
	}
	_ = unix.SetNonblock(fds[0], true)
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// SetProcessName sets the name that ps shows for this process. After a start through procfs.SelfExe, that name is
// "exe".
func SetProcessName(name string) { _ = procfs.Self.SetName(name) }
