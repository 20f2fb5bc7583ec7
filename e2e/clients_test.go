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

// python returns the path of one version's interpreter.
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
func wantStallInPhase(t testing.TB, incident record.Incident, step int64, phase string, timeoutSeconds float64) {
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
		for name, check := range map[string]func(h *home, python string){
			"keeps the newest count with the GIL held": checkClientWithTheGILHeld,
			"is harmless":                        checkClientIsHarmless,
			"chains to the user's sitecustomize": checkUsersSitecustomizeRuns,
			"leaves an unknown torch alone":      checkUnknownTorchIsLeftAlone,
		} {
			t.Run(version+"/"+name, func(t *testing.T) {
				if version != pythons[0] {
					skipIfShort(t)
				}
				h := quickTest(t)
				check(h, h.python(version))
			})
		}
	}
}

// checkClientWithTheGILHeld hangs in a call that keeps the GIL, so no thread of the client can send the last step.
func checkClientWithTheGILHeld(h *home, python string) {
	incident := h.runUntilStall("--no-inject", python, "-W", "error", "-c", `
import ctypes, stepwatch
for step in range(100001):
    stepwatch.beat(step)
with stepwatch.phase("outer", timeout=1.5), stepwatch.phase("inner one"):
    ctypes.PyDLL(None).pause()`)
	wantStallInPhase(h.t, incident, 100000, "inner_one", 1.5)
}

// checkClientIsHarmless passes bad arguments to the client. The client must not raise, warn, hide the program's own
// exception or start a thread. That holds with no supervisor, with one that cannot be reached, and under stepwatch.
func checkClientIsHarmless(h *home, python string) {
	must(h.t, os.CopyFS(h.path("site"), os.DirFS("../clients/python")))
	script := h.write("job.py", `
import sys, threading, stepwatch
for step in [None, 1, 2.5, "x", object(), 1 << 80, -1]:
    stepwatch.beat(step)

@stepwatch.phase("decorated", timeout="never")
def fail():
    raise KeyError("mine")

try:
    fail()
except KeyError as error:
    print(error, threading.active_count())`)
	for _, prefix := range []string{"", "STEPWATCH_SOCKET=/nowhere", "stepwatch"} {
		command := splitArgs("PYTHONPATH=site "+prefix, python, "-X", "dev", "-W", "error", script)
		j := h.command(command...).start().wantExit(0)
		equal(h.t, "the output with "+prefix, j.stdout.String()+j.stderr.String(), "'mine' 1\n")
	}
}

// checkUsersSitecustomizeRuns checks that the hook, which is itself a sitecustomize module, does not hide the user's.
func checkUsersSitecustomizeRuns(h *home, python string) {
	h.withEnv("PYTHONPATH=mine")
	h.write("mine/sitecustomize.py", "print('mine')\nvalue = 5")
	j := h.run(0, python, "-c", `
import sitecustomize, sys
print(sitecustomize.value, "stepwatch" in sys.modules, type(sys.meta_path[0]).__name__)`)
	equal(h.t, "the output", j.stdout.String()+j.stderr.String(), "mine\n5 False ImportWatcher\n")
}

// checkUnknownTorchIsLeftAlone imports a package "torch" that has none of the functions that the hook wraps.
func checkUnknownTorchIsLeftAlone(h *home, python string) {
	h.write("torch/__init__.py", "from . import _dynamo\nversion = 99")
	h.write("torch/_dynamo.py", "")
	j := h.run(0, python, "-c", `
import sys, torch
print(torch.version, type(torch.__loader__).__name__, "stepwatch._torch" in sys.modules)`)
	equal(h.t, "the output", j.stdout.String()+j.stderr.String(), "99 SourceFileLoader True\n")
}

// An interpreter that shuts down while a new thread is starting can crash. Running on one core makes the crash likely.
func TestClientThreadEndsBeforeTheInterpreter(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	const script = `
import atexit, ctypes, os
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])

# This handler is registered first, and so runs last.
@atexit.register
def check_that_thread_was_stopped():
    if not stepwatch._link.link.responder.is_stopping:
        os._exit(3)

# The client starts its thread only in a process that is not dumpable.
PR_SET_DUMPABLE = 4
ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
import stepwatch
atexit.register(stepwatch.beat)`
	const repeat = `for i in $(seq 30); do "$@"; done`
	h.run(0, "--max-restarts", "0", "sh", "-ec", repeat, "sh", h.python("3.10"), "-X", "dev", "-c", script)
	h.wantRunSummary("1 attempts")
}

// Without ctypes the client cannot share a page of memory with stepwatch, and sends its steps as lines.
func TestPythonClientWithoutASharedPage(t *testing.T) {
	incident := quickTest(t).runUntilStall("", "python", "-c", `
import sys, time
sys.modules["ctypes"] = None
import stepwatch
for step in range(5001):
    stepwatch.beat(step)
with stepwatch.phase("last"):
    time.sleep(600)`)
	wantStallInPhase(t, incident, 5000, "last", 0)
}

func TestClientNeverWaitsForAStoppedSupervisor(t *testing.T) {
	quickTest(t).run(0, "python", "-c", `
import os, signal
# The job's parent is the keeper, and the keeper's parent is the supervisor.
supervisor = int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
os.kill(supervisor, signal.SIGSTOP)
import stepwatch
for step in range(100000):
    with stepwatch.phase("p"):
        stepwatch.beat(step)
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

// The header compiles without warnings, preserves errno, and shares its state between the files of a program.
func TestCHeader(t *testing.T) {
	t.Parallel()
	const otherFile = `
#include "stepwatch.h"
void enter_phase(void) { stepwatch_phase("big solve", 1.5); }
`
	const mainFile = `
#include "stepwatch.h"
void enter_phase(void);
int main(int argc, char **argv) {
  errno = 42;
  for (int step = 0; step <= 1000000; step++) stepwatch_beat(step);
  enter_phase();
  if (errno != 42) return 1;
  if (argc > 1 && strcmp(argv[1], "hang") == 0) return pause();
  return 0;
}
`
	for name, c := range map[string]struct{ compiler, languageFlag string }{
		"C":   {"gcc", "-std=c99"},
		"C++": {"g++", "-xc++"},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "C" {
				skipIfShort(t)
			}
			h := quickTest(t)
			flags := c.languageFlag + " -O2 -Wall -Wextra -pedantic -Werror -I../clients/c"
			args := splitArgs(flags, h.write("main.c", mainFile), h.write("other.c", otherFile))
			program := h.compile(c.compiler, "job", args...)
			h.command(program).start().wantExit(0)
			incident := h.runUntilStall("", program, "hang")
			wantStallInPhase(t, incident, 1000000, "big_solve", 1.5)
		})
	}
}

// Without a supervisor, "stepwatch beat" succeeds and prints nothing.
func TestBeatAloneDoesNothing(t *testing.T) {
	j := quickTest(t).shell(0, `
		set -e
		stepwatch beat --step 3
		STEPWATCH_SOCKET=/nowhere stepwatch beat --phase x`)
	equal(t, "the output", j.stdout.String()+j.stderr.String(), "")
}

// The path of a Unix socket has at most 107 bytes, so stepwatch cannot put its socket in this TMPDIR.
func TestLongTempDirIsAvoided(t *testing.T) {
	h := quickTest(t)
	dir := h.path(strings.Repeat("long", 30))
	h.withEnv("TMPDIR="+dir).shell(0, "mkdir $TMPDIR")
	incident := h.runUntilStall("", "sh", "-c", "stepwatch beat --step 4; sleep 600")
	equal(t, "the step", *incident.Step, 4)
}

func TestOtherUsersCannotConnect(t *testing.T) {
	h := quickTest(t)
	needRoot(t)
	j := h.start("sh", "-c", `
		echo socket $STEPWATCH_SOCKET
		until [ -e done ]; do sleep 0.1; done
		exit 3`)
	const client = `
import socket, sys
connection = socket.socket(socket.AF_UNIX)
try:
    connection.connect(sys.argv[1])
    connection.send(b"hello 1\nstep 1\n")
    print("open" if connection.recv(1) else "closed")
except PermissionError:
    print("refused")
except OSError:
    print("closed")`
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

// The same compiled training runs with and without stepwatch, and prints its graphs, weights and random state.
func TestHookChangesNeitherResultsNorGraphs(t *testing.T) {
	h := slowTest(t).withFullExit()
	h.write("job.py", `
import inspect, pickle, sys, torch
from torch.utils.data import DataLoader
graphs = []
def backend(graph, _):
    graphs.append([node.name for node in graph.graph.nodes if node.op != "placeholder"])
    return graph.forward
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam([model.weight])
second_optimizer = torch.optim.SGD([model.bias], lr=0.1)
forward = torch.compile(model, backend=backend, fullgraph=True)
@torch.compile(backend=backend)
def step(batches):
    forward(next(batches) * 2).sum().backward()
    optimizer.step()
    second_optimizer.step()
batches = iter(DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True))
for _ in range(6):
    step(batches)
torch.save(model.state_dict(), "model.pt")
assert pickle.loads(pickle.dumps(torch.save)) is torch.save
print(inspect.getfullargspec(model.load_state_dict).args, inspect.signature(model.load_state_dict))
print(graphs, [p.tolist() for p in model.parameters()], torch.rand(1))
if "stepwatch" in sys.modules:
    # The number of compilations varies, so the counters are capped at 9.
    counters = sys.modules["stepwatch"]._link.link.counters[2:6]
    print("counters", *[min(count, 9) for count in counters], file=sys.stderr)
`)
	bare := h.command("python", "job.py").start().wantExit(0)
	hooked := h.run(0, "python", "job.py")
	matches(t, bare.stdout.String(), `linear`, `addcdiv|_foreach`)
	equal(t, "the graphs and the results", hooked.stdout.String(), bare.stdout.String())
	equal(t, "steps, batches, saves and compiles", hooked.awaitOutput(`counters (.*)`), "6 6 2 9")
	addedLines := strings.Count(hooked.stderr.String(), "\n") - strings.Count(bare.stderr.String(), "\n")
	equal(t, "the number of added lines on stderr", addedLines, 1) // The one line holds the counters.
}

// Batches and a progress bar are no training steps, so this job has failed before its first step.
func TestTypoAfterTheFirstBatchIsNotRestarted(t *testing.T) {
	h := slowTest(t)
	h.run(1, "python", "-c", `
import torch, tqdm
for batch in tqdm.tqdm(torch.utils.data.DataLoader(range(9)), mininterval=0):
    if batch == 3:
        modell(batch)`)
	h.wantRunSummary("1 attempts; crash [0] stop")
}

func TestRanksAreRecognised(t *testing.T) {
	t.Parallel()
	// Each rank starts a child that inherits the rank's variables. The rank then writes its pid to a file, whose name
	// holds the rank that the launcher has assigned. The arguments are the launcher's variable for the rank, and the
	// number of ranks.
	const script = `
import os, subprocess, sys, time, stepwatch
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
rank = os.environ.get(sys.argv[1], 0)
open(f"rank{rank}", "w").write(str(os.getpid()))
while sum(name.startswith("rank") for name in os.listdir()) < int(sys.argv[2]):
    time.sleep(0.05)
stepwatch.beat()
time.sleep(600)`
	const stepwatch = "stepwatch --timeout 3 --startup-timeout 120 --max-restarts 0 --kill-after 1"
	// A batch script has this variable, and passes it on to all ranks of another launcher.
	const inBatchScript = "SLURM_PROCID=0"
	for name, c := range map[string]struct {
		ranks   int
		command func(h *home) *job
	}{
		"python": {ranks: 1, command: func(h *home) *job {
			return h.command(splitArgs(stepwatch, "python", "job.py", "NONE", "1")...)
		}},
		"torchrun in a batch script": {ranks: 2, command: func(h *home) *job {
			return h.withEnv(inBatchScript).command(splitArgs(stepwatch, torchrun(2, "job.py", "RANK", "2")...)...)
		}},
		"openmpi with a wrapper": {ranks: 3, command: func(h *home) *job {
			mpirun := h.mpirun("openmpi", 3, "sh", "-c", "python job.py OMPI_COMM_WORLD_RANK 3 | tee")
			return h.withEnv(inBatchScript).command(splitArgs(stepwatch, mpirun...)...)
		}},
		"mpich": {ranks: 3, command: func(h *home) *job {
			mpirun := h.mpirun("mpich", 3, "python", "job.py", "PMI_RANK", "3")
			return h.command(splitArgs(stepwatch, mpirun...)...)
		}},
		"srun": {ranks: 3, command: func(h *home) *job {
			return h.slurmCommand(splitArgs(stepwatch + " srun -n 3 python job.py SLURM_PROCID 3")...)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			h.write("job.py", script)
			c.command(h).start().wantExit(124)
			h.wantRanksMatchPIDFiles(c.ranks)
		})
	}
}

// wantRanksMatchPIDFiles checks that the incident's ranks are the processes whose pids are in the files "rankN".
func (h *home) wantRanksMatchPIDFiles(ranks int) {
	h.t.Helper()
	var got, want []string
	for _, p := range h.onlyIncident().Processes {
		if p.Rank >= 0 {
			got = append(got, fmt.Sprint(p.Rank, " has pid ", p.PID))
		}
	}
	for rank := range ranks {
		want = append(want, fmt.Sprint(rank, " has pid ", h.read(fmt.Sprint("rank", rank))))
	}
	slices.Sort(got)
	equal(h.t, "the ranks", fmt.Sprint(got), fmt.Sprint(want))
}
