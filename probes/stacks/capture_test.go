package stacks

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// buildTarget compiles testdata/target.c. Where there is no compiler, $TARGET names a program that is built already.
func buildTarget(t testing.TB, flags ...string) string {
	t.Helper()
	if built := os.Getenv("TARGET"); built != "" {
		return built
	}
	program := filepath.Join(t.TempDir(), "target")
	output, err := exec.Command("gcc", append(flags, "testdata/target.c", "-o", program)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return program
}

// startTarget starts the program in one of its modes, and waits until the program is blocked or spins.
func startTarget(t testing.TB, program, mode string) (*exec.Cmd, io.WriteCloser) {
	t.Helper()
	target := exec.Command(program, mode)
	stdin, _ := target.StdinPipe()
	stdout, _ := target.StdoutPipe()
	if err := target.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = target.Process.Kill()
		_ = target.Wait()
	})
	_, _ = bufio.NewReader(stdout).ReadString('\n')
	neverBlocks := mode == "spin" || mode == "signals"
	for !neverBlocks && !isAsleep(target.Process.Pid) {
		runtime.Gosched()
	}
	return target, stdin
}

func isAsleep(pid int) bool {
	stat, _ := procfs.Process(pid).Stat()
	return stat.State == "S"
}

func takeSnapshot(t *testing.T, pid int) Process {
	t.Helper()
	return snapshotFromCapture(t, CaptureThreads(pid, 3))
}

func snapshotFromCapture(t *testing.T, capture Capture) Process {
	t.Helper()
	memory, err := OpenMemory(capture.PID)
	if err != nil {
		t.Fatal(err)
	}
	defer memory.Close()
	var reader Reader
	defer reader.Close()
	return reader.Read(capture, memory)
}

// targetFunctions lists the functions of target.c on the main thread's stack.
func targetFunctions(snapshot Process) string {
	var names []string
	for _, frame := range snapshot.MainThread().Frames {
		if strings.HasSuffix(frame.File, "/target") && !strings.HasPrefix(frame.Function, "_") {
			names = append(names, cmp.Or(frame.Function, "??"))
		}
	}
	return strings.Join(names, " ")
}

func TestUnwind(t *testing.T) {
	builds := []string{"-O2", "-O0", "-O2 -no-pie -fno-omit-frame-pointer"}
	if testing.Short() {
		builds = builds[:1]
	}
	for _, flags := range builds {
		program := buildTarget(t, strings.Fields(flags)...)
		for mode, want := range map[string]string{
			"block":    "blocks outer main",
			"alloca":   "blocks sized_at_run_time outer main",
			"assembly": "blocks hand_written outer main",
			"signal":   "blocks handler outer main",
			"deep":     "blocks " + strings.Repeat("recurses ", 10001) + "outer main",
		} {
			target, _ := startTarget(t, program, mode)
			if got := targetFunctions(takeSnapshot(t, target.Process.Pid)); got != want {
				t.Errorf("%s with %s: got %.200s, want %.200s", mode, flags, got, want)
			}
		}
	}
}

func TestRunningThreadIsSampledAndRunsOn(t *testing.T) {
	if testing.Short() {
		t.Skip("a running thread is observed for a second before it is halted")
	}
	target, _ := startTarget(t, buildTarget(t, "-O2"), "spin")
	var snapshot Process
	// At first the target may still be in its function "ready".
	for len(snapshot.MainThread().Samples) < 3 || !strings.HasPrefix(targetFunctions(snapshot), "spins") {
		snapshot = takeSnapshot(t, target.Process.Pid)
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", snapshot.PID))
	runsUntraced := regexp.MustCompile(`(?s)State:\tR.*TracerPid:\t0\n`).Match(status)
	if !strings.HasSuffix(targetFunctions(snapshot), "spins outer main") || !runsUntraced {
		t.Errorf("got %s, and then:\n%s", targetFunctions(snapshot), status)
	}
}

func TestPollingThreadIsReadWhileItSleeps(t *testing.T) {
	if testing.Short() {
		t.Skip("each snapshot can take a second")
	}
	target, _ := startTarget(t, buildTarget(t, "-O2"), "poll")
	// A single read of /proc finds the target asleep one time in ten. On a crowded machine even a snapshot can miss.
	const wanted = 5
	inARow := 0
	for tries := 0; inARow < wanted; tries++ {
		if tries == 200 {
			t.Fatalf("the stack was never found %d times in a row", wanted)
		}
		inARow++
		if !strings.HasSuffix(targetFunctions(takeSnapshot(t, target.Process.Pid)), "polls outer main") {
			inARow = 0
		}
	}
}

func TestHaltInterruptsNoCall(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("only x86-64 can restart the interrupted call")
	}
	target, stdin := startTarget(t, buildTarget(t), "epoll")
	onTracerThread(func() bool {
		for range 20 {
			if err := whileHalted(target.Process.Pid, func(registers) {}); err != nil {
				t.Log(err)
				return false
			}
		}
		return true
	})
	stdin.Close()
	if err := target.Wait(); err != nil {
		t.Errorf("epoll_wait was interrupted: %v", err)
	}
}

// After a lost signal the target would wait until the test times out.
func TestHaltLosesNoSignal(t *testing.T) {
	if testing.Short() {
		t.Skip("sending the signals takes a second or more")
	}
	// target.c expects this many of this real-time signal.
	const (
		signalCount = 2000
		signal      = unix.Signal(40)
	)
	target, _ := startTarget(t, buildTarget(t), "signals")
	allSent := make(chan struct{})
	go func() {
		defer close(allSent)
		for range signalCount {
			for unix.Kill(target.Process.Pid, signal) != nil { // The queue of signals is full.
				runtime.Gosched()
			}
			sleepBriefly(50 * time.Microsecond) // This spreads the signals over many halts.
		}
	}()
	for halting := true; halting; {
		onTracerThread(func() bool { return whileHalted(target.Process.Pid, func(registers) {}) == nil })
		select {
		case <-allSent:
			halting = false
		default:
		}
	}
	if err := target.Wait(); err != nil {
		t.Error(err)
	}
}
