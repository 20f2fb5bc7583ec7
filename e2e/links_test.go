package e2e

// These tests check that a broken link between GPUs, or between nodes, counts only against a job that uses the link.

import (
	"os"
	"strings"
	"testing"
)

// rankThatHangsInCUDA loads CUDA, runs the Python code in its argument, and then waits for a GPU for ever.
const rankThatHangsInCUDA = `
import ctypes, os, sys
import stepwatch

cuda = ctypes.CDLL("libcuda.so.1")
exec(sys.argv[1])
stepwatch.beat()
cuda.cuStreamSynchronize()
`

// In each case copies between the two GPUs arrive damaged, and both ranks hang. Exit code 75 means that stepwatch
// blames the node, and 124 that stepwatch reports an ordinary hang.
func TestOnlyPathsThatTheRanksUseAreJudged(t *testing.T) {
	t.Parallel()
	// The launcher sets the variables that torchrun would set.
	const launcher = `
		export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2
		RANK=0 python rank.py "$0" &
		RANK=1 python rank.py "$0" &
		wait`
	// Neither rank takes its step before both ranks have run the case's setup.
	const barrier = `
open("ready-" + os.environ["RANK"], "w").close()
import time
while not (os.path.exists("ready-0") and os.path.exists("ready-1")):
    time.sleep(0.05)`
	for _, c := range []struct {
		name, env string
		// setup is Python code that each rank runs before its step.
		setup   string
		files   map[string]string
		code    int
		message string
	}{
		{name: "NVLink", code: 75, message: "arrived damaged"},
		{name: "the script disables P2P", setup: `os.environ["NCCL_P2P_DISABLE"] = "1"`, code: 124},
		{name: "nccl.conf disables P2P", files: map[string]string{".nccl.conf": "NCCL_P2P_LEVEL=LOC\n"}, code: 124},
		{name: "across a host bridge", env: "FAKE_PATH=PHB", code: 124},
		{
			name:  "across a host bridge by request",
			env:   "FAKE_PATH=PHB",
			setup: `os.environ["NCCL_P2P_LEVEL"] = "SYS"`,
			code:  75,
		},
		{
			name:    "across AMD's host bridge",
			env:     "FAKE_PATH=PHB",
			files:   map[string]string{"cpuinfo": "vendor_id\t: AuthenticAMD\n"},
			code:    124,
			message: "arrived damaged; .*NCCL_P2P_LEVEL=PXB",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.name != "NVLink" {
				skipIfShort(t)
			}
			h := quickTest(t).withFakeDriver("peer-drops").withEnv(strings.Fields(c.env)...)
			h.write("rank.py", rankThatHangsInCUDA)
			for name, content := range c.files {
				h.write(name, content)
			}
			args := splitArgs(shortTimeoutFlags+" --max-restarts 0", "sh", "-c", launcher, c.setup+barrier)
			j := h.startOnFakeHost(args...).wantExit(c.code)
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
		skipIfShort(t)
		h := quickTest(t).withFakeDriver("peer-drops")
		h.run(124, splitArgs(shortTimeoutFlags+" --max-restarts 0", "python", "-c", rankThatHangsInCUDA, "")...)
		h.wantRunSummary("1 attempts; device-hang [0] stop")
	})
}

// Copies between the GPUs arrive damaged, so the probe passes only if NCCL's settings disable such copies.
func TestProbeByHandFollowsNCCLsSettings(t *testing.T) {
	h := quickTest(t).withFakeDriver("peer-drops").withEnv("NCCL_CONF_FILE=site.conf")
	h.write(".nccl.conf", "NCCL_P2P_DISABLE=1\n") // NCCL ignores this file, because NCCL_CONF_FILE is set.
	h.run(1, "probe")
	h.write("site.conf", "NCCL_P2P_DISABLE=1\n")
	h.run(0, "probe")
	h.withEnv("NCCL_P2P_DISABLE=0") // A variable overrides the files.
	h.run(1, "probe")
}

// In each case the node's only InfiniBand port goes down, and the job hangs.
func TestInfiniBandPortCountsIfTheJobMayUseIt(t *testing.T) {
	t.Parallel()
	const script = `
import os, sys, time
import stepwatch

exec(sys.argv[1])
with open("` + infiniBandStateFile + `", "w") as state:
    state.write("1: DOWN")
stepwatch.beat()
time.sleep(600)`
	const (
		underSrun     = "SLURM_STEP_NUM_NODES=2"
		underTorchrun = "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1"
		portIsDown    = "was active at the launch, and is DOWN"
	)
	for _, c := range []struct {
		name, env string
		// setup is Python code that the job runs first.
		setup   string
		code    int
		message string
	}{
		{name: "a step on two nodes", env: underSrun, code: 75, message: portIsDown},
		{name: "torchrun on two nodes", env: underTorchrun, code: 75, message: portIsDown},
		{
			name:    "another adapter",
			env:     underSrun,
			setup:   `os.environ["NCCL_IB_HCA"] = "^mlx5_0"`,
			code:    124,
			message: "NCCL_IB_HCA keeps the job off that port",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.env != underTorchrun {
				skipIfShort(t)
			}
			h := quickTest(t).withEnv(strings.Fields(c.env)...)
			args := splitArgs(shortTimeoutFlags+" --max-restarts 0", "python", "-c", script, c.setup)
			h.startOnFakeHost(args...).wantExit(c.code)
			checks := h.onlyIncident().Checks
			matches(t, checks[len(checks)-1].Message, c.message)
		})
	}
}

func TestInfiniBandPortWithTheNodesFlag(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	const script = `
		stepwatch beat
		echo '1: DOWN' >` + infiniBandStateFile + `
		exit 3`
	flags := "--nodes 2 --node-rank 0 --leader " + freeAddress(t)
	j := h.startOnFakeHost(splitArgs(flags, "sh", "-c", script)...).wantExit(75)
	matches(t, j.stderr.String(), `InfiniBand port mlx5_0:1 was active at the launch, and is DOWN`)
}

func TestInfiniBandPortUnderSrun(t *testing.T) {
	h := slowTest(t).withEnv("NODES=2")
	needProgram(t, "slurmctld")
	must(t, os.Chmod(h.write(infiniBandStateFile, "4: ACTIVE\n"), 0o666))
	h.write("train.py", `
import os, sys, time
import stepwatch

stepwatch.beat()
open("started-" + os.environ["SLURM_PROCID"], "w").close()
while not (os.path.exists("started-0") and os.path.exists("started-1")):
    time.sleep(0.05)
with open("`+infiniBandStateFile+`", "w") as state:
    state.write("1: DOWN")
sys.exit(3)`)
	// The mount comes before the cluster starts, so that both nodes see the fake port.
	const mountFakePort = `
		mount --bind class /sys/class
		exec "$@"`
	command := []string{"unshare", "--mount", "sh", "-ec", mountFakePort, "sh", h.clusterScript("with-slurm.sh")}
	command = append(command, splitArgs("stepwatch --max-restarts 0 srun --nodes 2 python train.py")...)
	j := h.clusterCommand(command...).start().wantExit(75)
	matches(t, j.stderr.String(), `InfiniBand port mlx5_0:1 was active at the launch, and is DOWN`)
}
