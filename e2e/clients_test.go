package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stepwatch/record"
)

// pythons lists the versions of Python that scripts/tools.sh installs.
var pythons = []string{"3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"}

func (h *home) python(version string) string {
	return needProgram(h.t, filepath.Join(toolsDir, "python"+version, "bin/python3"))
}

// runUntilStall runs a job that hangs after a step, and returns the incident.
func (h *home) runUntilStall(flags string, command ...string) record.Incident {
	h.t.Helper()
	h.run(124, splitArgs(shortTimeoutFlags+" --max-restarts 0 --kill-after 0.2 "+flags, command...)...)
	return h.onlyIncident()
}

// wantStallInPhase checks an incident's step and rank 0's phase, and that the phase's timeout has passed.
func wantStallInPhase(t *testing.T, incident record.Incident, step int64, phase string, timeoutSeconds float64) {
	t.Helper()
	equal(t, "the step", *incident.Step, step)
	equal(t, "the phase", incident.Phases[0], phase)
	if incident.QuietSeconds < timeoutSeconds {
		t.Errorf("the job was stopped after %v s, before the phase's timeout", incident.QuietSeconds)
	}
}

func TestPythonClient(t *testing.T) {
	t.Parallel()
	for _, version := range pythons {
		t.Run(version+"/keeps the newest count with the GIL held", func(t *testing.T) {
			h := quickTest(t)
			incident := h.runUntilStall("--no-inject", h.python(version), "-W", "error", "-c", `
import ctypes, stepwatch
for step in range(100001): stepwatch.beat(step)
with stepwatch.phase("outer", timeout=1.5), stepwatch.phase("inner one"):
    ctypes.PyDLL(None).pause()`)
			wantStallInPhase(t, incident, 100000, "inner_one", 1.5)
		})
		t.Run(version+"/is harmless", func(t *testing.T) {
			h := quickTest(t)
			must(t, os.CopyFS(h.path("site"), os.DirFS("../clients/python")))
			script := h.write("job.py", `
import sys, threading, stepwatch
for step in [None, 1, 2.5, "x", object(), 1 << 80, -1]: stepwatch.beat(step)
@stepwatch.phase("decorated", timeout="never")
def fail(): raise KeyError("mine")
try: fail()
except KeyError as error: print(error, threading.active_count())`)
			for _, prefix := range []string{"", "STEPWATCH_SOCKET=/nowhere", "stepwatch"} {
				command := splitArgs("PYTHONPATH=site "+prefix, h.python(version), "-X", "dev", "-W", "error", script)
				j := h.command(command...).start().wantExit(0)
				equal(t, "the output with "+prefix, j.stdout.String()+j.stderr.String(), "'mine' 1\n")
			}
		})
		t.Run(version+"/chains to the user's sitecustomize", func(t *testing.T) {
			h := quickTest(t).withEnv("PYTHONPATH=mine")
			h.write("mine/sitecustomize.py", "print('mine'); value = 5")
			j := h.run(0, h.python(version), "-c", `
import sitecustomize, sys
print(sitecustomize.value, "stepwatch" in sys.modules, type(sys.meta_path[0]).__name__)`)
			equal(t, "the output", j.stdout.String()+j.stderr.String(), "mine\n5 False ImportWatcher\n")
		})
		t.Run(version+"/leaves an unknown torch alone", func(t *testing.T) {
			h := quickTest(t)
			h.write("torch/__init__.py", "from . import _dynamo; version = 99")
			h.write("torch/_dynamo.py", "")
			j := h.run(0, h.python(version), "-c", `
import sys, torch
print(torch.version, type(torch.__loader__).__name__, "stepwatch._torch" in sys.modules)`)
			equal(t, "the output", j.stdout.String()+j.stderr.String(), "99 SourceFileLoader True\n")
		})
	}
}

// An interpreter that shuts down while a new thread is starting can crash. Running on one core makes that likely.
func TestClientThreadEndsBeforeTheInterpreter(t *testing.T) {
	h := quickTest(t)
	h.run(0, "--max-restarts", "0", "sh", "-ec", `for i in $(seq 30); do "$0" -X dev -c '
import atexit, ctypes, os
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
def check_last():
    responder = stepwatch._link.link.responder
    if not responder.is_stopping: os._exit(3)
atexit.register(check_last)
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # A process that is not dumpable gets the thread.
import stepwatch
atexit.register(stepwatch.beat)'; done`, h.python("3.10"))
	h.wantRunSummary("1 attempts")
}

func TestPythonClientWithoutASharedPage(t *testing.T) {
	incident := quickTest(t).runUntilStall("", "python", "-c", `
import sys, time
sys.modules["ctypes"] = None
import stepwatch
for step in range(5001): stepwatch.beat(step)
with stepwatch.phase("last"): time.sleep(600)`)
	wantStallInPhase(t, incident, 5000, "last", 0)
}

func TestClientNeverWaitsForAStoppedSupervisor(t *testing.T) {
	quickTest(t).run(0, "python", "-c", `
import os, signal
supervisor = int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
os.kill(supervisor, signal.SIGSTOP)
import stepwatch
for step in range(100000):
    with stepwatch.phase("p"): stepwatch.beat(step)
os.kill(supervisor, signal.SIGCONT)`)
}

func TestForkedChildReportsForItself(t *testing.T) {
	h := quickTest(t)
	h.run(1, "--max-restarts", "0", "python", "-W", "ignore", "-c", `
import os, stepwatch
stepwatch.beat(1)
if os.fork() == 0:
    stepwatch.beat(2)
    os._exit(0)
os.wait()
raise KeyError("the parent's")`)
	incident := h.onlyIncident()
	equal(t, "the step", *incident.Step, 2)
	matches(t, incident.Summary, `rank 0 failed with KeyError: "the parent's"`)
}

func TestCHeader(t *testing.T) {
	t.Parallel()
	for name, compiler := range map[string][]string{"C": {"gcc", "-std=c99"}, "C++": {"g++", "-xc++"}} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.write("other.c", "#include \"stepwatch.h\"\nvoid other(void) { stepwatch_phase(\"big solve\", 1.5); }\n")
			h.write("main.c", `
#include "stepwatch.h"
void other(void);
int main(int argc, char **argv) {
  errno = 42;
  for (int step = 0; step <= 1000000; step++) stepwatch_beat(step);
  other();
  return errno != 42 || (argc > 1 && argv[1] && pause());
}
`)
			flags := compiler[1] + " -O2 -Wall -Wextra -pedantic -Werror -I../clients/c"
			program := h.compile(compiler[0], "job", splitArgs(flags, h.path("main.c"), h.path("other.c"))...)
			h.command(program).start().wantExit(0)
			incident := h.runUntilStall("", program, "hang")
			wantStallInPhase(t, incident, 1000000, "big_solve", 1.5)
		})
	}
}

func TestBeatAloneDoesNothing(t *testing.T) {
	j := quickTest(t).shell(0, "set -e; stepwatch beat --step 3; STEPWATCH_SOCKET=/nowhere stepwatch beat --phase x")
	equal(t, "the output", j.stdout.String()+j.stderr.String(), "")
}

func TestLongTempDirIsAvoided(t *testing.T) {
	h := quickTest(t)
	dir := h.path(strings.Repeat("long", 30))
	h.withEnv("TMPDIR="+dir).shell(0, "mkdir $TMPDIR")
	equal(t, "the step", *h.runUntilStall("", "sh", "-c", "stepwatch beat --step 4; sleep 600").Step, 4)
}

func TestOtherUsersCannotConnect(t *testing.T) {
	h := quickTest(t)
	needRoot(t)
	j := h.start("sh", "-c", `echo socket $STEPWATCH_SOCKET; until [ -e done ]; do sleep 0.1; done; exit 3`)
	const client = `
import socket, sys
s = socket.socket(socket.AF_UNIX)
try: s.connect(sys.argv[1]); s.send(b"hello 1\nstep 1\n"); print("closed" if not s.recv(1) else "open")
except PermissionError: print("refused")
except OSError: print("closed")`
	// The folder's permissions stop an ordinary user. They do not stop root, whose connection the server closes.
	for uid, want := range map[uint32]string{nobody - 1: "refused\n", 0: "closed\n"} {
		other := h.command("python", "-c", client, j.awaitOutput(`socket (\S+)\n`))
		other.SysProcAttr.Credential.Uid = uid
		other.Dir = "/"
		equal(t, fmt.Sprint("the result for uid ", uid), other.start().wantExit(0).stdout.String(), want)
	}
	h.write("done", "")
	j.wantExit(3)
	h.wantRunSummary("1 attempts") // If a step had been counted, the crash would have been restarted.
}

func TestHookChangesNeitherResultsNorGraphs(t *testing.T) {
	h := slowTest(t)
	h.write("job.py", `
import inspect, pickle, sys, torch
from torch.utils.data import DataLoader
graphs = []
def backend(graph, _):
    graphs.append([node.name for node in graph.graph.nodes if node.op != "placeholder"])
    return graph.forward
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer, second = torch.optim.Adam([model.weight]), torch.optim.SGD([model.bias], lr=0.1)
forward = torch.compile(model, backend=backend, fullgraph=True)
@torch.compile(backend=backend)
def step(batches):
    forward(next(batches) * 2).sum().backward()
    optimizer.step()
    second.step()
batches = iter(DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True))
for _ in range(6): step(batches)
torch.save(model.state_dict(), "model.pt")
assert pickle.loads(pickle.dumps(torch.save)) is torch.save
print(inspect.getfullargspec(model.load_state_dict).args, inspect.signature(model.load_state_dict))
print(graphs, [p.tolist() for p in model.parameters()], torch.rand(1))
if "stepwatch" in sys.modules:
    print("counters", *[min(n, 9) for n in sys.modules["stepwatch"]._link.link.counters[2:6]], file=sys.stderr)
`)
	bare := h.command("python", "job.py").start().wantExit(0)
	hooked := h.run(0, "python", "job.py")
	matches(t, bare.stdout.String(), `linear`, `addcdiv|_foreach`)
	equal(t, "the graphs and the results", hooked.stdout.String(), bare.stdout.String())
	equal(t, "steps, batches, saves and compiles", hooked.awaitOutput(`counters (.*)`), "6 6 2 9")
	addedLines := strings.Count(hooked.stderr.String(), "\n") - strings.Count(bare.stderr.String(), "\n")
	equal(t, "the number of added lines on stderr", addedLines, 1)
}

func TestTypoAfterTheFirstBatchIsNotRestarted(t *testing.T) {
	h := slowTest(t)
	h.run(1, "python", "-c", `
import torch, tqdm
for batch in tqdm.tqdm(torch.utils.data.DataLoader(range(9)), mininterval=0):
    if batch == 3: modell(batch)`)
	h.wantRunSummary("1 attempts")
}

func TestRanksAreRecognised(t *testing.T) {
	t.Parallel()
	// Each rank starts a child that inherits the rank's variables. The rank then writes its pid to a file, whose name
	// holds the rank that the launcher has given it.
	const script = `
import os, subprocess, sys, time, stepwatch
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
rank = os.environ.get(sys.argv[1], 0)
open(f"rank{rank}", "w").write(str(os.getpid()))
while sum(name.startswith("rank") for name in os.listdir()) < int(sys.argv[2]): time.sleep(0.05)
stepwatch.beat()
time.sleep(600)`
	const flags = "stepwatch --timeout 3 --startup-timeout 120 --max-restarts 0 --kill-after 1"
	slurm := func(h *home, command ...string) *job {
		needProgram(h.t, "slurmctld")
		return h.runInCluster("with-slurm.sh", command...)
	}
	for name, c := range map[string]struct {
		ranks   int
		command func(h *home) *job
	}{
		"python": {1, func(h *home) *job { return h.command(splitArgs(flags, "python", "job.py", "NONE", "1")...) }},
		"torchrun in a batch script": {2, func(h *home) *job {
			return h.withEnv("SLURM_PROCID=0").command(splitArgs(flags, torchrun(2, "job.py", "RANK", "2")...)...)
		}},
		"openmpi with a wrapper": {3, func(h *home) *job {
			mpirun := h.mpirun("openmpi", 3, "sh", "-c", "python job.py OMPI_COMM_WORLD_RANK 3 | tee")
			return h.withEnv("SLURM_PROCID=0").command(splitArgs(flags, mpirun...)...)
		}},
		"mpich": {3, func(h *home) *job {
			return h.command(splitArgs(flags, h.mpirun("mpich", 3, "python", "job.py", "PMI_RANK", "3")...)...)
		}},
		"srun": {3, func(h *home) *job { return slurm(h, splitArgs(flags+" srun -n 3 python job.py SLURM_PROCID 3")...) }},
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			h.write("job.py", script)
			c.command(h).start().wantExit(124)
			var got, want []string
			for _, p := range h.onlyIncident().Processes {
				if p.Rank >= 0 {
					got = append(got, fmt.Sprint(p.Rank, " has pid ", p.PID))
				}
			}
			for rank := range c.ranks {
				want = append(want, fmt.Sprint(rank, " has pid ", h.read(fmt.Sprint("rank", rank))))
			}
			slices.Sort(got)
			equal(t, "the ranks", fmt.Sprint(got), fmt.Sprint(want))
		})
	}
}
