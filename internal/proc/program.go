package proc

import (
	"context"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// programExitTimeout is how long Program.Run waits for a program that has been sent TERM.
const programExitTimeout = 2 * time.Second

// Program describes another program that must clean up after itself. Unlike a Helper, it is never killed, and it
// outlives us if need be. srun needs that: if srun is killed during a launch, its step stays in the job for good.
type Program struct {
	Args []string
	// Env is the whole environment.
	Env []string
	// Stdin is optional.
	Stdin          *os.File
	Stdout, Stderr io.Writer
}

// Run runs the program until the program exits. When ctx ends, Run sends TERM, and waits only a little longer. Nothing
// is written to Stdout or Stderr after Run has returned.
func (p Program) Run(ctx context.Context) error {
	stdout := &detachableWriter{target: p.Stdout}
	defer stdout.detach()
	stderr := &detachableWriter{target: p.Stderr}
	defer stderr.detach()

	cmd := exec.Command(p.Args[0], p.Args[1:]...)
	cmd.Env = p.Env
	if p.Stdin != nil {
		cmd.Stdin = p.Stdin
	}
	cmd.Stdout = stdout
	cmd.Stderr = stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Ctrl-C and Ctrl-Z do not reach another session.
	pid, err := startOwned(cmd)
	if err != nil {
		return err
	}
	exited := make(chan error, 1)
	go func() {
		defer ownedChildren.remove(pid)
		exited <- cmd.Wait()
	}()

	select {
	case err := <-exited:
		return err
	case <-ctx.Done():
	}
	_ = cmd.Process.Signal(syscall.SIGTERM)
	select {
	case <-exited:
	case <-time.After(programExitTimeout):
	}
	return ctx.Err()
}

// detachableWriter passes its input on until it is detached, and discards its input from then on.
type detachableWriter struct {
	mu     sync.Mutex
	target io.Writer
}

func (w *detachableWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.target.Write(p)
}

func (w *detachableWriter) detach() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.target = io.Discard
}
