package proc

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// programCleanupTimeout is how long the children of a Program get to close its output once the program has ended.
const programCleanupTimeout = 5 * time.Second

// Program describes another program that cleans up after itself. Unlike a Helper, it is the only process that is killed
// when its time is up. srun needs that, because srun leaves a child behind that cancels the step of a killed srun.
type Program struct {
	Args []string
	// Env is the whole environment.
	Env            []string
	Stdin          *os.File
	Stdout, Stderr io.Writer
}

// Run runs the program until the program exits or ctx ends, and then waits for the program's children.
func (p Program) Run(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, p.Args[0], p.Args[1:]...)
	cmd.Env = p.Env
	if p.Stdin != nil {
		cmd.Stdin = p.Stdin
	}
	cmd.Stdout = p.Stdout
	cmd.Stderr = p.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Ctrl-C and Ctrl-Z do not reach another session.
	cmd.WaitDelay = programCleanupTimeout
	pid, err := ownedChildren.start(func() (int, error) {
		if err := cmd.Start(); err != nil {
			return 0, err
		}
		return cmd.Process.Pid, nil
	})
	if err != nil {
		return fmt.Errorf("cannot start a child: %w", err)
	}
	defer ownedChildren.remove(pid)
	return cmd.Wait()
}
