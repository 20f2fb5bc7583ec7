package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// self names this program even after its file was replaced or removed.
const self = "/proc/self/exe"

const closed = ^uintptr(0)

// descriptors returns a child's descriptor table: stdio, then all that we inherited, each in its own
// place. They must be listed, since Go parks its own pipe just above the highest one that it is told
// of, whatever is there. Those near or above ulimit -n would leave no room for that pipe. They are not
// listed, and the child inherits them as they are.
func descriptors(stdin, stdout, stderr uintptr) []uintptr {
	const room = 8
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	files := []uintptr{stdin, stdout, stderr}
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if fd <= 2 || uint64(fd+room) >= limit.Cur || err != nil || flags&unix.FD_CLOEXEC != 0 {
			continue
		}
		for len(files) <= fd {
			files = append(files, closed)
		}
		files[fd] = uintptr(fd)
	}
	return files
}

// StartError says why a command could not be executed.
type StartError struct {
	Command string
	Errno   syscall.Errno
}

func (e *StartError) Error() string {
	if e.Errno == unix.ENOENT && !strings.Contains(e.Command, "/") {
		return fmt.Sprintf("cannot run %q: command not found", e.Command)
	}
	if e.Errno == unix.EAGAIN {
		return fmt.Sprintf("cannot run %q: too many processes; raise ulimit -u, or the container's limit on processes", e.Command)
	}
	return fmt.Sprintf("cannot run %q: %v", e.Command, e.Errno)
}

// ExitCode is 127 for a missing command and 126 for one that cannot be executed, as in the shell.
func (e *StartError) ExitCode() int {
	if e.Errno == unix.ENOENT {
		return 127
	}
	return 126
}

// execute starts argv by the shell's rules: PATH is searched, relative entries included, and a file
// in no executable format is a shell script.
func execute(argv []string, attr *syscall.ProcAttr) (int, error) {
	path := lookPath(argv[0])
	if path == "" {
		return 0, unix.ENOENT
	}
	pid, err := syscall.ForkExec(path, argv, attr)
	if errors.Is(err, unix.ENOEXEC) {
		return syscall.ForkExec("/bin/sh", append([]string{"sh", path}, argv[1:]...), attr)
	}
	return pid, err
}

// exitIfOrphaned ends the keeper and its child if the supervisor goes away before stop is called. A hung
// file system can block the search of PATH, or the exec, and the job must not start when that hang ends.
func exitIfOrphaned(control int, scratch string) (stop func()) {
	const period = 100 * time.Millisecond
	stopped := make(chan struct{})
	go func() {
		for {
			select {
			case <-stopped:
				return
			case <-time.After(period):
			}
			hangups, _ := unix.Poll([]unix.PollFd{{Fd: int32(control), Events: unix.POLLRDHUP}}, 0)
			if hangups > 0 {
				for _, child := range readTable()[os.Getpid()] {
					child.Signal(unix.SIGKILL)
				}
				_ = os.RemoveAll(scratch)
				os.Exit(0)
			}
		}
	}()
	return func() { stopped <- struct{}{} }
}

// Become replaces this program with a command.
func Become(argv []string) error {
	errno := unix.ENOENT
	if path := lookPath(argv[0]); path != "" {
		errors.As(syscall.Exec(path, argv, os.Environ()), &errno)
	}
	return &StartError{Command: argv[0], Errno: errno}
}

// lookPath prefers an executable file, but falls back on any, so that the error is "permission denied".
func lookPath(name string) (found string) {
	if strings.Contains(name, "/") {
		return name
	}
	search, set := os.LookupEnv("PATH")
	if !set {
		search = "/bin:/usr/bin"
	}
	for dir := range strings.SplitSeq(search, ":") {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err != nil || info.Mode()&fs.ModeDir != 0 {
			continue
		}
		if unix.Access(path, unix.X_OK) == nil {
			return path
		}
		if found == "" {
			found = path
		}
	}
	return found
}

// socketPair returns our end of a new connection, which supports deadlines, and the child's end.
func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot create a socket pair: %w", err)
	}
	_ = unix.SetNonblock(fds[0], true)
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// Rename sets the name that ps shows, which would otherwise be "exe".
func Rename(name string) { _ = os.WriteFile("/proc/self/comm", []byte(name), 0) }
