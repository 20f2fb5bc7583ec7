package output

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

const (
	// detachedName is the argv[0] of the process that relays output after stepwatch has exited.
	detachedName = "sw-relay"
	// detachedChunks is how far that process may read ahead. It is more than all that a job can have left unread.
	detachedChunks = 256
)

func init() {
	if os.Args[0] == detachedName {
		relayDetached()
		os.Exit(0)
	}
}

// relayDetached copies standard input to standard output, until either is closed at its other end.
func relayDetached() {
	proc.Rename(detachedName)
	// The job may still write output after these signals, so the relay must outlive them.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT)
	chunks := make(chan []byte, detachedChunks)
	go func() {
		defer close(chunks)
		buffer := make([]byte, chunkSize)
		for {
			n, err := os.Stdin.Read(buffer)
			if err != nil {
				return
			}
			chunks <- slices.Clone(buffer[:n])
		}
	}()
	stdout := &Sink{fd: 1}
	for chunk := range chunks {
		_, _ = stdout.Write(chunk)
		if stdout.Broken() {
			return
		}
	}
}

// handOver leaves the rest of a stream to a detached relay.
func (s *stream) handOver() (err error) {
	s.control(func(fd int) { err = proc.StartDetached(detachedName, fd, s.to.fd) })
	return err
}

// Divert puts a detached relay before each reader that has paused. Our writes then go through at once, and
// the relay delivers them whenever the reader goes on.
func (r *Relay) Divert() error {
	for _, s := range r.streams {
		if !s.blocked() {
			continue
		}
		if err := s.to.divert(); err != nil {
			return fmt.Errorf("cannot keep the job's last output for its reader: %w", err)
		}
	}
	interruptWrites()
	return nil
}

func (s *Sink) divert() error {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	defer unix.Close(ends[0])
	defer unix.Close(ends[1])
	if err := proc.StartDetached(detachedName, ends[0], s.fd); err != nil {
		return err
	}
	return unix.Dup3(ends[1], s.fd, 0)
}

// interruptWrites makes each write that is waiting return its count so far, or start again. Either way the rest
// goes to the pipe that divert has put in the descriptor's place. URG is the signal with which the Go runtime
// interrupts its own threads all the time, so it does no harm.
func interruptWrites() {
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG)
		}
	}
}
