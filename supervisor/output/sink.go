package output

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Sink is our standard output or error, shared by the job's output and our own messages.
type Sink struct {
	fd      int
	mu      sync.Mutex
	midLine bool
	broken  atomic.Bool
	lost    atomic.Pointer[error]
}

// Sinks returns sinks for two descriptors: the same one twice if they lead to the same file.
func Sinks(stdout, stderr int) (out, err *Sink) {
	out = &Sink{fd: stdout}
	outFile, outKnown := identify(stdout)
	errFile, errKnown := identify(stderr)
	if outKnown && errKnown && outFile == errFile {
		return out, out
	}
	return out, &Sink{fd: stderr}
}

type fileIdentity struct{ device, inode uint64 }

// identify tells which file a descriptor leads to. Where it can, it asks no file server, since that may hang.
func identify(fd int) (file fileIdentity, known bool) {
	var cached unix.Statx_t
	if unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &cached) == nil {
		return fileIdentity{unix.Mkdev(cached.Dev_major, cached.Dev_minor), cached.Ino}, true
	}
	var stat unix.Stat_t // some container runtimes forbid statx
	err := unix.Fstat(fd, &stat)
	return fileIdentity{stat.Dev, stat.Ino}, err == nil
}

// Write waits until all of p is written or cannot be. It never fails: a full disk or a terminal that
// has hung up costs the output, and not the job.
func (s *Sink) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.write(p)
	return len(p), nil
}

// WriteMessage writes a message of ours, starting on a fresh line.
func (s *Sink) WriteMessage(message []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.midLine {
		s.write([]byte("\n"))
	}
	s.write(message)
}

func (s *Sink) write(p []byte) {
	if len(p) > 0 {
		s.midLine = p[len(p)-1] != '\n'
	}
	for len(p) > 0 {
		n, err := unix.Write(s.fd, p)
		switch {
		case err == nil:
			p = p[n:]
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EAGAIN): // whoever shares the file has made it non-blocking
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLOUT}}, -1)
		case errors.Is(err, unix.EPIPE):
			s.broken.Store(true)
			return
		default:
			s.lost.Store(&err)
			return
		}
	}
}

// Broken reports whether the sink is a pipe whose reader has gone.
func (s *Sink) Broken() bool { return s.broken.Load() }

// Lost returns the last reason for which output was thrown away, if any was.
func (s *Sink) Lost() error {
	if err := s.lost.Load(); err != nil {
		return *err
	}
	return nil
}
