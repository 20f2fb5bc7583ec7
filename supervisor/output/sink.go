package output

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Sink is our standard output or error, shared by the job's output and our own messages.
type Sink struct {
	fd int
	// mu makes writes take turns, and guards midLine.
	mu sync.Mutex
	// midLine means that the last write did not end in a newline.
	midLine bool
	// broken means that a write has failed with EPIPE.
	broken atomic.Bool
	// writeError is the latest error other than EPIPE for which output was thrown away.
	writeError atomic.Pointer[error]
}

// Sinks returns sinks for two descriptors. If both descriptors lead to the same file, it returns one sink twice.
func Sinks(stdout, stderr int) (outSink, errSink *Sink) {
	outSink = &Sink{fd: stdout}
	outFile, outKnown := identifyFile(stdout)
	errFile, errKnown := identifyFile(stderr)
	if outKnown && errKnown && outFile == errFile {
		return outSink, outSink
	}
	return outSink, &Sink{fd: stderr}
}

type fileIdentity struct {
	device uint64
	inode  uint64
}

// identifyFile tells which file a descriptor leads to. It avoids asking a file server, which may hang.
func identifyFile(fd int) (file fileIdentity, known bool) {
	var cached unix.Statx_t
	if unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &cached) == nil {
		return fileIdentity{unix.Mkdev(cached.Dev_major, cached.Dev_minor), cached.Ino}, true
	}
	// Some container runtimes forbid statx.
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return fileIdentity{stat.Dev, stat.Ino}, err == nil
}

// Write waits until all of p is written or is lost. It never returns an error: a full disk or a terminal that
// has hung up must lose only the output, and not end the job.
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
		case errors.Is(err, unix.EAGAIN): // Another process that shares the file has made the file non-blocking.
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLOUT}}, -1)
		case errors.Is(err, unix.EPIPE):
			s.broken.Store(true)
			return
		default:
			s.writeError.Store(&err)
			return
		}
	}
}

// Broken reports whether the sink is a pipe whose reader has gone.
func (s *Sink) Broken() bool { return s.broken.Load() }

// Lost returns the last reason for which output was thrown away, or nil.
func (s *Sink) Lost() error {
	if err := s.writeError.Load(); err != nil {
		return *err
	}
	return nil
}
