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

	"stepwatch/internal/secret"
)

// Helper is a child that does something which can hang or crash.
type Helper struct {
	// Name selects a role of this program, as its argv[0]. If it is empty, /bin/sh runs Shell, with Args
	// as $@, below a guard that ends it if we are killed.
	Name  string
	Shell string
	Args  []string
	Env   []string // added to ours
	Stdin io.Reader
	// Files become the child's descriptors from 3 up.
	Files []*os.File
	// Stdout gets the output as it comes, and Run then returns none.
	Stdout io.Writer
}

// maxHelperOutput bounds what is kept of each of a helper's streams.
const maxHelperOutput = 64 << 20

// Run runs the helper until it exits or ctx ends, and returns what it had printed by then. When ctx
// ends its processes are killed, and Run does not wait for that to succeed: a call into a sick
// driver can be beyond the reach of KILL.
func (h Helper) Run(ctx context.Context) ([]byte, error) {
	cmd := &exec.Cmd{Path: self, Args: append([]string{guardName, "-c", h.Shell, "sh"}, h.Args...)}
	if h.Name != "" {
		cmd = &exec.Cmd{Path: self, Args: []string{h.Name}}
	}
	stdout, stderr := &capture{}, &capture{}
	cmd.Env, cmd.Stdin, cmd.ExtraFiles = append(Public(), h.Env...), h.Stdin, h.Files
	cmd.Stdout, cmd.Stderr = stdout, stderr
	if h.Stdout != nil {
		cmd.Stdout = h.Stdout
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of reach of Ctrl-C and Ctrl-Z
	cmd.WaitDelay = 200 * time.Millisecond
	pid, err := awaited.start(func() (int, error) {
		if err := cmd.Start(); err != nil {
			return 0, err
		}
		return cmd.Process.Pid, nil
	})
	if err != nil {
		return nil, fmt.Errorf("cannot start a child: %w", err)
	}
	reap := func() error {
		defer awaited.remove(pid)
		return cmd.Wait()
	}
	exited := make(chan struct{})
	go func() {
		awaitExit(pid)
		close(exited)
	}()
	late := false
	select {
	case <-exited:
	case <-ctx.Done():
		late = true
	}
	if late && h.Name == "" {
		killDescendants(pid)
	}
	_ = unix.Kill(-pid, unix.SIGKILL)
	if late {
		go func() {
			<-exited
			_ = reap()
		}()
		return stdout.bytes(), ctx.Err()
	}
	if err := reap(); !cmd.ProcessState.Success() {
		complaint, _, _ := bytes.Cut(bytes.TrimSpace(stderr.bytes()), []byte("\n"))
		if len(complaint) > 0 {
			err = fmt.Errorf("%w: %s", err, strings.ToValidUTF8(secret.Cut(string(complaint), 200), "?"))
		}
		return stdout.bytes(), err
	}
	return stdout.bytes(), nil
}

// Public returns our environment without the variables that are for stepwatch alone.
func Public() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "STEPWATCH_SECRET=") || strings.HasPrefix(entry, "OMPI_STEPWATCH_CONTACT=")
	})
}

// FailedWith returns the exit code behind an error of Run, or -1 if the helper did not exit by itself.
func FailedWith(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}

// Terminated reports whether a helper was ended by TERM, which a scheduler sends to all of a job's processes.
func Terminated(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.Sys().(syscall.WaitStatus).Signal() == unix.SIGTERM
}

// Within is context.WithTimeout, but for a timeout of 0, which is none.
func Within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// BecomeHelper is the first call of a helper role. It makes the helper exit when its parent is gone.
// Pdeathsig cannot do that, since it follows a thread of the parent, and Go ends threads.
func BecomeHelper(name string) {
	Rename(name)
	go func() {
		awaitParentsEnd(-1)
		_ = unix.Kill(os.Getpid(), unix.SIGKILL)
	}()
}

// capture is a bounded buffer that may be read while it is written.
type capture struct {
	mu   sync.Mutex
	data []byte
}

func (c *capture) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.data = append(c.data, p[:min(len(p), maxHelperOutput-len(c.data))]...)
	return len(p), nil
}

func (c *capture) bytes() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.data[:len(c.data):len(c.data)]
}
