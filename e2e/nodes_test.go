package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// multiNodeTest prepares a home for jobs that span the nodes of a cluster. /tmp is each node's own.
func multiNodeTest(t *testing.T) *home {
	t.Helper()
	return slowTest(t).withOlderTorch().withEnv("TMPDIR=/tmp", "GLOO_SOCKET_IFNAME=eth0", "STEPWATCH_TIMEOUT=5", "STEPWATCH_STARTUP_TIMEOUT=120")
}

func (h *home) sbatch(nodes int, script string) *job {
	h.t.Helper()
	h.write("job.sh", "#!/bin/bash\n"+script)
	return h.runInSlurm(nodes, fmt.Sprintf("sbatch --nodes %d --output log job.sh; drained; cat log", nodes)).wantExit(0)
}

func TestOneVerdictForManyNodes(t *testing.T) {
	t.Parallel()
	train := example("ddp/train.py")
	for name, script := range map[string]string{
		"srun alone": `export WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500; exec stepwatch srun -l sh -c 'RANK=$SLURM_PROCID python ` + train + `'`,
		"an agent":   ". " + example("slurm/many-nodes.sh") + " " + train,
		"peers":      `srun stepwatch torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29500 ` + train,
	} {
		t.Run(name, func(t *testing.T) {
			h := multiNodeTest(t)
			j := h.sbatch(2, script)
			matches(t, j.stdout.String(), `rank 1 never joined`, `rank 1 +node2, pid \d+: load_batch`, `rank 0 waits in`, `weights \w+`)
			equal(t, "the number of verdicts", strings.Count(j.stdout.String(), "  action "), 1)
			h.wantRunSummary("2 attempts; rank-stuck [1] restart")
			equal(t, "the exit code", *h.latestRun().ExitCode, 0)
			equal(t, "the node", h.onlyIncident().Host, "node2")
			matches(t, h.shell(0, "cat .local/state/stepwatch/runs/1/nodes/attempt-1-node2-*").stdout.String(), `load_batch`)
		})
	}
}

func TestMPIOnManyNodes(t *testing.T) {
	t.Parallel()
	solver := func(h *home) string {
		h.withEnv("OMPI_MCA_btl=self,vader,tcp", "OMPI_MCA_pml=ob1", "OMPI_MCA_oob_tcp_if_include=eth0", "OMPI_MCA_btl_tcp_if_include=eth0", "OMPI_MCA_mpi_yield_when_idle=1")
		return filepath.Join(stageDir, "plain/stepwatch") + " " + h.compile("mpicc.openmpi", "solver", "-I../clients/c", example("trainers/solver.c"))
	}
	t.Run("over ssh", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("SSH=1")
		j := h.runInSlurm(2, "stepwatch mpirun.openmpi -H node1,node2:2 -np 3 "+solver(h)).wantExit(0)
		matches(t, j.stderr.String(), `rank 1 never joined MPI_Allreduce\n +rank 1 +node2, pid`, `ranks 0,2 wait`)
		h.wantRunSummary("2 attempts; rank-stuck [1] restart")
	})
	t.Run("cannot restart inside its launcher", func(t *testing.T) {
		h := slowTest(t)
		j := h.command(h.mpirun("openmpi", 2, "stepwatch", "sh", "-c", "stepwatch beat; exit $OMPI_COMM_WORLD_RANK")...).start().wantExit(1)
		matches(t, j.stderr.String(), `stop: MPI cannot start again inside its launcher; .*stepwatch mpirun \.\.\. stepwatch COMMAND`)
	})
	t.Run("nor inside a step of srun", func(t *testing.T) {
		h := multiNodeTest(t)
		h.compile("mpicc.mpich", "solver", "-I../clients/c", example("trainers/solver.c"))
		j := h.withEnv("UCX_TLS=self,tcp").sbatch(2, "srun --mpi=pmi2 stepwatch ./solver")
		matches(t, j.stdout.String(), `stop: MPI cannot start again .*stepwatch srun`)
	})
}

// lockstep is a training without PyTorch: the ranks meet in files, in a function that counts as a
// collective. It runs until the file "done" appears. A file "NAME-RANK" makes that rank do NAME, once.
const lockstep = `
import ctypes, os, signal, socket, sys, time, stepwatch
rank, world, attempt = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]), int(sys.argv[1]), os.environ["STEPWATCH_ATTEMPT"]
note = lambda text: print(text, attempt, rank, socket.gethostname(), file=open("notes", "a"), flush=True)
def leave(number, _): note(signal.Signals(number).name); time.sleep(1); note("saved"); sys.exit(number)
def told(name): return os.path.exists(f"{name}-{rank}") and not os.remove(f"{name}-{rank}")
signal.signal(signal.SIGTERM, leave), signal.signal(signal.SIGUSR1, leave)
note("start")
exec(compile("""
def barrier(step):
    open(f"at-{attempt}-{rank}", "a").write("x")
    while min(os.path.exists(f"at-{attempt}-{r}") and os.path.getsize(f"at-{attempt}-{r}") for r in range(world)) < step:
        if os.path.exists("done"): sys.exit()
        time.sleep(0.05)
""", "site-packages/torch/distributed/distributed_c10d.py", "exec"))
for step in range(1, 99999):
    barrier(step)
    stepwatch.beat(step + 1000 * int(attempt))
    if step == 3: note("stepping")
    if os.path.exists("done"): break
    if told("crash"): raise KeyError("the first error")
    if told("fault"): open("fault-" + socket.gethostname(), "w").write("xid-79")
    if told("hang"): time.sleep(600)
    time.sleep(0.1)
`

// withLockstep adds a shell function that waits until all ranks of an attempt are stepping.
func (h *home) withLockstep(ranks int) (command, stepping string) {
	h.write("train.py", lockstep)
	return fmt.Sprint("python train.py ", ranks),
		fmt.Sprintf(`stepping() { until [ "$(grep -c "stepping $1" notes 2>/dev/null)" = %d ]; do sleep 0.1; done; }; `, ranks)
}

func (h *home) awaitNotes(text string, count int) {
	h.t.Helper()
	eventually(h.t, fmt.Sprint(count, " times ", text), func() bool { return strings.Count(h.read("notes"), text) >= count })
}

func TestOnlyTheBadNodeIsCordoned(t *testing.T) {
	t.Parallel()
	t.Run("and a spare takes its place", func(t *testing.T) {
		h := multiNodeTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
		train, stepping := h.withLockstep(2)
		j := h.runInSlurm(3, stepping+`sbatch --nodes 3 --output log --wrap 'exec stepwatch srun -N2 -n2 `+train+`'
			stepping 1; touch fault-1; stepping 2; touch done; drained; cat log; scontrol show job 1`).wantExit(0)
		matches(t, j.stdout.String(), `gpu-fault: node2: GPU 1: Xid 79`, `GPUs +1 unhealthy, 1 healthy`, `a spare node takes its place`, `Restarts=0 .*ExitCode=0:0`)
		matches(t, h.read("notes"), `start 2 0 node1`, `start 2 1 node3`)
		equal(t, "the list", h.cordonedNodes(), "node2")
	})
	for name, form := range map[string]string{"or the job is requeued": "exec stepwatch srun", "by peers too": "srun --kill-on-bad-exit stepwatch"} {
		t.Run(name, func(t *testing.T) {
			h := multiNodeTest(t).withFakeDriver("").withEnv("CUDA_VISIBLE_DEVICES=1")
			train, stepping := h.withLockstep(2)
			h.write("fault-node2", "needs-reset")
			j := h.runInSlurm(3, stepping+`sbatch --nodes 2 --output log --open-mode append --wrap '`+form+" "+train+`'
				await grep -q node3 notes; touch done; drained; cat log; scontrol show job 1`).wantExit(0)
			matches(t, j.stdout.String(), `gpu-fault: node2: GPU 1: the driver asks for a reset`, `Restarts=1 .*ExitCode=0:0`, `ExcNodeList=node2\n`)
			equal(t, "whether anything started there", strings.Contains(h.read("notes"), "node2"), false)
			equal(t, "the list", h.cordonedNodes(), "node2")
		})
	}
}

func TestLostNode(t *testing.T) {
	t.Parallel()
	const submit = `user sbatch --nodes 3 --no-requeue --output log --wrap 'exec stepwatch srun `
	t.Run("does not end a job that advances", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("AS=root")
		train, stepping := h.withLockstep(3)
		h.runInSlurm(3, stepping+submit+train+`'; stepping 1; ip link set to-node3 down
			await grep 'no word from node3' log; await grep -r node3 .local/state/stepwatch/runs/1/nodes
			ip link set to-node3 up; await grep 'in touch with node3 again' log
			user touch hang-2; stepping 2; touch done; drained`).wantExit(0)
		h.wantRunSummary("2 attempts; rank-stuck [2] restart")
	})
	t.Run("is named, and nothing starts beside it", func(t *testing.T) {
		h := multiNodeTest(t).withEnv("AS=root")
		train, stepping := h.withLockstep(3)
		h.runInSlurm(3, stepping+submit+train+`'; stepping 1; /run/on node2 sh -c 'kill -STOP -1'; await grep 'cannot requeue' log`).wantExit(0)
		matches(t, h.read("log"), `cause +node-lost: no word from node2 \(rank 1\)`)
		equal(t, "the starts", strings.Count(h.read("notes"), "start"), 3)
		equal(t, "the list", h.cordonedNodes(), "node2")
	})
}

func TestSignalsReachAllNodesOnce(t *testing.T) {
	t.Parallel()
	for _, signal := range []string{"USR1", "TERM"} {
		t.Run(signal, func(t *testing.T) {
			h := multiNodeTest(t)
			_, stepping := h.withLockstep(2)
			h.runInSlurm(2, stepping+`sbatch --nodes 2 --output log `+example("slurm/preemption.sh")+` train.py 2
				stepping 1; kill -`+signal+` $(sed -n '1s/.*"pid":\([0-9]*\).*/\1/p' .local/state/stepwatch/runs/1/events.jsonl); drained; cat log`).wantExit(0)
			equal(t, "the signals", strings.Count(h.read("notes"), "SIG"+signal), 2)
			equal(t, "the saves", strings.Count(h.read("notes"), "saved"), 2)
			h.wantRunSummary("1 attempts")
		})
	}
}

func TestScriptGoesOnAfterItsStep(t *testing.T) {
	h := multiNodeTest(t)
	h.sbatch(2, `exec stepwatch --max-restarts 0 sh -c 'srun stepwatch python -c "import stepwatch; stepwatch.beat()"; sleep 600'`)
	h.wantRunSummary("1 attempts; rank-stuck [0] stop")
}

func TestSlurmExamples(t *testing.T) {
	h := multiNodeTest(t)
	h.write("hello.py", `import os, socket, sys; print("hello", socket.gethostname(), os.environ["STEPWATCH_ATTEMPT"], *sys.argv[1:])`)
	j := h.runInSlurm(3, `submit() { sbatch --output log $1 `+example("slurm")+`/$2.sh hello.py; drained; }
		submit --nodes=1 one-node; submit --array=7 array; submit --nodes=3 spare-node; cat log`).wantExit(0)
	matches(t, j.stdout.String(), `hello node1 1\nhello node1 1 --seed 7\n`, `hello node2 1\n`)
}

var lastPort atomic.Int32

// freeAddress is below the ports that the kernel hands out, so nobody takes it before its owner does.
func freeAddress(t testing.TB) (address string) {
	eventually(t, "a free port", func() bool {
		address = fmt.Sprint("127.0.0.1:", 21000+lastPort.Add(1))
		listener, err := net.Listen("tcp", address)
		return err == nil && listener.Close() == nil
	})
	return address
}

// peers starts stepwatches that meet on loopback, as the pods of an indexed Job would.
func (h *home) peers(count int, flags string) (jobs []*job) {
	train, _ := h.withLockstep(count)
	h.withEnv("STEPWATCH_LEADER="+freeAddress(h.t), fmt.Sprint("STEPWATCH_NODES=", count))
	for i := range count {
		jobs = append(jobs, h.startPeer(i, "stepwatch --timeout 3 --startup-timeout 120 "+flags+" "+train))
	}
	h.awaitNotes("stepping 1", count)
	eventually(h.t, "all to join", func() bool { return h.ranksSeen() == count })
	return jobs
}

func (h *home) startPeer(index int, command string) *job {
	number := strconv.Itoa(index)
	return h.command(splitArgs("JOB_COMPLETION_INDEX=" + number + " RANK=" + number + " NODE_NAME=pod" + number + " " + command)...).start()
}

func (h *home) ranksSeen() (count int) {
	for _, g := range decodeStdout[struct{ Groups []struct{ Ranks []int } }](h.run(0, "dump", "--json")).Groups {
		count += len(g.Ranks)
	}
	return count
}

func wantAllExit(code int, jobs ...*job) {
	for _, j := range jobs {
		j.wantExit(code)
	}
}

func TestPeers(t *testing.T) {
	t.Parallel()
	const secret = "STEPWATCH_SECRET=0123456789abcdef-hush"
	t.Run("restart behind a barrier", func(t *testing.T) {
		h := quickTest(t).withEnv(secret)
		jobs := h.peers(3, "--collect env")
		h.write("crash-1", "")
		h.awaitNotes("stepping 2", 3)
		h.write("hang-2", "")
		h.awaitNotes("stepping 3", 3)
		h.write("done", "")
		wantAllExit(0, jobs...)
		matches(t, h.read("notes"), `(?s)^(?:(?:start|stepping|SIGTERM|saved) 1 [^\n]*\n)+(?:\w+ 2 [^\n]*\n)+(?:\w+ 3 [^\n]*\n)+$`)
		matches(t, jobs[0].stderr.String(), `crash: pod1: rank 1 failed with KeyError`, `rank 2 +pod2, pid`)
		h.wantRunSummary("3 attempts; crash [1] restart; rank-stuck [2] restart")
		matches(t, h.latestRun().Incidents[1].Collected[0].Output, `NODE_NAME=pod2`)
		h.shell(0, "! grep -r hush .local")
	})
	t.Run("meet in the home, and let no stranger in", func(t *testing.T) {
		h := quickTest(t)
		jobs := h.peers(2, "")
		matches(t, h.startPeer(1, secret+" stepwatch true").wantExit(0).stderr.String(), `no leader: .*another job's secret`)
		h.write("done", "")
		wantAllExit(0, jobs...)
		equal(t, "the leader's messages", jobs[0].stderr.String(), "")
	})
	t.Run("end together", func(t *testing.T) {
		h := quickTest(t)
		jobs := h.peers(2, "")
		jobs[1].signal(syscall.SIGTERM)
		wantAllExit(15, jobs...)
		equal(t, "the saves", strings.Count(h.read("notes"), "saved"), 2)
		h.wantRunSummary("1 attempts")
	})
	t.Run("stop when one is killed", func(t *testing.T) {
		h := quickTest(t)
		jobs := h.peers(2, "--timeout 0")
		jobs[1].signal(syscall.SIGKILL)
		matches(t, jobs[0].wantExit(137).stderr.String(), `node-lost: stepwatch was killed on pod1`, `stop: the job cannot start again without pod1`)
		equal(t, "the list", h.cordonedNodes(), "")
	})
	t.Run("never restart without their leader", func(t *testing.T) {
		h := quickTest(t)
		jobs := h.peers(2, "")
		jobs[0].signal(syscall.SIGKILL)
		matches(t, jobs[1].wantExit(124).stderr.String(), `this node has no leader`, `stop: this node has no leader, and never restarts alone`)
		equal(t, "the starts", strings.Count(h.read("notes"), "start"), 2)
	})
	t.Run("outlast a leader that is stopped", func(t *testing.T) {
		h := slowTest(t)
		jobs := h.peers(2, "")
		jobs[0].signal(syscall.SIGSTOP)
		jobs[1].awaitOutput(`this node has no leader`)
		sleepSeconds(5)
		jobs[0].signal(syscall.SIGCONT)
		eventually(t, "the agent's return", func() bool { return h.ranksSeen() == 2 })
		h.write("done", "")
		wantAllExit(0, jobs...)
		h.wantRunSummary("1 attempts")
	})
}

func TestNothingListensOnOneNode(t *testing.T) {
	h := quickTest(t)
	j := h.start("sh", "-c", "echo up; sleep 600")
	j.awaitOutput("up")
	sockets, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", j.Process.Pid))
	unix, _ := os.ReadFile("/proc/net/unix")
	found := 0
	for _, path := range sockets {
		target, _ := os.Readlink(path)
		if inode, isSocket := strings.CutPrefix(strings.TrimSuffix(target, "]"), "socket:["); isSocket {
			found++
			matches(t, string(unix), `\b`+inode+`\b`)
		}
	}
	equal(t, "whether any socket was seen", found > 0, true)
	j.signal(syscall.SIGTERM)
	j.wantExit(143)
}
