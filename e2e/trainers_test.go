package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestTrainersHangOnceAndRecover(t *testing.T) {
	t.Parallel()
	script := func(name string) string { return example("trainers/with_" + name + ".py") }
	for name, c := range map[string]struct {
		culprit int
		command func(h *home) []string
	}{
		"Lightning": {1, func(*home) []string { return []string{"python", script("lightning")} }},
		"Transformers": {0, func(h *home) []string {
			h.withEnv("HF_HUB_OFFLINE=1")
			return []string{"accelerate", "launch", "--cpu", script("transformers")}
		}},
		"spawn, with PyTorch 2.4": {1, func(h *home) []string {
			return []string{needProgram(h.t, toolsDir+"/torch2.4/bin/python"), script("spawn")}
		}},
		"mpi4py": {1, func(h *home) []string {
			return splitArgs(`--progress-regex step.(\d+),`, h.mpirun("openmpi", 2, "python", script("mpi4py"))...)
		}},
		"JAX": {0, func(*home) []string { return []string{"python", script("jax")} }},
		"C": {1, func(h *home) []string {
			return h.mpirun("openmpi", 2, h.compile("mpicc.openmpi", "solver", "-Wall", "-Werror", "-I../clients/c", example("trainers/solver.c")))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			j := h.run(0, splitArgs("--timeout 5 --startup-timeout 120", c.command(h)...)...)
			matches(t, j.stdout.String()+j.stderr.String(), `finished at step 40`, `no progress for \S+ after step 24 \(attempt 1\)`)
			h.wantRunSummary(fmt.Sprintf("2 attempts; rank-stuck [%d] restart", c.culprit))
			equal(t, "the last step", *h.latestRun().Attempts[1].LastStep, 40)
			equal(t, "whether it is said not to resume", strings.Contains(j.stderr.String(), "does not resume"), false)
		})
	}
}

func TestUnknownPyTorchLosesOnlyFeatures(t *testing.T) {
	h := quickTest(t)
	h.write("torch/__init__.py", "def train(): print('trained')")
	j := h.run(0, "python", "-c", "import torch; torch.train()")
	equal(t, "the output", j.stdout.String()+j.stderr.String(), "trained\n")
}

func returnn(args ...string) []string {
	return append([]string{"-m", "returnn", example("returnn/tiny.config")}, args...)
}

func (h *home) returnnStarts() int { return len(h.read("returnn-example.starts")) }

// The same faults give the same starts and exit code under RETURNN's own manager and under stepwatch.
func TestRETURNNAsUnderItsManager(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, faults, args, launcher string
		starts, code                 int
	}{
		{"a new epoch each time", "2:raise 3:exit0", "", "", 3, 0},
		{"no new epoch", "2:raise 2:exit3", "", "mpirun.openmpi -np 1", 2, 3},
		{"a fixed start", "2:exit3", "++start_epoch 1", "", 1, 3},
	} {
		for _, prefix := range []string{"", "stepwatch --max-restarts 1 " + c.launcher} {
			t.Run(c.name+"/"+prefix, func(t *testing.T) {
				h := slowTest(t).withOlderTorch().withEnv("FAULTS=" + c.faults)
				rnn := h.write("rnn.py", "from returnn.__main__ import main\nif __name__ == '__main__': main()\n")
				j := h.command(splitArgs(prefix, append([]string{"python", rnn, example("returnn/tiny.config")}, strings.Fields(c.args)...)...)...).start().wantExit(c.code)
				equal(t, "the starts", h.returnnStarts(), c.starts)
				if prefix != "" && c.args == "" {
					equal(t, "the attempts", len(h.latestRun().Attempts), c.starts)
					matches(t, j.stderr.String(), `rank 0 failed with RuntimeError: a fault on purpose`, fmt.Sprintf(`RETURNN: latest epoch \d of 3, starts %d, run time`, c.starts))
				}
			})
		}
	}
}

func TestRETURNNHangsUnderTorchrun(t *testing.T) {
	h := slowTest(t).withEnv("FAULTS=2:hang")
	j := h.run(0, splitArgs("--timeout 5 --startup-timeout 120", torchrun(2, returnn()...)...)...)
	matches(t, j.stderr.String(), `after step \d+ \(attempt 1\)`, `RETURNN has advanced from epoch 0 to 1 of 3`, `latest epoch 3 of 3, starts 2`)
	h.wantRunSummary("2 attempts; rank-stuck [1] restart")
}

// The shell stands where Sisyphus's worker does, and the job has too little time for another epoch.
func TestRETURNNStopsForResubmission(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.write("job.sh", `#!/bin/bash
		set -m
		(trap 'echo the worker is interrupted' INT; stepwatch "$@"; echo exit $?) & wait`)
	h.runInSlurm(1, "sbatch --output log --time 10 job.sh python "+strings.Join(returnn(
		"++stop_for_resubmission_when_low_time_left", "1", "++stop_for_resubmission_safety_factor", "1e9"), " ")+"; drained").wantExit(0)
	matches(t, h.read("log"), `stopping early`, `the worker is interrupted\nexit 1\n`)
	equal(t, "the starts", h.returnnStarts(), 1)
	_, err := os.Stat(h.path("returnn-example/epoch.001.opt.pt"))
	must(t, err)
}

func TestTorchrunsOwnRestartIsNoStall(t *testing.T) {
	h := slowTest(t).withEnv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")
	// Rank 0 is slow to obey torchrun, and the new ranks are slow to start.
	h.run(0, splitArgs("--timeout 2 --startup-timeout 120", torchrun(2, "--max-restarts", "1", h.write("train.py", `
import os, signal, time, stepwatch
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(6), os._exit(1)))
    open("up" + os.environ["RANK"], "w").close()
    while not (os.path.exists("up0") and os.path.exists("up1")): time.sleep(0.01)
    stepwatch.beat(1)
    assert os.environ["RANK"] == "0"
    time.sleep(600)
time.sleep(6)
stepwatch.beat(2)`))...)...)
	h.wantRunSummary("1 attempts")
}
