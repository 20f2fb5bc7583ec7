// Package e2e tests the built program from the outside, with real processes and launchers. When root runs the
// tests, the program runs as "nobody".
//
// A test begins with quickTest or slowTest, which give it a home (home_test.go). In that home it starts jobs
// (job_test.go), and checks their output and their record. When the test ends, the home checks that no process is
// left, that the race detector has found nothing, and that the evidence of each run replays to the same outcome.
package e2e

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// nobody is the number of the user and of the group "nobody".
const nobody = 65534

var (
	// stageDir holds the binaries, a copy of the examples and the homes, where the tests' user can read them.
	stageDir string
	// toolsDir holds what scripts/tools.sh has installed.
	toolsDir = cmp.Or(os.Getenv("TOOLS"), fmt.Sprintf("/var/tmp/stepwatch-tools-%d", os.Getuid()))
)

func TestMain(m *testing.M) {
	flag.Parse()
	var err error
	stageDir, err = os.MkdirTemp("", "e2e-")
	if err == nil {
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

// fillStageDir builds the program twice, and copies the files that jobs need. The build in checked/ has the race
// detector, unless -short is given. The build in plain/ never has it.
func fillStageDir() error {
	syscall.Umask(0o022)
	for dir, withRaceDetector := range map[string]bool{"plain": false, "checked": !testing.Short()} {
		binary := filepath.Join(stageDir, dir, "stepwatch")
		build := exec.Command("go", "build", "-race="+strconv.FormatBool(withRaceDetector), "-o", binary, "..")
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("cannot build: %w\n%s", err, output)
		}
	}
	return errors.Join(
		evictFromPageCache(filepath.Join(stageDir, "plain", "stepwatch")),
		os.Chmod(stageDir, 0o755),
		os.CopyFS(filepath.Join(stageDir, "examples"), os.DirFS("../examples")),
		os.CopyFS(filepath.Join(stageDir, "site"), os.DirFS("testdata/site")),
	)
}

// evictFromPageCache makes the next start read a binary from the disk, as that of an installed program does. The cache
// of a file that has just been written has pages of varying size, which change a process's RSS by several MiB.
func evictFromPageCache(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
}

// quickTest begins a test that needs little CPU time. Its stepwatch runs under the race detector.
func quickTest(t *testing.T) *home {
	t.Helper()
	runInParallel(t)
	return newHome(t, "checked")
}

// slowTest begins a test with a real launcher or a long wait. -short skips the test.
func slowTest(t *testing.T) *home {
	t.Helper()
	skipIfShort(t)
	runInParallel(t)
	needProgram(t, filepath.Join(toolsDir, "venv/bin/torchrun"))
	return newHome(t, "plain").withEnv("PYTHONPATH=" + filepath.Join(stageDir, "site"))
}

// skipIfShort keeps a test out of "make quick".
func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("not in the quick subset")
	}
}

// need skips a test that this machine cannot run. In CI it fails the test instead.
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

// needProgram returns the path of a program that the test cannot do without.
func needProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	need(t, err == nil, name+"; see scripts/tools.sh")
	return path
}

func needRoot(t testing.TB) {
	t.Helper()
	need(t, os.Getuid() == 0, "root")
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

// matches checks that each of the regular expressions matches somewhere in the text.
func matches(t testing.TB, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("no match for %q in:\n%s", pattern, text)
		}
	}
}

// waitLimit is how long a test waits for a condition. Only a test that has already failed reaches the limit.
func waitLimit() time.Duration {
	if testing.Short() {
		return time.Minute
	}
	return 4 * time.Minute
}

// eventually waits until a condition holds.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	deadline := time.Now().Add(waitLimit())
	for !holds() {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// sleepSeconds lets some of stepwatch's timeouts pass. Use it only where the wait is the input of the test, and never
// as a guess at how long something takes.
func sleepSeconds(seconds time.Duration) { time.Sleep(seconds * time.Second) }

// example returns the path of a file in examples/, as a job can read it.
func example(name string) string { return filepath.Join(stageDir, "examples", name) }

// splitArgs splits flags at spaces, and appends the words of a command unchanged.
func splitArgs(flags string, command ...string) []string {
	return append(strings.Fields(flags), command...)
}

// torchrun returns the command that runs a script with that many ranks.
func torchrun(ranks int, args ...string) []string {
	// --standalone would listen on the host's name, and the tests must stay on loopback.
	const launcher = "torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
	return splitArgs(launcher+" --nproc-per-node "+strconv.Itoa(ranks), args...)
}

// mpirun returns the command that runs a program with that many ranks. flavour is "openmpi" or "mpich".
func (h *home) mpirun(flavour string, ranks int, args ...string) []string {
	return append([]string{needProgram(h.t, "mpirun."+flavour), "-np", strconv.Itoa(ranks)}, args...)
}
