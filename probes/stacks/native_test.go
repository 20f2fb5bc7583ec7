package stacks

import (
	"bufio"
	"bytes"
	"cmp"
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
)

// build compiles testdata/target.c. Where there is no compiler, $TARGET names one that is built already.
func build(t testing.TB, flags ...string) string {
	t.Helper()
	if built := os.Getenv("TARGET"); built != "" {
		return built
	}
	program := filepath.Join(t.TempDir(), "target")
	if output, err := exec.Command("gcc", append(flags, "testdata/target.c", "-o", program)...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return program
}

func start(t testing.TB, program, how string) (*exec.Cmd, io.WriteCloser) {
	t.Helper()
	cmd := exec.Command(program, how)
	stdin, _ := cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
	_, _ = bufio.NewReader(stdout).ReadString('\n')
	for how != "spin" && how != "signals" && readThread(cmd.Process.Pid, CapturedThread{ID: cmd.Process.Pid}).State != "S" {
		time.Sleep(time.Millisecond)
	}
	return cmd, stdin
}

func snapshot(t *testing.T, pid int) Process {
	t.Helper()
	memory, err := OpenMemory(pid)
	if err != nil {
		t.Fatal(err)
	}
	defer memory.Close()
	var reader Reader
	defer reader.Close()
	return reader.Read(CaptureThreads(pid, 3), memory)
}

// own lists the functions of the program itself.
func own(p Process) string {
	var names []string
	for _, frame := range p.Main().Frames {
		if strings.HasSuffix(frame.File, "/target") && !strings.HasPrefix(frame.Function, "_") {
			names = append(names, cmp.Or(frame.Function, "??"))
		}
	}
	return strings.Join(names, " ")
}

func TestUnwind(t *testing.T) {
	for _, flags := range []string{"-O2", "-O0", "-O2 -no-pie -fno-omit-frame-pointer"} {
		program := build(t, strings.Fields(flags)...)
		for how, want := range map[string]string{
			"block": "blocks outer main", "alloca": "blocks sized_at_run_time outer main", "assembly": "blocks hand_written outer main",
			"signal": "blocks handler outer main", "deep": "blocks " + strings.Repeat("recurses ", 10001) + "outer main",
		} {
			cmd, _ := start(t, program, how)
			if got := own(snapshot(t, cmd.Process.Pid)); got != want {
				t.Errorf("%s with %s: got %.200s, want %.200s", how, flags, got, want)
			}
		}
	}
}

func TestRunningThreadIsSampledAndRunsOn(t *testing.T) {
	cmd, _ := start(t, build(t, "-O2"), "spin")
	p := snapshot(t, cmd.Process.Pid)
	for len(p.Main().Samples) < 3 || !strings.HasPrefix(own(p), "spins") { // it may still have been in ready
		p = snapshot(t, cmd.Process.Pid)
	}
	status := readText(procPath(p.PID, "status"))
	if !strings.HasSuffix(own(p), "spins outer main") || !regexp.MustCompile(`(?s)State:\tR.*TracerPid:\t0\n`).MatchString(status) {
		t.Errorf("got %s, and then:\n%s", own(p), status)
	}
}

func TestPollingThreadIsReadWhileItSleeps(t *testing.T) {
	cmd, _ := start(t, build(t, "-O2"), "poll")
	// A single glance finds it asleep one time in ten. A crowded machine can make even a patient look miss.
	const wanted = 5
	inARow := 0
	for looks := 0; inARow < wanted; looks++ {
		if looks == 200 {
			t.Fatalf("its stack was never found %d times in a row", wanted)
		}
		inARow++
		if !strings.HasSuffix(own(snapshot(t, cmd.Process.Pid)), "polls outer main") {
			inARow = 0
		}
	}
}

func TestHaltInterruptsNoCall(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("only x86-64 can undo the interruption")
	}
	cmd, stdin := start(t, build(t), "epoll")
	asTracer(func() bool {
		for range 20 {
			if err := whileHalted(cmd.Process.Pid, func(registers) {}); err != nil {
				t.Log(err)
				return false
			}
		}
		return true
	})
	stdin.Close()
	if err := cmd.Wait(); err != nil {
		t.Errorf("epoll_wait was interrupted: %v", err)
	}
}

// A lost signal leaves the target waiting, and the test's timeout ends that.
func TestHaltLosesNoSignal(t *testing.T) {
	cmd, _ := start(t, build(t), "signals")
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for range 2000 {
			for unix.Kill(cmd.Process.Pid, 40) != nil {
				runtime.Gosched()
			}
			pause(50 * time.Microsecond)
		}
	}()
	for halting := true; halting; {
		asTracer(func() bool { return whileHalted(cmd.Process.Pid, func(registers) {}) == nil })
		select {
		case <-sent:
			halting = false
		default:
		}
	}
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}

// FuzzUnwind takes the same bytes for a library and for the memory that it is mapped into.
func FuzzUnwind(f *testing.F) {
	image, err := os.ReadFile(build(f, "-O2"))
	if err != nil {
		f.Fatal(err)
	}
	for pc := uint32(0x1000); pc < 0x1500; pc += 0x50 {
		f.Add(image, pc, pc+0x1000)
	}
	f.Fuzz(func(t *testing.T, image []byte, pc, sp uint32) {
		source := bytes.NewReader(image)
		s := &space{
			memory: newMemory(source), loaded: map[uint64]*module{}, exe: "[vdso]",
			mappings: mappings{{end: uint64(len(image)), executable: true, path: "[vdso]"}},
		}
		thread := CapturedThread{Regs: registers{PC: uint64(pc)}}
		thread.Regs.set(regSP, uint64(sp))
		if frames, _ := unwindAll(s, []CapturedThread{thread}); len(frames[0]) > maxFrames {
			t.Errorf("%d frames", len(frames[0]))
		}
		_, _ = findInterpreter(s)
	})
}

func FuzzUnwindRules(f *testing.F) {
	f.Add([]byte{0x0c, 7, 8, 0x90, 1, 0x41, 0x0e, 16, 0x0a, 0x0b, 0x0f, 4, 0x77, 8, 0x06, 0x31, 0x10, 6, 2, 0x76, 0})
	f.Fuzz(func(t *testing.T, code []byte) {
		p := program{codeUnit: 1, dataUnit: -8, target: 1000}
		p.run(&cursor{data: code})
		if len(p.remembered) > 32 {
			t.Errorf("%d states", len(p.remembered))
		}
		evaluate(code, 0, &registers{Known: 0xff}, func(address uint64) (uint64, bool) { return address, true })
	})
}

// FuzzPython reads an interpreter whose memory is the input, repeated, so that every pointer leads somewhere.
func FuzzPython(f *testing.F) {
	f.Add([]byte{0}, uint8(0))
	f.Add([]byte{8, 0, 0, 0, 0, 0, 0, 0}, uint8(2))
	f.Add([]byte{0xe4, 0, 0, 0, 0, 0, 0, 0}, uint8(3))
	f.Fuzz(func(t *testing.T, data []byte, version uint8) {
		if len(data) == 0 {
			return
		}
		minor := 9 + int(version%4)
		py := &interpreter{layout: layouts[minor], codeType: uint64(data[0])}
		py.minor = minor
		reader := py.newReader(repeated(data))
		stacks, _ := reader.stacks([]int{1})
		if len(stacks[1]) > maxPythonFrames {
			t.Errorf("%d frames", len(stacks[1]))
		}
		objects := objectReader{reader}
		objects.exception(uint64(version))
		objects.attribute(uint64(version), "name")
		objects.item(uint64(version), "key")
		objects.local(uint64(version), "name")
		lineIn39(data, int(version))
		lineIn310(data, int(version))
		lineIn311(data, int(version))
	})
}

type repeated []byte

func (r repeated) ReadAt(p []byte, offset int64) (int, error) {
	for i := range p {
		p[i] = r[(offset+int64(i))%int64(len(r))]
	}
	return len(p), nil
}

func TestCircleOfFramesIsATornRead(t *testing.T) {
	const shim = 3
	py := &interpreter{layout: layouts[12]}
	py.minor = 12
	// Every pointer leads to the same place, and as a frame that is a shim, which has no code to check.
	if stacks, whole := py.newReader(repeated{8, 0, 0, 0, 0, 0, shim, 0}).stacks([]int{1}); whole || len(stacks) > 0 {
		t.Errorf("got %v, and whole is %v", stacks, whole)
	}
}
