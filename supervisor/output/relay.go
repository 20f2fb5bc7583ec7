// Package output relays a job's output unchanged, and reads its progress and errors on the way.
package output

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

const (
	// blockedAfter is how long a write must have waited to count as blocked.
	blockedAfter = 500 * time.Millisecond
	// chunkSize is the most that is read at once.
	chunkSize = 64 << 10
	// maxPipeSize is the most unread output that a pipe can hold, unless root has raised the limit.
	maxPipeSize = 1 << 20
)

// Relay carries one attempt's standard output and error to ours.
type Relay struct {
	// Stdout and Stderr are for the job. They are one file if ours are, which keeps their order.
	Stdout, Stderr *os.File

	streams []*stream
	copying sync.WaitGroup
}

type stream struct {
	from    *os.File
	to      *Sink
	writing atomic.Int64 // when the current write began, in Unix nanoseconds
	// released means that the processes which still write to the stream are left running.
	released atomic.Bool
	// failure is why the stream could not be handed to sw-relay. It is valid once the copying is over.
	failure error
}

// NewRelay starts to copy to stdout and stderr, which may be the same sink, and to a new reader for each.
func NewRelay(stdout, stderr *Sink, newReader func() io.Writer) (*Relay, error) {
	r := &Relay{}
	var err error
	if r.Stdout, err = r.open(stdout, newReader()); err != nil {
		return nil, err
	}
	if r.Stderr = r.Stdout; stderr != stdout {
		if r.Stderr, err = r.open(stderr, newReader()); err != nil {
			r.Stdout.Close()
			return nil, err
		}
	}
	r.Resize()
	return r, nil
}

func (r *Relay) open(to *Sink, reader io.Writer) (*os.File, error) {
	ours, theirs, err := channelTo(to.fd)
	if err != nil {
		return nil, fmt.Errorf("cannot relay the job's output: %w", err)
	}
	s := &stream{from: ours, to: to}
	r.streams = append(r.streams, s)
	r.copying.Go(func() { s.copy(reader) })
	return theirs, nil
}

// channelTo returns a terminal if fd is one, so that the job keeps its colours, bars and line
// buffering, and otherwise a pipe. Our end supports deadlines.
func channelTo(fd int) (ours, theirs *os.File, err error) {
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return os.Pipe()
	}
	master, theirs, err := pty.Open()
	if err != nil {
		return os.Pipe()
	}
	defer master.Close()
	modes.Oflag &^= unix.OPOST // the real terminal will do that
	_ = unix.IoctlSetTermios(int(theirs.Fd()), unix.TCSETS, modes)
	pollable, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		theirs.Close()
		return nil, nil, err
	}
	_ = unix.SetNonblock(pollable, true)
	return os.NewFile(uintptr(pollable), "pty"), theirs, nil
}

func (s *stream) copy(reader io.Writer) {
	// If nobody will ever read our output, closing gives the job the SIGPIPE that it would have had.
	defer s.from.Close()
	buffer := make([]byte, chunkSize)
	drained := 0
	for !s.to.Broken() {
		n, err := s.from.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) { // Drain has been called
			if s.released.Load() && drained >= maxPipeSize { // the released processes keep the pipe from emptying
				s.failure = s.handOver()
				return
			}
			s.control(func(fd int) { n, err = unix.Read(fd, buffer) })
			drained += n
		}
		if errors.Is(err, unix.EAGAIN) && s.released.Load() {
			s.failure = s.handOver()
		}
		if n <= 0 {
			return
		}
		_, _ = reader.Write(buffer[:n])
		s.writing.Store(time.Now().UnixNano())
		_, _ = s.to.Write(buffer[:n])
		s.writing.Store(0)
	}
}

func (s *stream) control(f func(fd int)) {
	if raw, err := s.from.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}

// Started closes our copies of the job's ends.
func (r *Relay) Started() {
	r.Stdout.Close()
	r.Stderr.Close()
}

// Resize copies the size of our terminals, and reports whether there are any.
func (r *Relay) Resize() (terminal bool) {
	for _, s := range r.streams {
		if size, err := unix.IoctlGetWinsize(s.to.fd, unix.TIOCGWINSZ); err == nil {
			s.control(func(fd int) { _ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, size) })
			terminal = true
		}
	}
	return terminal
}

// Blocked reports whether we are waiting for someone to read our output.
func (r *Relay) Blocked() bool {
	return slices.ContainsFunc(r.streams, (*stream).blocked)
}

func (s *stream) blocked() bool {
	since := s.writing.Load()
	return since != 0 && time.Since(time.Unix(0, since)) > blockedAfter
}

// Release makes Drain hand each stream that is still open to a process which relays it from then on.
func (r *Relay) Release() {
	for _, s := range r.streams {
		s.released.Store(true)
	}
}

// Drain relays what has been written so far, however long our reader takes. It does not wait for the
// end of the file, which a process that cannot be killed would hold open.
func (r *Relay) Drain() {
	for _, s := range r.streams {
		_ = s.from.SetReadDeadline(time.Now())
	}
	r.copying.Wait()
}

// HandOverError tells, after Release and Drain, why a stream that is still open is not relayed.
func (r *Relay) HandOverError() error {
	for _, s := range r.streams {
		if s.failure != nil {
			return fmt.Errorf("cannot relay the output of the processes that are left running: %w", s.failure)
		}
	}
	return nil
}
