package coredump

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/envlist"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

const (
	// pollPeriod is the interval between checks whether the driver has begun to write.
	pollPeriod = 10 * time.Millisecond
	// triggerPeriod is the interval between triggers. A trigger can be lost while another process on the same GPU is
	// being dumped.
	triggerPeriod = 2 * time.Second
)

// transfer carries one dump from the driver to stepwatch.
type transfer struct {
	pipe Pipe
	// parent holds the folder of the FIFO. It stays usable after the process has exited, unlike the process's root.
	parent *os.Root
	// name is the path of the FIFO within parent.
	name string
	// fifo stands where the driver expects to create its file.
	fifo   *os.File
	stream *bufio.Reader
}

// prepareTransfer makes the FIFO, in the process's own view of the file system.
func (d *Dumper) prepareTransfer(ctx context.Context, pipe Pipe) (*transfer, error) {
	process := procfs.Process(pipe.PID)
	// The variable is missing from a process that has overwritten its environment with a title.
	pattern := envlist.Get(process.Environ(), fileVariable)
	if pattern != "" && pattern != d.dumpPattern() {
		return nil, fmt.Errorf("cannot get the core dump: the job has changed %s", fileVariable)
	}
	parent, err := os.OpenRoot(process.InRoot(filepath.Dir(d.dumpFolder)))
	if err != nil {
		return nil, fmt.Errorf("cannot make a FIFO for the core dump: %w", err)
	}
	name := filepath.Join(filepath.Base(d.dumpFolder), strconv.Itoa(pipe.innerPID))
	fifo, err := createFIFO(parent, name)
	if err != nil {
		parent.Close()
		return nil, fmt.Errorf("cannot make a FIFO for the core dump: %w", err)
	}
	deadline, _ := ctx.Deadline()
	_ = fifo.SetReadDeadline(deadline)
	return &transfer{pipe: pipe, parent: parent, name: name, fifo: fifo, stream: bufio.NewReader(fifo)}, nil
}

// createFIFO makes a FIFO and its folder, and opens the FIFO for reading.
func createFIFO(parent *os.Root, name string) (*os.File, error) {
	err := parent.MkdirAll(filepath.Dir(name), 0o700)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(parent.Name(), name)
	err = unix.Mkfifo(path, 0o600)
	if err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
}

// start triggers the dump, and waits for its first byte.
func (t *transfer) start(ctx context.Context) error {
	err := t.pipe.trigger()
	if err != nil {
		return err
	}
	triggeredAt := time.Now()
	for ctx.Err() == nil {
		process, err := proc.Find(t.pipe.PID)
		exited := err != nil || process.Dead()
		_, err = t.stream.Peek(1)
		switch {
		case err == nil:
			return nil
		case !errors.Is(err, io.EOF): // A FIFO reads as empty until the driver opens it.
			return fmt.Errorf("cannot get the core dump: %w", err)
		case exited:
			return errors.New("cannot get the core dump: the process has exited")
		}
		if time.Since(triggeredAt) >= triggerPeriod {
			_ = t.pipe.trigger() // If the process has just exited, the next round says so.
			triggeredAt = time.Now()
		}
		time.Sleep(pollPeriod)
	}
	return fmt.Errorf("cannot get the core dump: %w", os.ErrDeadlineExceeded)
}

// close removes the FIFO, and with the last FIFO its folder. A driver that comes too late then has nowhere to write.
func (t *transfer) close() {
	_ = t.parent.Remove(t.name)
	_ = t.parent.Remove(filepath.Dir(t.name))
	t.parent.Close()
	t.fifo.Close()
}
