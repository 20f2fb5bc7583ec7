package e2e

// These tests run jobs on several nodes of a real Slurm cluster.

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// Rank 1 of the example hangs on node2 in the first attempt. The cases are three ways to put stepwatch around the job.
func TestOneVerdictForManyNodes(t *testing.T) {
	t.Parallel()
	train := example("ddp/train.py")
	for name, script := range map[string]string{
		"srun alone": `
			export WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500
			exec stepwatch srun -l sh -c 'RANK=$SLURM_PROCID python ` + train + `'`,
		"an agent": ". " + example("slurm/many-nodes.sh") + " " + train,
		"peers":    "srun stepwatch torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29500 " + train,
	} {
		t.Run(name, func(t *testing.T) {
			h := multiNodeTest(t)
			log := h.sbatch(script).stdout.String()
			matches(t, log,
				`rank 1 never joined`, `rank 1 +node2, pid \d+: load_batch`, `rank 0 waits in`, `weights \w+`)
			equal(t, "the number of verdicts", strings.Count(log, "  action "), 1)
			h.wantRunSummary("2 attempts; rank-stuck [1] restart")
			equal(t, "the exit code", *h.latestRun().ExitCode, 0)
			equal(t, "the node", h.onlyIncident().Host, "node2")
			nodeRecord := h.shell(0, "cat .local/state/stepwatch/runs/1/nodes/attempt-1-node2-*").stdout.String()
			matches(t, nodeRecord, `load_batch`)
		})
	}
}

func TestMPIOnManyNodes(t *testing.T) {
	t.Parallel()
	t.Run("over ssh", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("SSH=1",
			"OMPI_MCA_btl=self,vader,tcp", "OMPI_MCA_pml=ob1", "OMPI_MCA_mpi_yield_when_idle=1",
			"OMPI_MCA_oob_tcp_if_include=eth0", "OMPI_MCA_btl_tcp_if_include=eth0")
		solver := h.compile("mpicc.openmpi", "solver", "-I../clients/c", example("trainers/solver.c"))
		agent := filepath.Join(stageDir, "plain/stepwatch") // ssh does not pass PATH on.
		j := h.runInSlurm(2, "stepwatch mpirun.openmpi -H node1,node2:2 -np 3 "+agent+" "+solver).wantExit(0)
		matches(t, j.stderr.String(), `rank 1 never joined MPI_Allreduce; .*\n +rank 1 +node2, pid`, `ranks 0,2 wait`)
		h.wantRunSummary("2 attempts; rank-stuck [1] restart")
	})
	t.Run("cannot restart inside its launcher", func(t *testing.T) {
		h := slowTest(t)
		mpirun := h.mpirun("openmpi", 2, "stepwatch", "sh", "-c", "stepwatch beat; exit $OMPI_COMM_WORLD_RANK")
		j := h.command(mpirun...).start().wantExit(1)
		matches(t, j.stderr.String(),
			`stop: MPI cannot start again inside its launcher; .*stepwatch mpirun \.\.\. stepwatch COMMAND`)
	})
	t.Run("nor inside a step of srun", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("UCX_TLS=self,tcp")
		h.compile("mpicc.mpich", "solver", "-I../clients/c", example("trainers/solver.c"))
		j := h.sbatch("srun --mpi=pmi2 stepwatch ./solver")
		matches(t, j.stdout.String(), `stop: MPI cannot start again .*stepwatch srun`)
	})
}

// lockstepScript is a distributed training without PyTorch. Its argument is the number of ranks, and it runs until the
// file "done" appears. A file "crash-RANK", "hang-RANK" or "fault-RANK" makes that rank crash, hang or lose its GPU,
// once. The ranks append lines of the form "EVENT ATTEMPT RANK HOST" to the file "notes".
const lockstepScript = `
import os, signal, socket, sys, time, stepwatch

rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
world_size = int(sys.argv[1])
attempt = int(os.environ["STEPWATCH_ATTEMPT"])

def note(event):
    with open("notes", "a") as notes:
        notes.write(f"{event} {attempt} {rank} {socket.gethostname()}\n")

def save_and_exit(signal_number, _):
    note(signal.Signals(signal_number).name)
    time.sleep(1)
    note("saved")
    sys.exit(signal_number)

def take_request(name):
    path = f"{name}-{rank}"
    if not os.path.exists(path):
        return False
    os.remove(path)
    return True

def barriers_reached(other_rank):
    path = f"at-{attempt}-{other_rank}"
    return os.path.getsize(path) if os.path.exists(path) else 0

signal.signal(signal.SIGTERM, save_and_exit)
signal.signal(signal.SIGUSR1, save_and_exit)
note("start")

# The barrier is compiled under the name of PyTorch's file, so that stepwatch takes the barrier for a collective.
exec(compile("""
def barrier(step):
    open(f"at-{attempt}-{rank}", "a").write("x")
    while min(map(barriers_reached, range(world_size))) < step:
        if os.path.exists("done"):
            sys.exit()
        time.sleep(0.05)
""", "site-packages/torch/distributed/distributed_c10d.py", "exec"))

for step in range(1, 99999):
    barrier(step)
    stepwatch.beat(step + 1000 * attempt)
    if step == 3:
        note("stepping")
    if os.path.exists("done"):
        break
    if take_request("crash"):
        raise KeyError("the first error")
    if take_request("fault"):
        open("fault-" + socket.gethostname(), "w").write("xid-79")
    if take_request("hang"):
        time.sleep(600)
    time.sleep(0.1)
`

// writeLockstepJob writes lockstepScript to "train.py", and returns the command of one rank.
func (h *home) writeLockstepJob(ranks int) string {
	h.write("train.py", lockstepScript)
	return fmt.Sprint("python train.py ", ranks)
}

// runLockstepInSlurm is runInSlurm for a script that submits lockstepScript, and it waits for the script to succeed. In
// the script, $train is the command of one rank, and "await_steps N" waits until all ranks take steps in attempt N.
func (h *home) runLockstepInSlurm(nodes, ranks int, script string) *job {
	h.t.Helper()
	definitions := fmt.Sprintf(`
		train='%s'
		await_steps() {
			until [ "$(grep -c "stepping $1" notes 2>/dev/null)" = %d ]; do sleep 0.1; done
		}
	`, h.writeLockstepJob(ranks), ranks)
	return h.runInSlurm(nodes, definitions+script).wantExit(0)
}

// countNotes returns how often a text occurs in the file "notes".
func (h *home) countNotes(text string) int { return strings.Count(h.read("notes"), text) }

func (h *home) awaitNotes(text string, count int) {
	h.t.Helper()
	eventually(h.t, fmt.Sprint(count, " times ", text), func() bool { return h.countNotes(text) >= count })
}

func TestOnlyTheBadNodeIsCordoned(t *testing.T) {
	t.Parallel()
	const nodes, ranks = 3, 2
	t.Run("and a spare takes its place", func(t *testing.T) {
		h := multiNodeTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
		j := h.runLockstepInSlurm(nodes, ranks, `
			sbatch --nodes 3 --output log --wrap "exec stepwatch srun -N2 -n2 $train"
			await_steps 1
			touch fault-1
			await_steps 2
			touch done
			drained
			cat log
			scontrol show job 1`)
		matches(t, j.stdout.String(),
			`gpu-fault: node2: GPU 1: Xid 79`,
			`GPUs +1 unhealthy, 1 healthy`,
			`a spare node takes its place`,
			`Restarts=0 .*ExitCode=0:0`)
		matches(t, h.read("notes"), `start 2 0 node1`, `start 2 1 node3`)
		h.wantCordonedNodes("node2")
	})
	for name, launcher := range map[string]string{
		"or the job is requeued": "exec stepwatch srun",
		"by peers too":           "srun --kill-on-bad-exit stepwatch",
	} {
		t.Run(name, func(t *testing.T) {
			h := multiNodeTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
			h.write("fault-node2", "needs-reset")
			j := h.runLockstepInSlurm(nodes, ranks, `
				sbatch --nodes 2 --output log --open-mode append --wrap "`+launcher+` $train"
				await grep -q node3 notes
				touch done
				drained
				cat log
				scontrol show job 1`)
			matches(t, j.stdout.String(),
				`gpu-fault: node2: GPU 1: the driver asks for a reset`,
				`Restarts=1 .*ExitCode=0:0`,
				`ExcNodeList=node2\n`)
			equal(t, "the number of notes from node2", h.countNotes("node2"), 0)
			h.wantCordonedNodes("node2")
		})
	}
}

func TestLostNode(t *testing.T) {
	t.Parallel()
	const nodes, ranks = 3, 3
	const startJob = `
		as_nobody sbatch --nodes 3 --no-requeue --output log --wrap "exec stepwatch srun $train"
		await_steps 1`
	// The ranks communicate through files, so they keep taking steps while node3's network is down.
	t.Run("does not end a job that advances", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("AS=root")
		h.runLockstepInSlurm(nodes, ranks, startJob+`
			ip link set to-node3 down
			await grep 'no answer from node3' log
			await grep -r node3 .local/state/stepwatch/runs/1/nodes
			ip link set to-node3 up
			await grep 'in touch with node3 again' log
			as_nobody touch hang-2
			await_steps 2
			touch done
			drained`)
		h.wantRunSummary("2 attempts; rank-stuck [2] restart")
	})
	// node2 has a PID namespace of its own, so "kill -STOP -1" freezes only that node.
	t.Run("is named, and nothing starts beside it", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("AS=root")
		h.runLockstepInSlurm(nodes, ranks, startJob+`
			/run/on node2 sh -c 'kill -STOP -1'
			await grep 'cannot requeue' log`)
		matches(t, h.read("log"), `cause +node-lost: no answer from node2 \(rank 1\)`)
		equal(t, "the number of starts", h.countNotes("start"), ranks)
		h.wantCordonedNodes("node2")
	})
}

func TestSignalsReachAllNodesOnce(t *testing.T) {
	t.Parallel()
	const nodes, ranks = 2, 2
	for _, signal := range []string{"USR1", "TERM"} {
		t.Run(signal, func(t *testing.T) {
			h := multiNodeTest(t)
			h.runLockstepInSlurm(nodes, ranks, `
				sbatch --nodes 2 --output log `+example("slurm/preemption.sh")+` train.py 2
				await_steps 1
				leader_pid=$(sed -n '1s/.*"pid":\([0-9]*\).*/\1/p' .local/state/stepwatch/runs/1/events.jsonl)
				kill -`+signal+` $leader_pid
				drained
				cat log`)
			equal(t, "the number of signals", h.countNotes("SIG"+signal), ranks)
			equal(t, "the number of saves", h.countNotes("saved"), ranks)
			h.wantRunSummary("1 attempts")
		})
	}
}

// The job's script hangs after its srun has succeeded. Once the agents have gone, stepwatch judges the script alone.
func TestScriptGoesOnAfterItsStep(t *testing.T) {
	h := multiNodeTest(t)
	h.sbatch(`
		exec stepwatch --max-restarts 0 sh -c '
			srun stepwatch python -c "import stepwatch; stepwatch.beat()"
			sleep 600'`)
	h.wantRunSummary("1 attempts; rank-stuck [0] stop")
}

func TestSlurmExamples(t *testing.T) {
	h := multiNodeTest(t)
	h.write("hello.py", `
import os, socket, sys
print("hello", socket.gethostname(), os.environ["STEPWATCH_ATTEMPT"], *sys.argv[1:])`)
	j := h.runInSlurm(3, `
		# Arguments: the example, and an option for sbatch.
		run_example() {
			sbatch --output log $2 `+example("slurm")+`/$1 hello.py
			drained
		}
		run_example one-node.sh --nodes=1
		run_example array.sh --array=7
		run_example spare-node.sh --nodes=3
		cat log`).wantExit(0)
	matches(t, j.stdout.String(), `hello node1 1\nhello node1 1 --seed 7\n`, `hello node2 1\n`)
}
