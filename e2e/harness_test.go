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

// patience only bounds a test that has already failed.
func patience() time.Duration {
	if testing.Short() {
		return time.Minute
	}
	return 4 * time.Minute
}

const nobody = 65534

var (
	// stage holds the binaries and a copy of the examples, where the tests' user can read them.
	stage string
	tools = cmp.Or(os.Getenv("TOOLS"), fmt.Sprintf("/var/tmp/stepwatch-tools-%d", os.Getuid()))
)

func TestMain(m *testing.M) {
	flag.Parse()
	var err error
	if stage, err = os.MkdirTemp("", "e2e-"); err == nil {
		err = prepare()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	code := m.Run()
	_ = os.RemoveAll(stage)
	os.Exit(code)
}

// prepare builds the program into plain/, and into checked/ with the race detector, unless -short is given.
func prepare() error {
	syscall.Umask(0o022)
	race := "-race=" + strconv.FormatBool(!testing.Short())
	for dir, option := range map[string]string{"plain": "-race=false", "checked": race} {
		if output, err := exec.Command("go", "build", option, "-o", filepath.Join(stage, dir, "stepwatch"), "..").CombinedOutput(); err != nil {
			return fmt.Errorf("cannot build: %w\n%s", err, output)
		}
	}
	return errors.Join(os.Chmod(stage, 0o755), os.CopyFS(filepath.Join(stage, "examples"), os.DirFS("../examples")),
		os.CopyFS(filepath.Join(stage, "site"), os.DirFS("testdata/site")))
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

// light is for a quick test, which runs beside others and under the race detector.
func light(t *testing.T) *home {
	t.Helper()
	t.Parallel()
	return newHome(t, "checked")
}

// heavy is for a test with a real launcher or a long wait. -short leaves it out.
func heavy(t *testing.T) *home {
	t.Helper()
	if testing.Short() {
		t.Skip("not in the quick subset")
	}
	t.Parallel()
	needProgram(t, filepath.Join(tools, "venv/bin/torchrun"))
	return newHome(t, "plain").with("PYTHONPATH=" + filepath.Join(stage, "site"))
}

// smallTorch is for a test to which the version does not matter. PyTorch 2.4 loads in half the time.
func (h *home) smallTorch() *home { return h.onPath(tools + "/torch2.4/bin") }

func newHome(t testing.TB, build string) *home {
	t.Helper()
	dir, err := os.MkdirTemp(stage, "")
	must(t, err)
	if os.Getuid() == 0 {
		must(t, os.Chown(dir, nobody, nobody))
	}
	h := &home{t: t, dir: dir, env: []string{
		"HOME=" + dir, "TMPDIR=" + dir, "LANG=C.UTF-8", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo",
		"PATH=" + filepath.Join(stage, build) + ":" + filepath.Join(tools, "venv/bin") + ":/usr/local/bin:/usr/bin:/bin",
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
	for deadline := time.Now().Add(patience()); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (h *home) path(name string) string { return filepath.Join(h.dir, name) }

func (h *home) with(env ...string) *home {
	h.env = append(h.env, env...)
	return h
}

// onPath puts a folder at the front of PATH.
func (h *home) onPath(dir string) *home {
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

// buffer collects output while a test reads it.
type buffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}

// job is a command that runs in a session of its own.
type job struct {
	*exec.Cmd
	t              testing.TB
	stdout, stderr buffer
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
	return h.start(args...).exits(code)
}

// shell runs a bash script to its end, and checks its exit code.
func (h *home) shell(code int, script string) *job {
	h.t.Helper()
	return h.command("bash", "-c", script).start().exits(code)
}

func (j *job) ended() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func (j *job) exits(want int) *job {
	j.t.Helper()
	eventually(j.t, "the exit", j.ended)
	if code := proc.ExitCode(j.ProcessState.Sys().(syscall.WaitStatus)); code != want {
		j.t.Fatalf("the exit code is %d, want %d", code, want)
	}
	return j
}

// await waits for a pattern in the output, and returns its last group.
func (j *job) await(pattern string) (group string) {
	j.t.Helper()
	wanted := regexp.MustCompile(pattern)
	eventually(j.t, pattern, func() bool {
		ended := j.ended()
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
	pid, err := strconv.Atoi(j.await(pattern))
	must(j.t, err)
	return pid
}

func (j *job) signal(sig syscall.Signal) { j.t.Helper(); must(j.t, j.Process.Signal(sig)) }

func (j *job) signalGroup(sig syscall.Signal) {
	j.t.Helper()
	must(j.t, syscall.Kill(-j.Process.Pid, sig))
}

// input gives the job a standard input that stays open.
func (j *job) input() io.WriteCloser {
	pipe, err := j.StdinPipe()
	must(j.t, err)
	return pipe
}

func decode[T any](j *job) (value T) {
	j.t.Helper()
	must(j.t, json.Unmarshal([]byte(j.stdout.String()), &value))
	return value
}

func (h *home) report() record.Run {
	h.t.Helper()
	return decode[record.Run](h.run(0, "report", "--json"))
}

// history sums up the latest run, as in "2 attempts; rank-stuck [1] restart".
func (h *home) history() string {
	h.t.Helper()
	run := h.report()
	text := fmt.Sprintf("%d attempts", len(run.Attempts))
	for _, i := range run.Incidents {
		text += fmt.Sprintf("; %s %v %s", i.Cause, i.Culprits, i.Action)
	}
	return text
}

func (h *home) wantHistory(want string) {
	h.t.Helper()
	equal(h.t, "the history", h.history(), want)
}

// incident returns the only incident of the latest run.
func (h *home) incident() record.Incident {
	h.t.Helper()
	incidents := h.report().Incidents
	if len(incidents) != 1 {
		h.t.Fatalf("there are %d incidents, want 1", len(incidents))
	}
	return incidents[0]
}

func example(name string) string { return filepath.Join(stage, "examples", name) }

func torchrun(ranks int, args ...string) []string {
	// --standalone would take the host's name for its address, and the tests stay on loopback.
	return append([]string{"torchrun", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "--nproc-per-node", strconv.Itoa(ranks)}, args...)
}

func (h *home) mpirun(flavour string, ranks int, args ...string) []string {
	return append([]string{needProgram(h.t, "mpirun."+flavour), "-np", strconv.Itoa(ranks)}, args...)
}

// words splits flags, and puts a command behind them.
func words(flags string, command ...string) []string {
	return append(strings.Fields(flags), command...)
}

func state(pid int) string {
	p, _ := proc.Find(pid)
	return p.State
}

// outlast lets some timeouts pass. Here the wait is the input of the test, and no guess at how long
// something takes.
func outlast(seconds time.Duration) { time.Sleep(seconds * time.Second) }
