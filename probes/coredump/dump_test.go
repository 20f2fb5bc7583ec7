package coredump

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// behaviourVariable makes the test binary play a process with a CUDA context.
const behaviourVariable = "FAKE_DRIVER"

func TestMain(m *testing.M) {
	behaviour := os.Getenv(behaviourVariable)
	if behaviour == "" {
		os.Exit(m.Run())
	}
	err := playDriver(behaviour)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}

// playDriver serves the trigger pipe, and prints "ready" and "written" on the way.
func playDriver(behaviour string) error {
	pathOf := func(variable string) string {
		return strings.ReplaceAll(os.Getenv(variable), "%p", strconv.Itoa(os.Getpid()))
	}
	err := unix.Mkfifo(pathOf(pipeVariable), 0o600)
	if err != nil {
		return err
	}
	pipe, err := os.OpenFile(pathOf(pipeVariable), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	fmt.Println("ready")
	_, err = pipe.Read(make([]byte, 1))
	if err != nil || behaviour == "exits" {
		return err
	}
	if behaviour == "loses a trigger" {
		_, _ = pipe.Read(make([]byte, 1))
	}
	if behaviour == "waits" {
		_, _ = io.ReadAll(os.Stdin)
	}
	// The dump is larger than the buffer of a FIFO, as every real one is.
	dump := buildDump(testSection{data: make([]byte, 2<<20)}, gridTable(grid(0x1000, gridActive)))
	if behaviour == "cuts" {
		dump = dump[:len(dump)/2]
	}
	err = os.WriteFile(pathOf(fileVariable), dump, 0o600)
	fmt.Println("written")
	return err
}

type fakeProcess struct {
	pid    int
	stdin  io.Closer
	stdout *bufio.Reader
}

func startFakeProcess(t *testing.T, environ []string, behaviour string, inherited ...*os.File) fakeProcess {
	t.Helper()
	command := exec.Command(os.Args[0])
	command.Env = append(slices.Clone(environ), behaviourVariable+"="+behaviour)
	command.ExtraFiles = inherited
	stdin, err := command.StdinPipe()
	must(t, err)
	stdout, err := command.StdoutPipe()
	must(t, err)
	must(t, command.Start())
	t.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	p := fakeProcess{pid: command.Process.Pid, stdin: stdin, stdout: bufio.NewReader(stdout)}
	_, err = p.stdout.ReadString('\n')
	must(t, err)
	return p
}

func wantSpinKernel(t *testing.T, result Result) {
	t.Helper()
	if result.Err != nil || !slices.Equal(result.Kernels, []string{spinName}) {
		t.Errorf("got %+v, want %s", result, spinName)
	}
}

func TestDumpReadsEachProcessAndLeavesNoFile(t *testing.T) {
	folder := t.TempDir()
	environ, d := mustArm(t, folder)
	plain := startFakeProcess(t, environ, "dumps")
	cleaned := startFakeProcess(t, environ, "dumps")
	must(t, os.Remove(d.prefix+strconv.Itoa(cleaned.pid)))
	failures := map[int]string{
		startFakeProcess(t, environ, "exits").pid:                            "the process has exited",
		startFakeProcess(t, environ, "cuts").pid:                             "it is truncated",
		startFakeProcess(t, append(environ, fileVariable+"=x"), "dumps").pid: "the job has changed CUDA_COREDUMP_FILE",
	}
	pids := []int{os.Getpid(), plain.pid, cleaned.pid}
	for pid := range failures {
		pids = append(pids, pid)
	}

	results := d.Dump(d.FindPipes(pids), time.Minute)
	if len(results) != 5 {
		t.Fatalf("got %+v, want five results", results)
	}
	wantSpinKernel(t, results[plain.pid])
	wantSpinKernel(t, results[cleaned.pid])
	for pid, want := range failures {
		if err := results[pid].Err; err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	d.Close()
	wantFiles(t, folder)
}

func TestAnInheritedPipeIsNotTheProcesssOwn(t *testing.T) {
	environ, d := mustArm(t, t.TempDir())
	parent := startFakeProcess(t, environ, "dumps")
	parentsPipe, err := os.OpenFile(d.prefix+strconv.Itoa(parent.pid), os.O_RDONLY|unix.O_NONBLOCK, 0)
	must(t, err)
	defer parentsPipe.Close()
	child := startFakeProcess(t, environ, "dumps", parentsPipe)
	pipes := d.FindPipes([]int{os.Getpid(), child.pid})
	if len(pipes) != 1 || pipes[0].PID != child.pid || pipes[0].innerPID != child.pid {
		t.Errorf("got %+v, want only the pipe of %d", pipes, child.pid)
	}
}

func TestASilentProcessCostsOnlyItsOwnDump(t *testing.T) {
	const timeout = 5 * time.Second
	environ, d := mustArm(t, t.TempDir())
	fast := startFakeProcess(t, environ, "dumps")
	silent := startFakeProcess(t, environ, "waits")

	results := d.Dump(d.FindPipes([]int{fast.pid, silent.pid}), timeout)
	wantSpinKernel(t, results[fast.pid])
	if err := results[silent.pid].Err; !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the silent process gave %v", err)
	}

	// A dump that comes too late has nowhere to go.
	must(t, silent.stdin.Close())
	_, err := silent.stdout.ReadString('\n')
	must(t, err)
	wantFiles(t, d.dumpFolder)
}

func TestScratchSpaceIsBounded(t *testing.T) {
	folder := t.TempDir()
	const dumps = 1 << 20
	space := findScratchSpace([]string{folder + "/missing", folder}, dumps)
	var stat unix.Statfs_t
	must(t, unix.Statfs(folder, &stat))
	if space.folder != folder || space.limit <= 0 || space.limit*dumps > int64(stat.Blocks)*stat.Bsize/2 {
		t.Errorf("got %+v", space)
	}

	space.limit = 1000
	dump := bytes.NewReader(make([]byte, 1<<20))
	_, err := space.readKernels(dump)
	if err == nil || !strings.Contains(err.Error(), "more than 1000 bytes") || dump.Len() != 1<<20-1001 {
		t.Errorf("got %v, with %d bytes left", err, dump.Len())
	}
	wantFiles(t, folder)
}

func TestALostTriggerIsRepeated(t *testing.T) {
	environ, d := mustArm(t, t.TempDir())
	p := startFakeProcess(t, environ, "loses a trigger")
	wantSpinKernel(t, d.Dump(d.FindPipes([]int{p.pid}), time.Minute)[p.pid])
}
