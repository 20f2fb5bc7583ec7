package proc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
	"stepwatch/internal/secret"
)

const (
	// maxHelperOutput bounds the bytes that are kept of each of a helper's streams.
	maxHelperOutput = 64 << 20
	// maxHelperMessage bounds the bytes of a helper's standard error that are quoted in an error.
	maxHelperMessage = 200
	// helperOutputDelay is how long a helper's streams are still read after the helper has exited. A process that the
	// helper has left behind can hold those streams open.
	helperOutputDelay = 200 * time.Millisecond
)

// Helper describes a child process that does something which can hang or crash. The child is either this program in
// another role, or a shell command.
type Helper struct {
	// Name selects a role of this program, and becomes the child's argv[0].
	Name string
	// Shell is the command that /bin/sh runs if Name is empty. The shell runs below a shell guard, which ends the
	// command if we are killed.
	Shell string
	// Args become "$@" for Shell.
	Args []string
	// Env is added to our own environment.
	Env   []string
	Stdin io.Reader
	// Files become the child's descriptors from 3 up.
	Files []*os.File
	// Stdout, if set, gets the output as it comes. Run then returns no output.
	Stdout io.Writer
}

// Run runs the helper until the helper exits or ctx ends, and returns what the helper had printed by then. When ctx
// ends, the helper's processes are killed. Run does not wait for them to die, because a call into a failing driver can
// be beyond the reach of KILL.
func (h Helper) Run(ctx context.Context) ([]byte, error) {
	var stdout, stderr boundedBuffer
	cmd := h.command(&stdout, &stderr)
	pid, err := startOwned(cmd)
	if err != nil {
		return nil, err
	}
	// The helper is reaped only after its process group has been killed, so that the group's id cannot be reused.
	killGroup := func() { _ = unix.Kill(-pid, unix.SIGKILL) }
	reapHelper := func() error {
		defer ownedChildren.remove(pid)
		return cmd.Wait()
	}
	exited := make(chan struct{})
	go func() {
		awaitExit(pid)
		close(exited)
	}()

	select {
	case <-exited:
		killGroup()
		waitErr := reapHelper()
		if cmd.ProcessState.Success() {
			return stdout.bytes(), nil
		}
		return stdout.bytes(), withFirstLine(waitErr, stderr.bytes())
	case <-ctx.Done():
		if h.runsShell() {
			killBelowShellGuard(pid)
		}
		killGroup()
		go func() {
			<-exited
			_ = reapHelper()
		}()
		return stdout.bytes(), ctx.Err()
	}
}

// startOwned starts a child whose exit status the caller collects. The caller then removes it from ownedChildren.
func startOwned(cmd *exec.Cmd) (pid int, err error) {
	pid, err = ownedChildren.start(func() (int, error) {
		if err := cmd.Start(); err != nil {
			return 0, err
		}
		return cmd.Process.Pid, nil
	})
	if err != nil {
		return 0, fmt.Errorf("cannot start a child: %w", err)
	}
	return pid, nil
}

func (h Helper) runsShell() bool { return h.Name == "" }

func (h Helper) command(stdout, stderr io.Writer) *exec.Cmd {
	argv := []string{h.Name}
	if h.runsShell() {
		argv = append([]string{shellGuardName, "-c", h.Shell, "sh"}, h.Args...)
	}
	if h.Stdout != nil {
		stdout = h.Stdout
	}
	return &exec.Cmd{
		Path:        procfs.SelfExe,
		Args:        argv,
		Env:         append(EnvironForChildren(), h.Env...),
		Stdin:       h.Stdin,
		Stdout:      stdout,
		Stderr:      stderr,
		ExtraFiles:  h.Files,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true}, // Ctrl-C and Ctrl-Z do not reach another session.
		WaitDelay:   helperOutputDelay,
	}
}

// withFirstLine adds the first line of a failed helper's standard error to err.
func withFirstLine(err error, stderr []byte) error {
	line, _, _ := bytes.Cut(bytes.TrimSpace(stderr), []byte("\n"))
	if len(line) == 0 {
		return err
	}
	return fmt.Errorf("%w: %s", err, strings.ToValidUTF8(secret.Cut(string(line), maxHelperMessage), "?"))
}

// HelperExitCode returns the exit code behind an error of Helper.Run, or -1 if the helper did not exit by itself.
func HelperExitCode(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}

// HelperDiedOfTERM reports whether an error of Helper.Run means that the helper has died of TERM. A scheduler sends
// that signal to all of a job's processes.
func HelperDiedOfTERM(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.Sys().(syscall.WaitStatus).Signal() == unix.SIGTERM
}

// WithOptionalTimeout is like context.WithTimeout, except that a timeout of 0 means no timeout.
func WithOptionalTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// BecomeHelper must be the first call in a helper process. It names the process, and makes the process die with its
// parent. Pdeathsig cannot do that, because it follows one thread of the parent, and Go ends threads.
func BecomeHelper(name string) {
	SetProcessName(name)
	go func() {
		awaitParentDeath()
		_ = unix.Kill(os.Getpid(), unix.SIGKILL)
	}()
}

// awaitParentDeath returns, in a helper process, once the parent is gone.
func awaitParentDeath() { pollParent(-1) }

// parentIsDead reports, in a helper process, whether the parent is gone.
func parentIsDead() bool { return pollParent(0) }

// pollParent waits until the reading end of our standard output is closed, which happens when the parent dies. The
// timeout is that of poll(2).
func pollParent(timeoutMilliseconds int) (dead bool) {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(unix.Stdout)}}, timeoutMilliseconds)
		if err == nil {
			return ready > 0
		}
	}
}

// boundedBuffer keeps the first maxHelperOutput bytes that are written to it. It may be read while it is written.
type boundedBuffer struct {
	mu   sync.Mutex
	data []byte
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	room := maxHelperOutput - len(b.data)
	b.data = append(b.data, p[:min(len(p), room)]...)
	return len(p), nil
}

func (b *boundedBuffer) bytes() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clip(b.data)
}
