package e2e

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stepwatch/report"
)

// hangCase is a case of examples/faults with its right answer.
type hangCase struct {
	name  string
	ranks int
	// want is the cause, the culprits and the trigger. A proven hang, and a crash, get no timeout.
	want string
	says string // a pattern for the printed diagnosis
}

const (
	afterSteps  = "--timeout 3 --startup-timeout 120"
	beforeSteps = "--timeout 5"
)

var torchHangs = []hangCase{
	{"sleeping_rank", 2, "rank-stuck [1] idle", `rank 1 never joined all_reduce #\d+\n.*rank 1 .*<lambda> \(hangs.py:\d+\) > sleep\n  rank 0 waits in all_reduce, from steps`},
	{"spinning_rank", 2, "rank-stuck [1] idle", `spin \(hangs.py:\d+\) > running`},
	{"polling_rank", 2, "rank-stuck [1] idle", `poll \(hangs.py:\d+\)`},
	{"stopped_rank", 2, "rank-stuck [1] idle", `rank 1 is stopped, and never joined all_reduce`},
	{"gil_deadlock", 2, "rank-stuck [1] idle", `(?s)waiting for the GIL.*thread \d+ of rank 1: <lambda>`},
	{"chain_of_groups", 3, "rank-stuck [2] idle", `(?s)rank 2 never joined all_reduce #1 of group 2.*rank 0 waits in all_reduce #1 of group 1 for rank 1`},
	{"different_collectives", 3, "collective-mismatch [2] proven", `rank 2 in all_reduce #\d+, but ranks 0-1 in barrier`},
	{"uneven_batches", 3, "collective-mismatch [0] proven", `rank 0 in barrier #\d+, but ranks 1-2 in all_reduce`},
	{"stuck_worker", 2, "dataloader [1] idle", `child \d+ .* of rank 1: __getitem__ \(hangs.py`},
	{"worker_died_at_spawn", 2, "dataloader [1] idle", `child \d+ .* of rank 1: has died`},
	{"stale_build_lock", 2, "lock [0 1] idle", `stop: the lock is stale: remove /.*/build.lock`},
	{"lock_wait_that_logs", 2, "lock [1] idle", `download.lock, held by rank 0`},
	{"blocking_lock", 2, "lock [1] idle", `cache.lock, held by rank 0`},
	{"hung_file_system", 2, "storage [1] idle", `open of /.*/scratch/shard, state D on /.*/scratch \(fuse\)`},
	{"missing_rank", 2, "rendezvous [2] idle", `rank 2 of 3 missing`},
	{"doubled_rank", 3, "rendezvous [1 2] idle", `rank 1 has been started more than once, and rank 2 of 3 missing`},
	{"hang_in_destroy", 2, "exit-hang [] idle", `cannot get out of destroy_process_group`},
	{"thread_that_never_ends", 2, "exit-hang [] idle", `stop: the work is done`},
	{"error_then_hang_in_destroy", 1, "rank-died [0] idle", `rank 0 failed with ValueError: bad sample on rank 0, and cannot exit`},
	{"exception", 2, "crash [1] crashed", `rank 1 failed with ValueError: bad sample 17`},
	{"out_of_memory", 2, "oom [1] crashed", `rank 1 failed with RuntimeError`},
	{"segfault", 3, "rank-died [1] crashed", `rank 1 died with SIGSEGV`},
	{"silent_exit", 2, "rank-died [1] proven", `rank 1 .*; rank 0 waits in all_reduce`},
	{"hidden_breakpoint", 2, "input-wait [0] idle", `stop: the job waits for input`},
	{"all_asleep", 2, "unknown [] idle", `no single culprit`},
}

var whole = flag.Bool("whole", false, "run the whole catalogue, and the whole comparison of results with and without stepwatch")

// variants are the cases that differ little from another. Each takes half a minute of PyTorch's imports,
// so only "make catalogue" runs them.
var variants = strings.Fields(`mpirun/stuck_worker mpirun/segfault mpich/sleeping_rank torchrun/polling_rank torchrun/uneven_batches
	torchrun/lock_wait_that_logs torchrun/thread_that_never_ends torchrun/doubled_rank torchrun/out_of_memory torchrun/all_asleep
	torchrun/worker_died_at_spawn torchrun/spinning_rank torchrun/counters_that_reset torchrun/declared_phase torchrun/nothing_left_to_do
	torchrun/suspended_with_us_true torchrun/skipping_batches torchrun/long_native_call`)

func runCase(t *testing.T, name string, f func(*testing.T)) {
	if *whole || !slices.Contains(variants, name) {
		t.Run(name, f)
	}
}

// check runs a hang. The command's last word is the case.
func (c hangCase) check(h *home, command []string) {
	flags, code := afterSteps, 124
	switch {
	case strings.HasSuffix(c.want, "proven"):
		flags = ""
	case strings.HasSuffix(c.want, "crashed"):
		flags, code = "", 1
		if c.name == "segfault" && strings.Contains(command[0], "mpirun") {
			code = 139
		}
	case strings.HasPrefix(c.want, "rendezvous"), strings.HasPrefix(c.name, "lock_wait"), strings.HasPrefix(c.name, "stale"),
		strings.Contains(command[0], "mpirun") && !strings.Contains(strings.Join(command, " "), ".py"):
		flags = beforeSteps
	}
	if c.name == "hung_file_system" {
		dir, _ := h.hungMount(false)
		command = append(command, dir+"/shard")
	}
	j := h.command(splitArgs("stepwatch --verbose --max-restarts 0 --kill-after 2 "+flags, command...)...)
	j.openStdin()
	j.start().wantExit(code)
	i := h.onlyIncident()
	equal(h.t, "the diagnosis", fmt.Sprintf("%s %v %s", i.Cause, i.Culprits, i.Trigger), c.want)
	matches(h.t, report.Incident(i, ""), c.says)
	h.t.Logf("acted after %.1f s", i.QuietSeconds)
}

func TestCatalogueHangs(t *testing.T) {
	t.Parallel()
	for _, c := range torchHangs {
		runCase(t, "torchrun/"+c.name, func(t *testing.T) { c.check(slowTest(t), torchrun(c.ranks, example("faults/hangs.py"), c.name)) })
		if c.name == "sleeping_rank" || c.name == "segfault" || c.name == "stuck_worker" {
			runCase(t, "mpirun/"+c.name, func(t *testing.T) {
				h := slowTest(t)
				c.check(h, h.mpirun("openmpi", c.ranks, "python", example("faults/hangs.py"), c.name))
			})
		}
	}

	for _, c := range []hangCase{
		{"sleeping_rank", 4, "rank-stuck [2] idle", `rank 2 never joined MPI_Allreduce\n.*solver::sleeping_rank \(mpi\) > sleep\n  ranks 0-1,3 wait in MPI_Allreduce, from solver::exchange`},
		{"spinning_rank", 3, "rank-stuck [1] idle", `solver::spinning_rank \(mpi\) > running`},
		{"different_collectives", 4, "collective-mismatch [3] proven", `rank 3 in MPI_Barrier, but ranks 0-2 in MPI_Allreduce`},
		{"same_collective", 2, "collective-hang [] idle", `all ranks wait in MPI_Allreduce; no single culprit`},
		{"dead_rank", 3, "rank-died [1] proven", `ranks 0,2 wait in MPI_Allreduce`},
		{"survivors_in_abort", 3, "rank-died [1] proven", `ranks 0,2 wait in the abort of a communicator`},
	} {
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
		hangCase{want: "rank-died [1] proven", says: `rank 1 failed with KeyError: 'no such utterance'; ranks 0,2 wait`}.
			check(h, h.mpirun("openmpi", 3, "python", example("faults/mpi_crash.py")))
	})
	runCase(t, "fake-driver/stuck_in_cuda", func(t *testing.T) {
		h := slowTest(t).withFakeDriver("")
		hangCase{want: "device-hang [0] idle", says: `(?s)stuck in cuStreamSynchronize.*2 healthy`}.check(h, []string{"python", "-c", stuckInCUDAScript})
	})
}

const stuckInCUDAScript = "import ctypes, stepwatch; stepwatch.beat(); ctypes.CDLL('libcuda.so.1').cuStreamSynchronize()"

func (h *home) compileSolver(flavour string) string {
	return h.compile("mpicxx."+flavour, "mpi", "-O2", example("faults/mpi.cc"))
}

func TestCatalogueHealthy(t *testing.T) {
	t.Parallel()
	survives := func(h *home, flags string, command []string) {
		h.run(0, splitArgs("--verbose --max-restarts 0 "+flags, command...)...)
		h.wantRunSummary("1 attempts")
	}
	for _, name := range []string{
		"evaluation_on_rank_0", "slow_checkpoint", "compilation", "skipping_batches", "long_native_call", "counters_that_reset", "declared_phase",
	} {
		runCase(t, "torchrun/"+name, func(t *testing.T) {
			survives(slowTest(t), afterSteps, torchrun(2, example("faults/healthy.py"), name, "9"))
		})
	}
	for _, name := range []string{"tokenising_on_rank_0", "nothing_left_to_do"} {
		runCase(t, "torchrun/"+name, func(t *testing.T) {
			survives(slowTest(t), beforeSteps, torchrun(2, example("faults/healthy.py"), name, "15"))
		})
	}
	for _, name := range []string{"long_computation", "only_collectives"} {
		runCase(t, "openmpi/"+name, func(t *testing.T) {
			h := slowTest(t)
			survives(h, beforeSteps, h.mpirun("openmpi", 2, h.compileSolver("openmpi"), name, "15"))
		})
	}

	// The scheduler stops either the ranks alone, or us with them.
	for _, withUs := range []bool{false, true} {
		runCase(t, fmt.Sprintf("torchrun/suspended_with_us_%v", withUs), func(t *testing.T) {
			h := slowTest(t)
			script := h.write("train.py", `
import os, sys, time
sys.path.append(sys.argv[1])
from harness import Training, dist, torch
training, done = Training().steps(), torch.zeros(1)
print("stepping", flush=True)
while not done:
    time.sleep(0.05)
    done += os.path.exists("done")
    dist.all_reduce(done)
    training.steps(1)
`)
			j := h.start(splitArgs(afterSteps, torchrun(2, script, example("faults"))...)...)
			j.awaitOutput(`(?s)stepping.*stepping`)
			signalAll := func(sig syscall.Signal) {
				for _, p := range h.processes() {
					if withUs || strings.HasPrefix(p.Name, "python") {
						p.Signal(sig)
					}
				}
			}
			signalAll(syscall.SIGSTOP)
			sleepSeconds(9)
			signalAll(syscall.SIGCONT)
			h.write("done", "")
			j.wantExit(0)
			h.wantRunSummary("1 attempts")
		})
	}
}
