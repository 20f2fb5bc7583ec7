package standby

// This file runs the standby's process.

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

const (
	// FolderVariable names the folder in which the job's Python processes record their imports.
	FolderVariable = "STEPWATCH_IMPORTS"
	// standbyMode is the value of FolderVariable that makes the hook run the standby.
	standbyMode = "standby"
)

// request is the first line of the standby's input.
type request struct {
	Address     string       `json:"address"`
	Submissions []Submission `json:"submissions"`
}

// answer is the standby's one line of output.
type answer struct {
	Failure string   `json:"failure"`
	Modules int      `json:"modules"`
	Notes   []string `json:"notes"`
	// MissingFrameworks has those of torch and jax that the job has imported, and that are not preloaded.
	MissingFrameworks []string `json:"missing_frameworks"`
}

// runStandby prepares a standby, and watches it until ctx ends. It returns the reason why the standby is gone.
func (h *Host) runStandby(ctx context.Context, s *standby) error {
	if !guard.Sleep(ctx, submissionWait) {
		return ctx.Err()
	}
	h.mu.Lock()
	s.hasBegun = true
	submissions := s.submissions
	h.mu.Unlock()

	memory := newMemoryGuard(submissions)
	if err := memory.checkBeforeStart(); err != nil {
		return err
	}
	pythonPath, removeFolder, err := h.hookFolder()
	if err != nil {
		return err
	}
	defer removeFolder()
	address := "stepwatch-standby-" + rand.Text()
	input, err := inputFile(request{Address: address, Submissions: submissions})
	if err != nil {
		return fmt.Errorf("cannot hand the recordings to the standby: %w", err)
	}
	defer input.Close()
	output, outputEnd, err := os.Pipe()
	if err != nil {
		return fmt.Errorf("cannot start the standby: %w", err)
	}
	defer output.Close()
	defer outputEnd.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	guard.Go("watching the standby's memory", func() { cancel(memory.watch(ctx)) })
	answered := make(chan struct{})
	status, err := standbyCommand(submissions[0], pythonPath, input, outputEnd).Run(ctx, func(pid int) {
		outputEnd.Close()
		guard.Go("waiting for the standby", func() {
			defer close(answered)
			if err := h.awaitAnswer(s, address, pid, output); err != nil {
				cancel(err)
			}
			// A ready standby has loaded all of its code, and a KILL of stepwatch would leave the folder behind.
			removeFolder()
		})
	})
	if err != nil {
		return fmt.Errorf("cannot start the standby: %w", err)
	}
	<-answered
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	ending := diagnose.DescribeExit(status.ExitStatus(), max(status.Signal(), 0))
	return errors.New("the standby has ended with " + ending)
}

// standbyCommand starts the job's interpreter with the hook. That interpreter reads the recordings, and then executes
// itself again with the ranks' options and variables.
func standbyCommand(submission Submission, pythonPath []string, input, output *os.File) proc.StandbyCommand {
	environ := slices.DeleteFunc(slices.Clone(submission.Environ), func(entry string) bool {
		return strings.HasPrefix(entry, "PYTHONPATH=") || strings.HasPrefix(entry, "STEPWATCH_")
	})
	environ = append(environ, "PYTHONPATH="+strings.Join(pythonPath, ":"), FolderVariable+"="+standbyMode)
	return proc.StandbyCommand{Argv: []string{submission.Python, "-c", ""}, Env: environ, Stdin: input, Stdout: output}
}

// inputFile returns a file in memory, which outlasts the standby's executions of itself and leaves nothing behind.
func inputFile(r request) (*os.File, error) {
	fd, err := unix.MemfdCreate(proc.StandbyName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "recordings")
	if err := json.NewEncoder(file).Encode(r); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// awaitAnswer marks the standby as ready, or returns the failure that the standby has reported. It also returns nil if
// the standby has ended without an answer.
func (h *Host) awaitAnswer(s *standby, address string, pid int, output io.Reader) error {
	began := time.Now()
	var reply answer
	// A wrapper or a .pth file of the user's Python may print lines of its own first.
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if json.Unmarshal(lines.Bytes(), &reply) == nil && (reply.Failure != "" || reply.Notes != nil) {
			break
		}
	}
	if reply.Failure != "" {
		return errors.New(reply.Failure)
	}
	if reply.Notes == nil {
		return nil
	}
	const format = "the standby (pid %d) is ready after %.1f s, with %d modules in %d MiB"
	summary := fmt.Sprintf(format, pid, time.Since(began).Seconds(), reply.Modules, procfs.RSS(pid)>>20)
	h.mu.Lock()
	defer h.mu.Unlock()
	s.address = address
	s.summary = summary
	s.notes = reply.Notes
	if len(reply.MissingFrameworks) > 0 {
		const format = "the standby could not preload %s, so a warm restart will save little; " +
			"run stepwatch report to see why"
		s.warning = fmt.Sprintf(format, strings.Join(reply.MissingFrameworks, " and "))
	}
	return nil
}
