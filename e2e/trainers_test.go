package e2e

import (
	"fmt"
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
		"Lightning": {
			culprit: 1,
			command: func(*home) []string { return []string{"python", script("lightning")} },
		},
		"Transformers": {
			culprit: 0,
			command: func(h *home) []string {
				h.withoutModules("scipy").withEnv("HF_HUB_OFFLINE=1")
				return []string{"accelerate", "launch", "--cpu", script("transformers")}
			},
		},
		"spawn, with PyTorch 2.4": {
			culprit: 1,
			command: func(h *home) []string {
				return []string{needProgram(h.t, toolsDir+"/torch2.4/bin/python"), script("spawn")}
			},
		},
		"mpi4py": {
			culprit: 1,
			command: func(h *home) []string {
				return splitArgs(`--progress-regex step.(\d+),`, h.mpirun("openmpi", 2, "python", script("mpi4py"))...)
			},
		},
		"JAX": {
			culprit: 0,
			command: func(*home) []string { return []string{"python", script("jax")} },
		},
		"C": {
			culprit: 1,
			command: func(h *home) []string {
				source := example("trainers/solver.c")
				solver := h.compile("mpicc.openmpi", "solver", "-Wall", "-Werror", "-I../clients/c", source)
				return h.mpirun("openmpi", 2, solver)
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t)
			j := h.run(0, splitArgs("--timeout 5 --startup-timeout 120", c.command(h)...)...)
			matches(t, j.stdout.String()+j.stderr.String(),
				`finished at step 40`,
				`no progress for \S+ after step 24 \(attempt 1\)`)
			h.wantRunSummary(fmt.Sprintf("2 attempts; rank-stuck [%d] restart", c.culprit))
			equal(t, "the last step", *h.latestRun().Attempts[1].LastStep, 40)
			equal(t, "whether stepwatch warns", strings.Contains(j.stderr.String(), "does not resume"), false)
		})
	}
}

// This "torch" has nothing of what the hook expects. The job must run all the same, with no message.
func TestUnknownPyTorchLosesOnlyFeatures(t *testing.T) {
	h := quickTest(t)
	h.write("torch/__init__.py", "def train(): print('trained')")
	j := h.run(0, "python", "-c", "import torch; torch.train()")
	equal(t, "the output", j.stdout.String()+j.stderr.String(), "trained\n")
}

func TestTorchrunsOwnRestartIsNoStall(t *testing.T) {
	h := slowTest(t).withEnv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")
	// Rank 1 fails. Rank 0 is slow to obey torchrun's TERM, and the new ranks are slow to start. They fall back
	// to an older checkpoint.
	script := h.write("train.py", `
import os, signal, time, stepwatch
def exit_slowly(*_):
    time.sleep(6)
    os._exit(1)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    signal.signal(signal.SIGTERM, exit_slowly)
    for step in range(6, 11):
        stepwatch.beat(step)
    open("up" + os.environ["RANK"], "w").close()
    while not (os.path.exists("up0") and os.path.exists("up1")):
        time.sleep(0.01)
    assert os.environ["RANK"] == "0"
    time.sleep(600)
time.sleep(6)
for step in range(3, 13):
    stepwatch.beat(step)`)
	h.run(0, splitArgs("--timeout 2 --startup-timeout 120", torchrun(2, "--max-restarts", "1", script)...)...)
	h.wantRunSummary("1 attempts")
	matches(t, h.run(0, "report").stdout.String(),
		`lost +\S+ \(\d+%\) to hangs and restarts, with \S+ for 8 steps done again`,
		`their last step was 10`, `8 steps, after resuming from step 2`)
}
