package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// hangingRank loads CUDA, runs the statement in its argument, and then waits for a GPU for ever.
const hangingRank = `
import ctypes, os, sys
import stepwatch

cuda = ctypes.CDLL("libcuda.so.1")
exec(sys.argv[1])
stepwatch.beat()
cuda.cuStreamSynchronize()
`

// twoRanks starts "python rank.py" twice, with the variables that torchrun would set.
const twoRanks = `
	export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2
	RANK=0 python rank.py "$0" &
	RANK=1 python rank.py "$0" &
	wait`

// In each case copies between the two GPUs arrive damaged, and both ranks hang.
func TestOnlyPathsThatTheRanksUseAreJudged(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, env, statement string
		files                map[string]string
		code                 int
		message              string
	}{
		{name: "NVLink", code: 75, message: "arrived damaged"},
		{name: "the script disables P2P", statement: `os.environ["NCCL_P2P_DISABLE"] = "1"`, code: 124},
		{name: "nccl.conf disables P2P", files: map[string]string{".nccl.conf": "NCCL_P2P_LEVEL=LOC\n"}, code: 124},
		{name: "across a host bridge", env: "FAKE_PATH=PHB", code: 124},
		{name: "across a host bridge by request", env: "FAKE_PATH=PHB", statement: `os.environ["NCCL_P2P_LEVEL"] = "SYS"`, code: 75},
		{
			name: "across AMD's host bridge", env: "FAKE_PATH=PHB", files: map[string]string{"cpuinfo": "vendor_id\t: AuthenticAMD\n"},
			code: 124, message: "arrived damaged; .*NCCL_P2P_LEVEL=PXB",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t).withFakeDriver("peer-drops").withEnv(strings.Fields(c.env)...)
			h.write("rank.py", hangingRank)
			for name, content := range c.files {
				h.write(name, content)
			}
			// Neither rank beats before both have made their settings.
			statement := c.statement + "\n" + `
open("ready-" + os.environ["RANK"], "w").close()
import time
while not (os.path.exists("ready-0") and os.path.exists("ready-1")):
    time.sleep(0.05)`
			j := h.startOnFakeHost(splitArgs(shortTimeoutFlags+" --max-restarts 0", "sh", "-c", twoRanks, statement)...).wantExit(c.code)
			matches(t, j.stderr.String(), c.message)
		})
	}
}

func TestBrokenCopiesDoNotCountAgainstAJobThatMadeNone(t *testing.T) {
	t.Parallel()
	t.Run("one process runs out of memory", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("peer-drops")
		h.run(1, "python", "-c", `raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")`)
		matches(t, h.runSummary(), `^2 attempts; oom \S+ restart; oom \S+ stop$`)
	})
	t.Run("one process hangs", func(t *testing.T) {
		h := quickTest(t).withFakeDriver("peer-drops")
		h.run(124, splitArgs(shortTimeoutFlags+" --max-restarts 0", "python", "-c", hangingRank, "")...)
		h.wantRunSummary("1 attempts; device-hang [0] stop")
	})
}

func TestProbeByHandFollowsNCCLsSettings(t *testing.T) {
	h := quickTest(t).withFakeDriver("peer-drops").withEnv("NCCL_CONF_FILE=site.conf")
	h.write(".nccl.conf", "NCCL_P2P_DISABLE=1\n") // NCCL_CONF_FILE takes its place
	h.run(1, "probe")
	h.write("site.conf", "NCCL_P2P_DISABLE=1\n")
	h.run(0, "probe")
	h.withEnv("NCCL_P2P_DISABLE=0").run(1, "probe")
}

// In each case the node's only InfiniBand port goes down, and the job hangs.
func TestInfiniBandPortCountsIfTheJobMayUseIt(t *testing.T) {
	t.Parallel()
	const (
		underSrun = "SLURM_STEP_NUM_NODES=2"
		script    = `
import os, sys, time
import stepwatch

exec(sys.argv[1])
with open("class/infiniband/mlx5_0/ports/1/state", "w") as state:
    state.write("1: DOWN")
stepwatch.beat()
time.sleep(600)`
	)
	for _, c := range []struct {
		name, env, statement string
		code                 int
		message              string
	}{
		{"a step on two nodes", underSrun, "", 75, "was active at the launch, and is DOWN"},
		{"torchrun on two nodes", "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", "", 75, "was active at the launch, and is DOWN"},
		{"another adapter", underSrun, `os.environ["NCCL_IB_HCA"] = "^mlx5_0"`, 124, "NCCL_IB_HCA keeps the job off that port"},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t).withEnv(strings.Fields(c.env)...)
			h.startOnFakeHost(splitArgs(shortTimeoutFlags+" --max-restarts 0", "python", "-c", script, c.statement)...).wantExit(c.code)
			checks := h.onlyIncident().Checks
			matches(t, checks[len(checks)-1].Message, c.message)
		})
	}
}

func TestInfiniBandPortWithTheNodesFlag(t *testing.T) {
	h := quickTest(t)
	flags := "--nodes 2 --node-rank 0 --leader " + freeAddress(t)
	j := h.startOnFakeHost(splitArgs(flags, "sh", "-c", `stepwatch beat; echo '1: DOWN' >class/infiniband/mlx5_0/ports/1/state; exit 3`)...)
	matches(t, j.wantExit(75).stderr.String(), `InfiniBand port mlx5_0:1 was active at the launch, and is DOWN`)
}

func TestInfiniBandPortUnderSrun(t *testing.T) {
	h := slowTest(t)
	needProgram(t, "slurmctld")
	const state = "class/infiniband/mlx5_0/ports/1/state"
	must(t, os.Chmod(h.write(state, "4: ACTIVE\n"), 0o666))
	h.write("train.py", `
import os, sys, time
import stepwatch

stepwatch.beat()
open("started-" + os.environ["SLURM_PROCID"], "w").close()
while not (os.path.exists("started-0") and os.path.exists("started-1")):
    time.sleep(0.05)
with open("`+state+`", "w") as state:
    state.write("1: DOWN")
sys.exit(3)`)
	j := h.withEnv("NODES=2").runInCluster("with-slurm.sh", splitArgs("stepwatch --max-restarts 0 srun --nodes 2 python train.py")...)
	const afterEnv = 2
	j.Args = slices.Insert(j.Args, afterEnv, "unshare", "--mount", "sh", "-ec", `mount --bind class /sys/class; exec "$@"`, "sh")
	matches(t, j.start().wantExit(75).stderr.String(), `InfiniBand port mlx5_0:1 was active at the launch, and is DOWN`)
}
