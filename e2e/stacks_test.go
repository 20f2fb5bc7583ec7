package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// selfDescribing blocks two threads, after each has written down its own stack. Then it takes the GIL
// for good, or stops.
const selfDescribing = `
import ctypes, json, os, signal, sys, threading, stepwatch
def note():
    frame, frames = sys._getframe(1), []
    while frame:
        frames.append(f"{frame.f_code.co_name} {frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    json.dump(frames, open(f"thread{threading.get_native_id()}", "w"))
noted, for_ever = threading.Lock(), threading.Lock()
noted.acquire(); for_ever.acquire()
def größe_数据_𐐀():
    yield note(), noted.release(), for_ever.acquire()
def deep(n):
    # A comment, and a call over several lines, make the line table take other forms.


    return deep(
        n - 1,
    ) if n else (note(), stepwatch.beat(), ctypes.PyDLL(None).pause() if sys.argv[1] == "gil" else os.kill(os.getpid(), signal.SIGSTOP))
threading.Thread(target=lambda: sorted([1], key=lambda _: next(größe_数据_𐐀())), daemon=True).start()
noted.acquire()
for _ in range(100): sum(range(3))
deep(300)
`

func pythonFrames(thread stacks.Thread) (frames []string) {
	for _, f := range thread.Frames {
		if !f.Native {
			frames = append(frames, fmt.Sprintf("%s %s:%d", f.Function, f.File, f.Line))
		}
	}
	return frames
}

// dumpUntil takes snapshots of the latest run until its first process is as wanted.
func (h *home) dumpUntil(wanted func(stacks.Process) bool) stacks.Process {
	h.awaitLaunch()
	dump := func() stacks.Process { return decodeStdout[record.Incident](h.run(0, "dump", "--json")).Processes[0] }
	eventually(h.t, "the process to settle", func() bool { return wanted(dump()) })
	return dump() // the other one may have begun too early
}

func TestPythonStacksEqualTheInterpretersOwn(t *testing.T) {
	t.Parallel()
	for _, version := range pythons {
		for _, build := range []string{"static", "shared"} {
			t.Run(version+"/"+build, func(t *testing.T) {
				h := quickTest(t)
				python, how := h.python(version), "gil"
				if prefix := filepath.Join(toolsDir, "python"+version); build == "shared" {
					h.write("main.c", "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }")
					python = h.compile("gcc", "embedder", h.path("main.c"), "-L"+prefix+"/lib", "-Wl,-rpath,"+prefix+"/lib", "-lpython"+version)
					h.withEnv("PYTHONHOME=" + prefix)
					how = "stop"
				}
				j := h.start("--kill-after", "0", python, h.write("jöb.py", selfDescribing), how)
				p := h.dumpUntil(func(p stacks.Process) bool {
					return p.State == "T" || slices.ContainsFunc(p.MainThread().Frames, func(f stacks.Frame) bool { return f.Function == "pause" })
				})
				equal(t, "the version and the problem", p.Python+p.Problem, strings.TrimSuffix(version, "t"))
				compared := 0
				for _, thread := range p.Threads {
					var want []string
					if json.Unmarshal([]byte(h.read(fmt.Sprint("thread", thread.ID))), &want) == nil {
						equal(t, "the stack", strings.Join(pythonFrames(thread), "\n"), strings.Join(want, "\n"))
						compared++
					}
				}
				equal(t, "the number of threads compared", compared, 2)
				equal(t, "the state after the snapshot", processState(p.PID), p.State)
				h.killJob(j)
			})
		}
	}
}

func (h *home) killJob(j *job) {
	must(h.t, j.Process.Kill())
	eventually(h.t, "the tree to go", func() bool { return len(h.processes()) == 0 })
}

func TestForbiddenReadingFallsBackOnTheHook(t *testing.T) {
	h := quickTest(t)
	i := h.runUntilStall("", "python", "-c", `
import ctypes, time, stepwatch
def secret(): time.sleep(600)
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
stepwatch.beat()
secret()`)
	equal(t, "the place", i.Groups[0].Location, "secret (<string>:3)")
	matches(t, strings.Join(i.Notes, "\n"), `rank 0: the kernel forbids reading it: .*dumpable.*from the hook`)
}

func TestUnreadableProcessThatComputesIsLeftAlone(t *testing.T) {
	h := quickTest(t)
	h.run(0, splitArgs("--timeout 2", "python", "-c", `
import ctypes, time
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
end = time.monotonic() + 6
while time.monotonic() < end: sum(range(1000))`)...)
	h.wantRunSummary("1 attempts")
}

// blockedRankScript is a PyTorch process whose threads wait in gloo, in the autograd engine and in Python.
const blockedRankScript = `
import ctypes, os, threading, torch, torch.distributed as dist
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # under Yama, let the other tools in too
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.set_num_threads(4)
torch.randn(512, 512) @ torch.randn(512, 512)
threading.Thread(target=threading.Event().wait, daemon=True).start()
def blocks(_):
    os.write(1, b"pid %d\n" % os.getpid())
    ctypes.CDLL(None).pause()
x = torch.ones(1, requires_grad=True)
x.register_hook(blocks)
(x * 2).sum().backward()
`

func TestFramesEqualThoseOfOtherTools(t *testing.T) {
	h := slowTest(t)
	j := h.start("--timeout", "0", "--kill-after", "0", "python", "-c", blockedRankScript)
	pid := j.awaitOutput(`pid (\d+)\n`)
	p := h.dumpUntil(func(p stacks.Process) bool {
		return !slices.ContainsFunc(p.Threads, func(t stacks.Thread) bool { return t.State != "S" }) && p.MainThread().Frames[0].Function == "pause"
	})
	h.stopSupervisor(j) // a thread can have only one tracer
	threads := map[int]stacks.Thread{}
	for _, thread := range p.Threads {
		threads[thread.ID] = thread
	}

	type spyThread struct {
		ID     int `json:"os_thread_id"`
		Frames []struct {
			Name, Filename string
			Line           int
		}
	}
	spied := decodeStdout[[]spyThread](h.command("py-spy", "dump", "--json", "--pid", pid).start().wantExit(0))
	equal(t, "py-spy's number of threads", len(spied), 2)
	for _, thread := range spied {
		var want []string
		for _, f := range thread.Frames {
			want = append(want, fmt.Sprintf("%s %s:%d", f.Name[strings.LastIndexByte(f.Name, '.')+1:], f.Filename, f.Line))
		}
		equal(t, "the Python frames", fmt.Sprint(pythonFrames(threads[thread.ID])), fmt.Sprint(want))
	}

	// eu-stack gives return addresses in the process, and we the calls in their libraries. We leave out the
	// interpreter's own frames.
	maps, _ := os.ReadFile("/proc/" + pid + "/maps")
	offset := func(file, address string) uint64 {
		base := regexp.MustCompile(`(?m)^(\w+)-.* ` + regexp.QuoteMeta(file) + `$`).FindSubmatch(maps)
		start, _ := strconv.ParseUint(string(base[1]), 16, 64)
		pc, _ := strconv.ParseUint(address, 0, 64)
		return pc - start
	}
	text := h.command(needProgram(t, "eu-stack"), "-q", "-m", "-n", "0", "-p", pid).start().wantExit(0).stdout.String()
	frame, compared := regexp.MustCompile(`#(\d+) +(0x\w+) +- (\S+)`), 0
	skipped := func(file string, thread stacks.Thread) bool {
		name := filepath.Base(file)
		return len(pythonFrames(thread)) > 0 && (strings.HasPrefix(name, "python3") || strings.HasPrefix(name, "libpython") || strings.HasPrefix(name, "libc.so"))
	}
	for _, block := range strings.Split(text, "TID ")[1:] {
		id, _, _ := strings.Cut(block, ":")
		tid, _ := strconv.Atoi(id)
		var got, want []string
		for _, m := range frame.FindAllStringSubmatch(block, -1) {
			if at := offset(m[3], m[2]); !skipped(m[3], threads[tid]) {
				if m[1] != "0" {
					at--
				}
				want = append(want, fmt.Sprintf("%s+%#x", filepath.Base(m[3]), at))
			}
		}
		for _, f := range threads[tid].Frames {
			if f.Native && !skipped(f.File, threads[tid]) {
				got = append(got, fmt.Sprintf("%s+%#x", filepath.Base(f.File), f.Offset))
			}
		}
		equal(t, "the native frames of thread "+id, strings.Join(got, "\n"), strings.Join(want, "\n"))
		compared += len(want)
	}
	t.Logf("compared %d native frames of %d threads", compared, len(threads))
	if compared < 30 {
		t.Errorf("eu-stack has shown only %d frames:\n%s", compared, text)
	}
	matches(t, fmt.Sprint(p.MainThread().Frames), `blocks \(<string>:\d+\).* torch::autograd::Engine::thread_main \(libtorch_cpu.so\).* backward \(_tensor.py`)
	h.killJob(j)
}

func (h *home) stopSupervisor(j *job) {
	j.signal(unix.SIGSTOP)
	eventually(h.t, "the supervisor to stop", func() bool { return processState(j.Process.Pid) == "T" })
}

func TestSnapshotsDoNotDisturbABusyTraining(t *testing.T) {
	h := slowTest(t)
	// The shell keeps it from being our child, whose halts our own wait would report.
	j := h.command("sh", "-c", `python -c "$0"; exit $?`, `
import ctypes, os, signal, torch
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, lambda number, _: os._exit(100 + number))
def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        model(torch.randn(128, 64)).square().mean().backward()
        optimizer.step()
    return model[0].weight.tolist()
first = train()
print("training", os.getpid(), flush=True)
while not os.path.exists("done"): assert train() == first
`).start()
	pid := j.awaitPID(`training (\d+)\n`)
	memory, err := stacks.OpenMemory(pid)
	must(t, err)
	defer memory.Close()
	var reader stacks.Reader
	defer reader.Close()
	whole := 0
	for range 1000 {
		p := reader.Read(stacks.CaptureThreads(pid, 1), memory)
		if frames := pythonFrames(p.MainThread()); len(frames) > 0 && strings.HasPrefix(frames[len(frames)-1], "<module> <string>") {
			whole++
		}
	}
	t.Logf("%d of 1000 Python stacks were whole", whole)
	if whole < 950 {
		t.Errorf("only %d of 1000 Python stacks were whole", whole)
	}

	// A reader that is killed, if possible while it holds the thread, must leave nothing behind.
	traced := func() bool {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		return !bytes.Contains(status, []byte("TracerPid:\t0\n"))
	}
	caught := 0
	for range 60 {
		dump := h.start("dump", "--pid", strconv.Itoa(pid))
		for deadline := time.Now().Add(rand.N(200 * time.Millisecond)); time.Now().Before(deadline) && !dump.hasEnded(); {
			if traced() {
				caught++
				break
			}
		}
		_ = dump.Process.Kill()
		eventually(t, "the release", func() bool { return dump.hasEnded() && !traced() })
		if s := processState(pid); s == "T" || s == "t" {
			t.Fatalf("the training is left in state %s", s)
		}
	}
	t.Logf("%d of 60 readers were killed while they were attached", caught)
	h.write("done", "")
	j.wantExit(0)
}

func TestAnalyzeReadsRealTools(t *testing.T) {
	h := slowTest(t)
	h.write("job.py", `
import ctypes, faulthandler, os, threading
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
threading.Thread(target=threading.Event().wait, daemon=True).start()
def all_reduce(): block()
def load_shard(): block()
def block():
    faulthandler.dump_traceback(open("faulthandler.rank" + os.environ["RANK"], "w")); print("pid", os.getpid(), flush=True); ctypes.CDLL(None).pause()
load_shard() if os.environ["RANK"] == "1" else all_reduce()
`)
	gdb := needProgram(t, "gdb")
	for rank := range 3 {
		j := h.command(fmt.Sprint("RANK=", rank), "python", "job.py").start()
		pid := j.awaitOutput(`pid (\d+)\n`)
		eventually(t, "the pause", func() bool { return processState(j.Process.Pid) == "S" })
		h.shell(0, fmt.Sprintf("py-spy dump --pid %s >spy.rank%d; py-spy dump --native --pid %[1]s >>native.txt", pid, rank))
		h.shell(0, fmt.Sprintf("{ echo '== rank %d =='; %s -batch -p %s -ex 'thread apply all bt'; } >>gdb.txt 2>&1", rank, gdb, pid))
	}
	for _, files := range []string{"faulthandler.rank2 faulthandler.rank1 faulthandler.rank0", "spy.rank0 spy.rank1 spy.rank2", "native.txt", "gdb.txt spy.rank0 spy.rank1 spy.rank2"} {
		i := decodeStdout[record.Incident](h.run(0, splitArgs("analyze --json "+files)...))
		equal(t, "the diagnosis from "+files, fmt.Sprint(i.Summary, i.Groups[1].Ranks, len(i.Processes[0].Threads) >= 2), "rank 1 never joined all_reduce[0 2] true")
		if strings.HasPrefix(files, "gdb") {
			matches(t, fmt.Sprint(i.Groups[0].Frames), `pause .*Py_BytesMain.*load_shard`)
		}
	}
}

// Each program stops where one of its variables explains it. No hook helps, and none of its code is run.
func TestVariablesAreReadFromOutside(t *testing.T) {
	t.Parallel()
	for _, version := range pythons {
		t.Run(version, func(t *testing.T) {
			h := quickTest(t)
			must(t, os.CopyFS(h.path("library"), os.DirFS("testdata/variables")))
			// The shell keeps it from being our child.
			j := h.command("sh", "-c", `"$0" library/main.py; exit $?`, h.python(version)).start()
			pid := j.awaitPID(`blocked (\d+)\n`)
			defer func() {
				must(t, unix.Kill(pid, unix.SIGKILL))
				j.wantExit(137)
			}()
			memory, err := stacks.OpenMemory(pid)
			must(t, err)
			defer memory.Close()
			var reader stacks.Reader
			defer reader.Close()
			p := reader.Read(stacks.CaptureThreads(pid, 1), memory)

			equal(t, "the uncaught exception", p.Uncaught, "BadSample: größe 17, 3")
			equal(t, "the exception being handled", p.Handling, "FileNotFoundError: [Errno 2] No such file or directory: 'missing.txt'")
			equal(t, "the rendezvous", fmt.Sprint(p.Rendezvous), "&{0 1000}")
			var locks []string
			for _, thread := range p.Threads {
				if thread.Lock != nil {
					locks = append(locks, fmt.Sprint(strings.TrimPrefix(thread.Lock.Path, h.dir), " ", thread.Lock.Marker))
				}
			}
			slices.Sort(locks)
			equal(t, "the locks", strings.Join(locks, ", "), "/baton true, /baton-with-dict true, /flock false, /soft true")
		})
	}
}
