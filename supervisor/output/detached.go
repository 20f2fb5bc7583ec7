package output

import (
	"fmt"
	"os"
	"os/signal"
	"slices"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

const (
	// detachedName is the argv[0] of the process that relays output after stepwatch has exited.
	detachedName = "sw-relay"
	// detachedChunks is how many chunks that process may read ahead. Together they hold more than a full pipe.
	detachedChunks = 256
)

// init runs the detached relay if argv[0] asks for it.
func init() {
	if os.Args[0] == detachedName {
		relayDetached()
		os.Exit(0)
	}
}

// relayDetached copies standard input to standard output, until either stream is closed at its other end.
func relayDetached() {
	proc.SetProcessName(detachedName)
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
	stdout := &Sink{fd: unix.Stdout}
	for chunk := range chunks {
		_, _ = stdout.Write(chunk)
		if stdout.Broken() {
			return
		}
	}
}

// handToDetachedRelay leaves the rest of a stream to a detached relay.
func (s *stream) handToDetachedRelay() (err error) {
	s.withSourceFD(func(fd int) { err = proc.StartDetached(detachedName, fd, s.sink.fd) })
	return err
}

// Divert puts a detached relay in front of each reader of our output that has stopped reading, such as a pager. Our
// writes then go through at once, and the detached relay delivers them whenever the reader goes on.
func (r *Relay) Divert() error {
	for _, s := range r.streams {
		if !s.blocked() {
			continue
		}
		if err := s.sink.insertDetachedRelay(); err != nil {
			return fmt.Errorf("cannot keep the job's last output for its reader: %w", err)
		}
	}
	interruptWrites()
	return nil
}

// insertDetachedRelay makes the sink's descriptor a pipe to a detached relay, which writes to the original file.
func (s *Sink) insertDetachedRelay() error {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	if err := proc.StartDetached(detachedName, pipe[0], s.fd); err != nil {
		return err
	}
	return unix.Dup3(pipe[1], s.fd, 0)
}

// interruptWrites makes each write that is blocked return its count so far, or start again. Either way the rest of the
// data goes to the pipe that insertDetachedRelay has put in the descriptor's place. The Go runtime interrupts its own
// threads with URG all the time, so that signal does no harm.
func interruptWrites() {
	for _, threadID := range procfs.Self.ThreadIDs() {
		_ = unix.Tgkill(os.Getpid(), threadID, unix.SIGURG)
	}
}
