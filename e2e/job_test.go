package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"stepwatch/internal/proc"
)

// job is a command that a test runs in a session of its own.
type job struct {
	*exec.Cmd
	t              testing.TB
	stdout, stderr syncBuffer
	// done is closed when the command has exited.
	done chan struct{}
}

// syncBuffer collects output while a test reads it.
type syncBuffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}

// command prepares any command, which may begin with NAME=value words. The caller starts the job.
func (h *home) command(args ...string) *job {
	// env searches the job's PATH, and resets the signals that the tests' own parent has set to be ignored.
	command := exec.Command("/usr/bin/env", append([]string{"--default-signal"}, args...)...)
	j := &job{Cmd: command, t: h.t, done: make(chan struct{})}
	j.Dir = h.dir
	j.Env = h.env
	j.Stdout = &j.stdout
	j.Stderr = &j.stderr
	j.WaitDelay = 10 * time.Second
	j.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if os.Getuid() == 0 {
		j.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return j
}

// start starts the job. When the test ends, the job is killed, and its last output is logged if the test has failed.
func (j *job) start() *job {
	j.t.Helper()
	must(j.t, j.Start())
	go func() {
		_ = j.Wait()
		close(j.done)
	}()
	j.t.Cleanup(func() {
		_ = j.Process.Kill()
		<-j.done
		if j.t.Failed() {
			output := j.stdout.String() + j.stderr.String()
			j.t.Logf("%q printed:\n%s", j.Args[2:], output[max(len(output)-8000, 0):])
		}
	})
	return j
}

// start starts stepwatch with the arguments.
func (h *home) start(args ...string) *job {
	h.t.Helper()
	return h.command(append([]string{"stepwatch"}, args...)...).start()
}

// run runs stepwatch to its end, and checks its exit code.
func (h *home) run(code int, args ...string) *job {
	h.t.Helper()
	return h.start(args...).wantExit(code)
}

// shell runs a bash script to its end, and checks its exit code.
func (h *home) shell(code int, script string) *job {
	h.t.Helper()
	return h.command("bash", "-c", script).start().wantExit(code)
}

func (j *job) hasEnded() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

// wantExit waits for the job's end, and checks its exit code. As in a shell, death by a signal gives 128 plus the
// signal's number.
func (j *job) wantExit(want int) *job {
	j.t.Helper()
	eventually(j.t, "the exit", j.hasEnded)
	if code := proc.ExitCode(j.ProcessState.Sys().(syscall.WaitStatus)); code != want {
		j.t.Fatalf("the exit code is %d, want %d", code, want)
	}
	return j
}

// awaitOutput waits until a regular expression matches the output, and returns the text of its last group.
func (j *job) awaitOutput(pattern string) string {
	j.t.Helper()
	wanted := regexp.MustCompile(pattern)
	var groups []string
	eventually(j.t, pattern, func() bool {
		// The end is noted before the output is read, so that the job's last words are not missed.
		hadEnded := j.hasEnded()
		groups = wanted.FindStringSubmatch(j.stdout.String() + j.stderr.String())
		if groups == nil && hadEnded {
			j.t.Fatalf("the job has ended without printing %q", pattern)
		}
		return groups != nil
	})
	return groups[len(groups)-1]
}

// awaitPID is awaitOutput for a pattern whose last group is a process id.
func (j *job) awaitPID(pattern string) int {
	j.t.Helper()
	pid, err := strconv.Atoi(j.awaitOutput(pattern))
	must(j.t, err)
	return pid
}

func (j *job) signal(sig syscall.Signal) {
	j.t.Helper()
	must(j.t, j.Process.Signal(sig))
}

// signalGroup signals the job's process group, as a terminal does.
func (j *job) signalGroup(sig syscall.Signal) {
	j.t.Helper()
	must(j.t, syscall.Kill(-j.Process.Pid, sig))
}

// openStdin gives the job a standard input that stays open.
func (j *job) openStdin() io.WriteCloser {
	pipe, err := j.StdinPipe()
	must(j.t, err)
	return pipe
}

// decodeStdout returns the JSON that the job has printed.
func decodeStdout[T any](j *job) T {
	j.t.Helper()
	var value T
	must(j.t, json.Unmarshal([]byte(j.stdout.String()), &value))
	return value
}
