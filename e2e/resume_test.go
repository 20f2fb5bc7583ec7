package e2e

import (
	"fmt"
	"strings"
	"testing"
)

// startedOverWarning is part of stepwatch's warning about a job that does not resume.
const startedOverWarning = "has started again from step 0"

// lastSteps lists the last step of each attempt of the latest run.
func (h *home) lastSteps() string {
	var steps []int64
	for _, attempt := range h.latestRun().Attempts {
		steps = append(steps, *attempt.LastStep)
	}
	return fmt.Sprint(steps)
}

// With a budget of one restart, the third attempt takes place only if the second is seen to have advanced.
func TestJobThatResumesIsNotGivenUp(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		method, steps, reason string
		oldTorch              bool
	}{
		{method: "dcp", steps: "[50 90 120]", reason: "restart 1 of 1"},
		{method: "dcp-in-place", steps: "[50 90 120]", reason: "restart 1 of 1", oldTorch: true},
		{method: "safetensors", steps: "[50 40 30]", reason: "restart 1 of 1"},
		// The hook cannot see this job save or load, so the job gets its restarts "on trust", outside the budget.
		{method: "custom", steps: "[50 40 30]", reason: "restart 1 of 10 on trust", oldTorch: true},
	} {
		t.Run(c.method, func(t *testing.T) {
			h := slowTest(t)
			if c.oldTorch {
				h.withOlderTorch()
			}
			program := h.copyHarmProgram("resuming.py")
			j := h.run(0, "--max-restarts", "1", "--backoff", "0", "python", program, c.method, "3")
			equal(t, "the last steps", h.lastSteps(), c.steps)
			matches(t, h.latestRun().Incidents[1].Reason, c.reason)
			equal(t, "the warning", strings.Contains(j.stderr.String(), startedOverWarning), c.method == "custom")
		})
	}
}

func TestFineTuneThatStartsOverIsWarnedOf(t *testing.T) {
	h := slowTest(t)
	j := h.run(1, "--max-restarts", "1", "python", h.copyHarmProgram("resuming.py"), "starting-over", "3")
	matches(t, j.stderr.String(),
		"attempt 2 "+startedOverWarning+", after step 50",
		"stop: no new progress after restart 1 of 1")
}

// A job that has loaded a checkpoint and then beats from 1 again counts the steps of its epoch.
func TestBeatsThatBeginAgainAfterAResume(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	j := h.run(0, "--max-restarts", "1", "--backoff", "0", "python", "-c", `
import os, stepwatch, torch
epoch = torch.load("last.pt", weights_only=True) if os.path.exists("last.pt") else 0
for step in range(1, 21):
    stepwatch.beat(step)
torch.save(epoch + 1, "last.pt")
assert epoch == 2`)
	h.wantRunSummary("3 attempts; crash [0] restart; crash [0] restart")
	equal(t, "the warning", strings.Contains(j.stderr.String(), startedOverWarning), false)
}

func TestUnknownStepNumbersCordonNothing(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t).withFakeDriver("")
	// The restart hangs in its first step, which may be the very step at which the first attempt hung.
	h.run(124, splitArgs(shortTimeoutFlags+" --startup-timeout 3 --max-restarts 1", "python", "-c", `
import ctypes, os, stepwatch
cuda = ctypes.CDLL("libcuda.so.1")
print(1, os.getpid(), file=open("contexts", "w"), flush=True)
if os.environ["STEPWATCH_ATTEMPT"] == "1":
    stepwatch.beat(500)
cuda.cuStreamSynchronize()`)...)
	h.wantRunSummary("2 attempts; device-hang [0] restart; device-hang [0] stop")
}

// The replay of a CUDA graph that holds an optimizer's step counts as a step. scripts/gpu-check.sh has the same case
// with a real graph.
func TestReplayedStepsAreCounted(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.run(0, "python", h.copyHarmProgram("graph_replay.py"))
	equal(t, "the last step", h.lastSteps(), "[104]")
}

// The last torch.save creates a new file in each attempt, but fails, because a lambda cannot be pickled.
func TestSaveThatFailsIsNoProgress(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	j := h.run(1, "--max-restarts", "1", "python", "-c", `
import os, stepwatch, torch
torch.save(0, "settings.pt")
for _ in range(5):
    stepwatch.beat()
torch.save(lambda: 1, "new-" + os.environ["STEPWATCH_ATTEMPT"])`)
	matches(t, j.stderr.String(), "stop: no new progress after restart 1 of 1, as far as can be seen")
}

func TestRestartArgs(t *testing.T) {
	h := quickTest(t)
	h.write("job.sh", `printf '[%s]' "$@"; echo; stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ]`)
	j := h.run(0, "--restart-args", `--resume "a b" c\ d '$HOME' ''`, "sh", "job.sh", "first")
	equal(t, "the arguments", j.stdout.String(), "[first]\n[first][--resume][a b][c d][$HOME][]\n")

	matches(t, h.run(125, "--restart-args", `"open`, "true").stderr.String(), `bad value .* for --restart-args`)
	matches(t, h.run(0, "--restart-args", "-r", "sh", "-c", "true").stderr.String(), `will not see --restart-args`)
	matches(t, h.run(125, "--save-signal", "KILL", "true").stderr.String(), `name a signal that a program can handle`)
	matches(t, h.run(0, "--requeue-before", "5m", "true").stderr.String(), `does nothing outside a Slurm job`)
}
