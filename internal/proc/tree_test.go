package proc

import (
	"bufio"
	"errors"
	"os"
	"reflect"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// testTimeout is only reached when a test fails.
const testTimeout = 30 * time.Second

// TestMain lets the test program act as the keeper.
func TestMain(m *testing.M) {
	if os.Args[0] == KeeperName {
		if KeeperMain(os.Args[1:]) != nil {
			os.Exit(1)
		}
		return
	}
	m.Run()
}

func expect[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func awaitClosed(t *testing.T, what string, c <-chan struct{}) {
	t.Helper()
	select {
	case <-c:
	case <-time.After(testTimeout):
		t.Fatalf("timed out waiting for %s", what)
	}
}

// startScript starts a shell script as a job, and returns once the script has printed a line. The returned channel is
// closed when the tree warns.
func startScript(t *testing.T, script string) (tree *Tree, warned chan struct{}) {
	t.Helper()
	output, jobEnd, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() { output.Close() })
	defer jobEnd.Close()
	warned = make(chan struct{})
	marker := "TEST_JOB=" + t.Name()
	tree, err = Start(Job{
		Argv:   []string{"sh", "-c", script},
		Env:    append(os.Environ(), marker),
		Stdout: jobEnd,
		Stderr: jobEnd,
		Marker: marker,
		Warn:   func(error) { close(warned) },
	})
	must(t, err)
	t.Cleanup(tree.Close)
	must(t, output.SetReadDeadline(time.Now().Add(testTimeout)))
	_, err = bufio.NewReader(output).ReadString('\n')
	must(t, err)
	return tree, warned
}

func TestTreeReportsTheExitCode(t *testing.T) {
	for script, want := range map[string]int{"exit 0": 0, "exit 3": 3, "kill -KILL $$": 137} {
		tree, _ := startScript(t, "echo; "+script)
		awaitClosed(t, "an empty tree", tree.Empty())
		expect(t, script, ExitCode(tree.Status()), want)
	}
}

func TestEndKillsAnOrphanThatIgnoresTERM(t *testing.T) {
	tree, _ := startScript(t, `trap "" TERM; sleep 60 & echo`)
	awaitClosed(t, "the command's exit", tree.Exited())
	expect(t, "processes left", len(tree.Processes()), 1)
	gracePassed := false
	survivors := tree.Kill(time.Millisecond, testTimeout, func() { gracePassed = true })
	expect(t, "survivors", survivors, nil)
	expect(t, "TERM was not enough", gracePassed, true)
}

func TestForwardSendsASignalThatWasAimedAtUsAlone(t *testing.T) {
	tree, _ := startScript(t, "echo; exec sleep 60")
	tree.Forward(unix.SIGTERM, nil)
	awaitClosed(t, "an empty tree", tree.Empty())
	expect(t, "signal", tree.Status().Signal(), unix.SIGTERM)
}

func TestTreeAdoptsTheJobOfAKilledKeeper(t *testing.T) {
	tree, warned := startScript(t, "echo; exec sleep 60")
	tree.keeper.Signal(unix.SIGKILL)
	awaitClosed(t, "a warning", warned)
	expect(t, "processes", pidsOf(tree.Processes()), []int{tree.PID()})
	expect(t, "survivors", tree.Kill(0, testTimeout, nil), nil)
	expect(t, "exit code", ExitCode(tree.Status()), 137)
}

func TestStartReportsAMissingCommand(t *testing.T) {
	_, err := Start(Job{Argv: []string{"no-such-command"}, Stdout: os.Stdout, Stderr: os.Stderr})
	startError, ok := errors.AsType[*StartError](err)
	if !ok {
		t.Fatalf("got %v", err)
	}
	expect(t, "message", err.Error(), `cannot run "no-such-command": command not found`)
	expect(t, "exit code", startError.ExitCode(), 127)
}
