package e2e

import (
	"flag"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"stepwatch/report"
)

// These tests run the catalogue in examples/faults: jobs that fail in a known way, and healthy jobs that look as if
// they had failed. Every case is also a fixture in supervisor/replay/testdata, which tests the diagnosis in
// milliseconds. A fixture cannot test how its facts were gathered, so "make test" runs one live case for each source
// of facts. "make catalogue" runs all cases.

var whole = flag.Bool("whole", false, "run all cases of the catalogue, of rescues, and of comparisons with bare jobs")

// liveCases are the cases that run without -whole, each with the facts that it is there for. Two sources of facts
// have their live test elsewhere. TestDDPRecoversWithTheSameWeights reads a rank's stacks and its flight recorder, and
// TestFSDP2RecoversFromAHangAndACrash has the hook report an exception.
var liveCases = map[string]string{
	"torchrun/gil_deadlock":          "the holder of the GIL",
	"torchrun/different_collectives": "a proof, which needs no timeout",
	"torchrun/stuck_worker":          "the children of a rank",
	"torchrun/stale_build_lock":      "Python's local variables, and lock files",
	"torchrun/blocking_lock":         "the kernel's list of locks",
	"torchrun/hung_file_system":      "system calls and mounts",
	"torchrun/missing_rank":          "the ranks' environment",
	"torchrun/segfault":              "the death of a rank by a signal",
	"torchrun/hidden_breakpoint":     "a read of standard input",
	"mpirun/sleeping_rank":           "PyTorch under mpirun",
	"openmpi/sleeping_rank":          "the stacks of C++ and Open MPI",
	"openmpi/dead_rank":              "a rank that has gone without a report",
	"mpich/different_collectives":    "the stacks of MPICH",
	"mpi4py/crash":                   "an exception in a job without PyTorch",
	"fake-driver/stuck_in_cuda":      "the CUDA probe",
	"torchrun/evaluation_on_rank_0":  "work on one rank, while the other waits",
	"torchrun/slow_checkpoint":       "files that are being written",
	"torchrun/suspended_ranks":       "processes that the scheduler has stopped",
	"openmpi/only_collectives":       "work that shows only in the registers",
	"torchrun/tokenising_on_rank_0":  "work before the first step",
}

func runCase(t *testing.T, name string, run func(*testing.T)) {
	if *whole || liveCases[name] != "" {
		t.Run(name, run)
	}
}

// The timeouts of the cases. A proven hang and a crash must be found under the defaults.
const (
	timeoutAfterSteps  = "--timeout 3 --startup-timeout 120"
	timeoutBeforeSteps = "--timeout 5"
)

// hangCase is a failing job of the catalogue, with the right answer.
type hangCase struct {
	name  string
	ranks int
	// want is the cause, the culprits and the trigger.
	want string
	// message is a pattern for the printed diagnosis.
	message string
	// beforeSteps means that the job hangs before it has made a step.
	beforeSteps bool
}

// torchHangs are the cases of examples/faults/hangs.py.
var torchHangs = []hangCase{
	{name: "sleeping_rank", ranks: 2, want: "rank-stuck [1] idle",
		message: `rank 1 never joined all_reduce #\d+; it is in <lambda> \(hangs.py:\d+\)\n` +
			`.*rank 1 .*<lambda> \(hangs.py:\d+\) > sleep\n` +
			`  rank 0 waits in all_reduce, from steps`},
	{name: "spinning_rank", ranks: 2, want: "rank-stuck [1] idle",
		message: `spin \(hangs.py:\d+\) > running`},
	{name: "polling_rank", ranks: 2, want: "rank-stuck [1] idle",
		message: `poll \(hangs.py:\d+\)`},
	{name: "stopped_rank", ranks: 2, want: "rank-stuck [1] idle",
		message: `rank 1 is stopped, and never joined all_reduce`},
	{name: "gil_deadlock", ranks: 2, want: "rank-stuck [1] idle",
		message: `(?s)waiting for the GIL.*thread \d+ of rank 1: <lambda>`},
	{name: "chain_of_groups", ranks: 3, want: "rank-stuck [2] idle",
		message: `(?s)rank 2 never joined all_reduce #1 of group 2.*` +
			`rank 0 waits in all_reduce #1 of group 1 for rank 1`},
	{name: "different_collectives", ranks: 3, want: "collective-mismatch [2] proven",
		message: `rank 2 in all_reduce #\d+ at different_collectives \(hangs.py:\d+\), but ranks 0-1 in barrier`},
	{name: "uneven_batches", ranks: 3, want: "collective-mismatch [0] proven",
		message: `rank 0 in barrier #\d+ at .*, but ranks 1-2 in all_reduce`},
	{name: "stuck_worker", ranks: 2, want: "dataloader [1] idle",
		message: `child \d+ .* of rank 1: __getitem__ \(hangs.py`},
	{name: "worker_died_at_spawn", ranks: 2, want: "dataloader [1] idle",
		message: `child \d+ .* of rank 1: has died`},
	{name: "stale_build_lock", ranks: 2, want: "lock [0 1] idle", beforeSteps: true,
		message: `stop: the lock is stale: remove /.*/build.lock`},
	{name: "lock_wait_that_logs", ranks: 2, want: "lock [1] idle", beforeSteps: true,
		message: `download.lock, held by rank 0`},
	{name: "blocking_lock", ranks: 2, want: "lock [1] idle",
		message: `cache.lock, held by rank 0`},
	{name: "hung_file_system", ranks: 2, want: "storage [1] idle",
		message: `open of /.*/scratch/shard, state D on /.*/scratch \(fuse\)`},
	{name: "missing_rank", ranks: 2, want: "rendezvous [2] idle", beforeSteps: true,
		message: `rank 2 of 3 missing`},
	{name: "doubled_rank", ranks: 3, want: "rendezvous [1 2] idle", beforeSteps: true,
		message: `rank 1 has been started more than once, and rank 2 of 3 missing`},
	{name: "hang_in_destroy", ranks: 2, want: "exit-hang [] idle",
		message: `cannot get out of destroy_process_group`},
	{name: "thread_that_never_ends", ranks: 2, want: "exit-hang [] idle",
		message: `stop: the work is done`},
	{name: "error_then_hang_in_destroy", ranks: 1, want: "rank-died [0] idle",
		message: `rank 0 failed with ValueError: bad sample on rank 0, and cannot exit`},
	{name: "exception", ranks: 2, want: "crash [1] crashed",
		message: `rank 1 failed with ValueError: bad sample 17; the exception was raised in \S+ \(hangs.py:\d+\)`},
	{name: "out_of_memory", ranks: 2, want: "oom [1] crashed",
		message: `rank 1 failed with RuntimeError`},
	{name: "segfault", ranks: 3, want: "rank-died [1] crashed",
		message: `rank 1 died with SIGSEGV`},
	{name: "silent_exit", ranks: 2, want: "rank-died [1] proven",
		message: `rank 1 .*; rank 0 waits in all_reduce`},
	{name: "hidden_breakpoint", ranks: 2, want: "input-wait [0] idle",
		message: `stop: the job waits for input`},
	{name: "all_asleep", ranks: 2, want: "unknown [] idle",
		message: `no single culprit`},
}

// mpiHangs are the cases of examples/faults/mpi.cc, a program that reports no steps.
var mpiHangs = []hangCase{
	{name: "sleeping_rank", ranks: 4, want: "rank-stuck [2] idle", beforeSteps: true,
		message: `rank 2 never joined MPI_Allreduce; .*\n.*solver::sleeping_rank \(mpi\) > sleep\n` +
			`  ranks 0-1,3 wait in MPI_Allreduce, from solver::exchange`},
	{name: "spinning_rank", ranks: 3, want: "rank-stuck [1] idle", beforeSteps: true,
		message: `solver::spinning_rank \(mpi\) > running`},
	{name: "different_collectives", ranks: 4, want: "collective-mismatch [3] proven",
		message: `rank 3 in MPI_Barrier at .*, but ranks 0-2 in MPI_Allreduce`},
	{name: "same_collective", ranks: 2, want: "collective-hang [] idle", beforeSteps: true,
		message: `all ranks wait in MPI_Allreduce at .*; no single culprit`},
	{name: "dead_rank", ranks: 3, want: "rank-died [1] proven",
		message: `ranks 0,2 wait in MPI_Allreduce`},
	{name: "survivors_in_abort", ranks: 3, want: "rank-died [1] proven",
		message: `ranks 0,2 wait in the abort of a communicator`},
}

func (c hangCase) timeoutFlags() string {
	switch {
	case !strings.HasSuffix(c.want, "idle"):
		return ""
	case c.beforeSteps:
		return timeoutBeforeSteps
	}
	return timeoutAfterSteps
}

// exitCode is 124 for a job that stepwatch kills, and the launcher's own code for a crash.
func (c hangCase) exitCode(launcher string) int {
	switch {
	case !strings.HasSuffix(c.want, "crashed"):
		return 124
	case c.name == "segfault" && strings.Contains(launcher, "mpirun"):
		return 128 + int(syscall.SIGSEGV)
	}
	return 1
}

// check runs the case's command under stepwatch, and checks the one incident that must come of it.
func (c hangCase) check(h *home, command []string) {
	if c.name == "hung_file_system" {
		dir, _ := h.hungMount(false)
		command = append(command, dir+"/shard")
	}
	j := h.command(splitArgs("stepwatch --verbose --max-restarts 0 --kill-after 2 "+c.timeoutFlags(), command...)...)
	j.openStdin()
	j.start().wantExit(c.exitCode(command[0]))
	incident := h.onlyIncident()
	equal(h.t, "the diagnosis", fmt.Sprintf("%s %v %s", incident.Cause, incident.Culprits, incident.Trigger), c.want)
	matches(h.t, report.Incident(incident, ""), c.message)
	h.t.Logf("acted after %.1f s", incident.QuietSeconds)
}

const stuckInCUDAScript = "import ctypes, stepwatch; " +
	"stepwatch.beat(); " +
	"ctypes.CDLL('libcuda.so.1').cuStreamSynchronize()"

// compileSolver builds examples/faults/mpi.cc with "openmpi" or "mpich".
func (h *home) compileSolver(flavour string) string {
	return h.compile("mpicxx."+flavour, "mpi", "-O2", example("faults/mpi.cc"))
}

func TestCatalogueHangs(t *testing.T) {
	t.Parallel()
	for _, c := range torchHangs {
		runCase(t, "torchrun/"+c.name, func(t *testing.T) {
			c.check(slowTest(t), torchrun(c.ranks, example("faults/hangs.py"), c.name))
		})
		if c.name == "sleeping_rank" || c.name == "segfault" || c.name == "stuck_worker" {
			runCase(t, "mpirun/"+c.name, func(t *testing.T) {
				h := slowTest(t)
				c.check(h, h.mpirun("openmpi", c.ranks, "python", example("faults/hangs.py"), c.name))
			})
		}
	}

	for _, c := range mpiHangs {
		runCase(t, "openmpi/"+c.name, func(t *testing.T) {
			h := slowTest(t).withEnv("OMPI_MCA_orte_allowed_exit_without_sync=1")
			c.check(h, h.mpirun("openmpi", c.ranks, h.compileSolver("openmpi"), c.name))
		})
		if c.name == "sleeping_rank" || c.name == "different_collectives" {
			runCase(t, "mpich/"+c.name, func(t *testing.T) {
				h := slowTest(t)
				c.check(h, h.mpirun("mpich", c.ranks, h.compileSolver("mpich"), c.name))
			})
		}
	}

	runCase(t, "mpi4py/crash", func(t *testing.T) {
		h := slowTest(t).withEnv("MPI4PY_LIBMPI=libmpi.so.40")
		c := hangCase{
			want:    "rank-died [1] proven",
			message: `rank 1 failed with KeyError: 'no such utterance'; ranks 0,2 wait`,
		}
		c.check(h, h.mpirun("openmpi", 3, "python", example("faults/mpi_crash.py")))
	})
	runCase(t, "fake-driver/stuck_in_cuda", func(t *testing.T) {
		c := hangCase{want: "device-hang [0] idle", message: `(?s)spin_kernel.*> cuStreamSynchronize.*2 healthy`}
		c.check(slowTest(t).withFakeDriver(""), []string{"python", "-c", stuckInCUDAScript})
	})
}

// wantJobLeftAlone runs a healthy job, which must finish in its first attempt and without an incident.
func (h *home) wantJobLeftAlone(flags string, command []string) {
	h.run(0, splitArgs("--verbose --max-restarts 0 "+flags, command...)...)
	h.wantRunSummary("1 attempts")
}

// Each healthy job makes no step for three times its timeout. Its last argument is that time in seconds.
func TestCatalogueHealthy(t *testing.T) {
	t.Parallel()
	for _, name := range []string{
		"evaluation_on_rank_0", "slow_checkpoint", "compilation", "skipping_batches",
		"long_native_call", "counters_that_reset", "declared_phase",
	} {
		runCase(t, "torchrun/"+name, func(t *testing.T) {
			slowTest(t).wantJobLeftAlone(timeoutAfterSteps, torchrun(2, example("faults/healthy.py"), name, "9"))
		})
	}
	for _, name := range []string{"tokenising_on_rank_0", "nothing_left_to_do"} {
		runCase(t, "torchrun/"+name, func(t *testing.T) {
			slowTest(t).wantJobLeftAlone(timeoutBeforeSteps, torchrun(2, example("faults/healthy.py"), name, "15"))
		})
	}
	for _, name := range []string{"long_computation", "only_collectives"} {
		runCase(t, "openmpi/"+name, func(t *testing.T) {
			h := slowTest(t)
			h.wantJobLeftAlone(timeoutBeforeSteps, h.mpirun("openmpi", 2, h.compileSolver("openmpi"), name, "15"))
		})
	}
	runCase(t, "torchrun/suspended_ranks", func(t *testing.T) { checkSuspension(slowTest(t), false) })
	runCase(t, "torchrun/suspended_with_stepwatch", func(t *testing.T) { checkSuspension(slowTest(t), true) })
}

// trainUntilDoneScript trains until the file "done" appears. Its argument is the folder of the catalogue.
const trainUntilDoneScript = `
import os, sys, time
sys.path.append(sys.argv[1])
from harness import Training, dist, torch
training = Training().steps()
done = torch.zeros(1)
print("stepping", flush=True)
while not done:
    time.sleep(0.05)
    done += os.path.exists("done")
    dist.all_reduce(done)
    training.steps(1)
`

// checkSuspension stops and continues a job, as a scheduler does. Some schedulers stop stepwatch with the ranks.
func checkSuspension(h *home, includeStepwatch bool) {
	script := h.write("train.py", trainUntilDoneScript)
	j := h.start(splitArgs(timeoutAfterSteps, torchrun(2, script, example("faults"))...)...)
	j.awaitOutput(`(?s)stepping.*stepping`)
	signalAll := func(sig syscall.Signal) {
		for _, process := range h.processes() {
			if includeStepwatch || strings.HasPrefix(process.Name, "python") {
				process.Signal(sig)
			}
		}
	}
	signalAll(syscall.SIGSTOP)
	sleepSeconds(9)
	signalAll(syscall.SIGCONT)
	h.write("done", "")
	j.wantExit(0)
	h.wantRunSummary("1 attempts")
	if !includeStepwatch {
		matches(h.t, h.run(0, "analyze", h.latestRun().Dir).stdout.String(), `\d+ looks from .*: suspended`)
	}
}
