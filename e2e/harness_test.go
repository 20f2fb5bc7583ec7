// Package e2e tests the built program from the outside, with real processes and launchers. When root
// runs the tests, the program runs as "nobody".
package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

// waitLimit only bounds a test that has already failed.
func waitLimit() time.Duration {
	if testing.Short() {
		return time.Minute
	}
	return 4 * time.Minute
}

const nobody = 65534

var (
	// stageDir holds the binaries and a copy of the examples, where the tests' user can read them.
	stageDir string
	toolsDir = cmp.Or(os.Getenv("TOOLS"), fmt.Sprintf("/var/tmp/stepwatch-tools-%d", os.Getuid()))
)

func TestMain(m *testing.M) {
	flag.Parse()
	var err error
	if stageDir, err = os.MkdirTemp("", "e2e-"); err == nil {
		err = fillStageDir()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	code := m.Run()
	_ = os.RemoveAll(stageDir)
	os.Exit(code)
}

// fillStageDir builds the program into plain/, and into checked/ with the race detector, unless -short is given.
func fillStageDir() error {
	syscall.Umask(0o022)
	race := "-race=" + strconv.FormatBool(!testing.Short())
	for dir, option := range map[string]string{"plain": "-race=false", "checked": race} {
		if output, err := exec.Command("go", "build", option, "-o", filepath.Join(stageDir, dir, "stepwatch"), "..").CombinedOutput(); err != nil {
			return fmt.Errorf("cannot build: %w\n%s", err, output)
		}
	}
	return errors.Join(os.Chmod(stageDir, 0o755), os.CopyFS(filepath.Join(stageDir, "examples"), os.DirFS("../examples")),
		os.CopyFS(filepath.Join(stageDir, "site"), os.DirFS("testdata/site")))
}

// need skips a test that this machine cannot run, but fails it in CI.
func need(t testing.TB, have bool, what string) {
	t.Helper()
	switch {
	case have:
	case os.Getenv("CI") == "true":
		t.Fatalf("CI needs %s", what)
	default:
		t.Skipf("SKIPPED: this needs %s", what)
	}
}

func needProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	need(t, err == nil, name+"; see scripts/tools.sh")
	return path
}

func needRoot(t testing.TB) { t.Helper(); need(t, os.Getuid() == 0, "root") }

// home is a fresh home and working directory, with the environment that goes with it.
type home struct {
	t   testing.TB
	dir string
	env []string
}

// quickTest is for a quick test, which runs beside others and under the race detector.
func quickTest(t *testing.T) *home {
	t.Helper()
	t.Parallel()
	return newHome(t, "checked")
}

// slowTest is for a test with a real launcher or a long wait. -short leaves it out.
func slowTest(t *testing.T) *home {
	t.Helper()
	if testing.Short() {
		t.Skip("not in the quick subset")
	}
	t.Parallel()
	needProgram(t, filepath.Join(toolsDir, "venv/bin/torchrun"))
	return newHome(t, "plain").withEnv("PYTHONPATH=" + filepath.Join(stageDir, "site"))
}

// withOlderTorch is for a test to which the version does not matter. PyTorch 2.4 loads in half the time.
func (h *home) withOlderTorch() *home { return h.prependPath(toolsDir + "/torch2.4/bin") }

func newHome(t testing.TB, build string) *home {
	t.Helper()
	dir, err := os.MkdirTemp(stageDir, "")
	must(t, err)
	if os.Getuid() == 0 {
		must(t, os.Chown(dir, nobody, nobody))
	}
	h := &home{t: t, dir: dir, env: []string{
		"HOME=" + dir, "TMPDIR=" + dir, "LANG=C.UTF-8", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo",
		"PATH=" + filepath.Join(stageDir, build) + ":" + filepath.Join(toolsDir, "venv/bin") + ":/usr/local/bin:/usr/bin:/bin",
		"GORACE=atexit_sleep_ms=0 log_path=" + filepath.Join(dir, "race"),
		"OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_btl=self,vader", "OMPI_MCA_oob_tcp_if_include=lo", "UCX_TLS=self,sm",
	}}
	t.Cleanup(func() {
		for _, p := range h.processes() {
			t.Errorf("pid %d (%s) was left behind", p.PID, p.Name)
			p.Signal(syscall.SIGKILL)
		}
		races, _ := filepath.Glob(filepath.Join(dir, "race.*"))
		for _, race := range races {
			t.Error(h.read(filepath.Base(race)))
		}
	})
	return h
}

// processes lists what was started in this home and is still alive, but for our own short-lived helpers.
func (h *home) processes() []proc.Process {
	return slices.DeleteFunc(h.processesWithHelpers(), func(p proc.Process) bool {
		return strings.HasPrefix(p.Name, "sw-") || p.Name == "exe"
	})
}

// processesWithHelpers lists all that was started in this home and is still alive.
func (h *home) processesWithHelpers() (found []proc.Process) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		if p, err := proc.Find(pid); err == nil && slices.Contains(proc.Environ(pid), "HOME="+h.dir) {
			found = append(found, p)
		}
	}
	return found
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func matches(t testing.TB, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("no match for %q in:\n%s", pattern, text)
		}
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit()); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (h *home) path(name string) string { return filepath.Join(h.dir, name) }

func (h *home) withEnv(env ...string) *home {
	h.env = append(h.env, env...)
	return h
}

// prependPath puts a folder at the front of PATH.
func (h *home) prependPath(dir string) *home {
	i := slices.IndexFunc(h.env, func(entry string) bool { return strings.HasPrefix(entry, "PATH=") })
	h.env[i] = "PATH=" + dir + ":" + strings.TrimPrefix(h.env[i], "PATH=")
	return h
}

// write creates an executable file. No child may be forked meanwhile, or it would keep the file busy.
func (h *home) write(name, content string) string {
	h.t.Helper()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	must(h.t, os.MkdirAll(filepath.Dir(h.path(name)), 0o755))
	must(h.t, os.WriteFile(h.path(name), []byte(content), 0o755))
	return h.path(name)
}

func (h *home) read(name string) string {
	data, _ := os.ReadFile(h.path(name))
	return string(data)
}

// compile builds a program or library in this home.
func (h *home) compile(compiler, name string, args ...string) string {
	h.t.Helper()
	must(h.t, os.MkdirAll(filepath.Dir(h.path(name)), 0o755))
	if output, err := exec.Command(needProgram(h.t, compiler), append(args, "-o", h.path(name))...).CombinedOutput(); err != nil {
		h.t.Fatalf("cannot compile %s: %v\n%s", name, err, output)
	}
	return h.path(name)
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

// job is a command that runs in a session of its own.
type job struct {
	*exec.Cmd
	t              testing.TB
	stdout, stderr syncBuffer
	done           chan struct{}
}

func (h *home) command(args ...string) *job {
	// env searches the job's PATH, and undoes what whoever started the tests has ignored.
	j := &job{t: h.t, done: make(chan struct{}), Cmd: exec.Command("/usr/bin/env", append([]string{"--default-signal"}, args...)...)}
	j.Dir, j.Env, j.Stdout, j.Stderr, j.WaitDelay = h.dir, h.env, &j.stdout, &j.stderr, 10*time.Second
	j.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if os.Getuid() == 0 {
		j.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return j
}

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
		if output := j.stdout.String() + j.stderr.String(); j.t.Failed() {
			j.t.Logf("%q printed:\n%s", j.Args[2:], output[max(len(output)-8000, 0):])
		}
	})
	return j
}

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

func (j *job) wantExit(want int) *job {
	j.t.Helper()
	eventually(j.t, "the exit", j.hasEnded)
	if code := proc.ExitCode(j.ProcessState.Sys().(syscall.WaitStatus)); code != want {
		j.t.Fatalf("the exit code is %d, want %d", code, want)
	}
	return j
}

// awaitOutput waits for a pattern in the output, and returns its last group.
func (j *job) awaitOutput(pattern string) (group string) {
	j.t.Helper()
	wanted := regexp.MustCompile(pattern)
	eventually(j.t, pattern, func() bool {
		ended := j.hasEnded()
		m := wanted.FindStringSubmatch(j.stdout.String() + j.stderr.String())
		if m == nil && ended {
			j.t.Fatalf("it has ended without printing %q", pattern)
		} else if m != nil {
			group = m[len(m)-1]
		}
		return m != nil
	})
	return group
}

func (j *job) awaitPID(pattern string) int {
	j.t.Helper()
	pid, err := strconv.Atoi(j.awaitOutput(pattern))
	must(j.t, err)
	return pid
}

func (j *job) signal(sig syscall.Signal) { j.t.Helper(); must(j.t, j.Process.Signal(sig)) }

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

func decodeStdout[T any](j *job) (value T) {
	j.t.Helper()
	must(j.t, json.Unmarshal([]byte(j.stdout.String()), &value))
	return value
}

func (h *home) latestRun() record.Run {
	h.t.Helper()
	return decodeStdout[record.Run](h.run(0, "report", "--json"))
}

// runSummary sums up the latest run, as in "2 attempts; rank-stuck [1] restart".
func (h *home) runSummary() string {
	h.t.Helper()
	run := h.latestRun()
	text := fmt.Sprintf("%d attempts", len(run.Attempts))
	for _, i := range run.Incidents {
		text += fmt.Sprintf("; %s %v %s", i.Cause, i.Culprits, i.Action)
	}
	return text
}

func (h *home) wantRunSummary(want string) {
	h.t.Helper()
	equal(h.t, "the history", h.runSummary(), want)
}

// onlyIncident returns the only incident of the latest run.
func (h *home) onlyIncident() record.Incident {
	h.t.Helper()
	incidents := h.latestRun().Incidents
	if len(incidents) != 1 {
		h.t.Fatalf("there are %d incidents, want 1", len(incidents))
	}
	return incidents[0]
}

func example(name string) string { return filepath.Join(stageDir, "examples", name) }

func torchrun(ranks int, args ...string) []string {
	// --standalone would take the host's name for its address, and the tests stay on loopback.
	return append([]string{"torchrun", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "--nproc-per-node", strconv.Itoa(ranks)}, args...)
}

func (h *home) mpirun(flavour string, ranks int, args ...string) []string {
	return append([]string{needProgram(h.t, "mpirun."+flavour), "-np", strconv.Itoa(ranks)}, args...)
}

// splitArgs splits flags, and puts a command behind them.
func splitArgs(flags string, command ...string) []string {
	return append(strings.Fields(flags), command...)
}

func processState(pid int) string {
	p, _ := proc.Find(pid)
	return p.State
}

// sleepSeconds lets some timeouts pass. Here the wait is the input of the test, and no guess at how long
// something takes.
func sleepSeconds(seconds time.Duration) { time.Sleep(seconds * time.Second) }
