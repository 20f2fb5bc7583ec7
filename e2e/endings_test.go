package e2e

// These tests check that no failed ending of a training goes unreported, and that other endings stay silent.

import (
	"strings"
	"testing"
)

// notifyFlag appends each incident's action and summary to the file "notified".
const notifyFlag = `--on-incident=echo "$STEPWATCH_ACTION: $STEPWATCH_SUMMARY" >>notified`

// awaitSupervisor is Python code that waits until stepwatch has seen the job's processes and clients.
const awaitSupervisor = `
import subprocess
while subprocess.run(["stepwatch", "dump"], capture_output=True).returncode != 0:
    pass
`

func TestRestartThatFailsBeforeItsFirstStepIsAnIncident(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", `
import os, stepwatch
if os.environ["STEPWATCH_ATTEMPT"] == "2":
    raise KeyError("optimizer")
stepwatch.beat(5)
raise OSError("lost")`)
	j := h.run(1, notifyFlag, "python3", "job.py")
	matches(t, j.stderr.String(), `crashed with exit code 1 before the first step \(attempt 2\)`)
	matches(t, h.read("notified"), `(?m)^restart: .*OSError: lost`, `(?m)^stop: .*KeyError: 'optimizer'`)
}

func TestRestartWhoseCommandHasGoneIsAnIncident(t *testing.T) {
	h := quickTest(t)
	h.write("job", "#!/bin/sh\nstepwatch beat; rm job; exit 1")
	h.run(127, notifyFlag, "./job")
	matches(t, h.read("notified"), `(?m)^stop: cannot run "./job"`)
	equal(t, "the attempt of the last incident", h.latestRun().Incidents[1].Attempt, 2)
}

func TestTrainingThatFailsBeforeItsFirstStepIsAnIncident(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.run(1, notifyFlag, "python", "-c", "import torch; open('data.bin')")
	h.wantRunSummary("1 attempts; crash [0] stop")
	matches(t, h.read("notified"), `^stop: .*FileNotFoundError.*data.bin`)
}

func TestFailureBehindExitCodeZero(t *testing.T) {
	t.Parallel()
	for script, isReported := range map[string]bool{
		"python3 fail.py 2>&1 | tee log":                      true,
		"python3 fail.py >log 2>&1; echo done":                true,
		"python3 fail.py; python3 evaluate.py":                true,
		"python3 fail.py; python3 succeed.py":                 true,
		"python3 fail.py || python3 fail.py --resume":         false,
		"python3 fail.py || python3 fail.py --resume; :":      false,
		"python3 evaluate.py; python3 -c 'import probe' || :": false,
		"python3 succeed.py; python3 upload.py; :":            false,
		"python3 -c 1/0 | tee log":                            false,
		"python3 catch.py | tee log":                          false,
	} {
		t.Run(script, func(t *testing.T) {
			h := unseenTest(t)
			h.write("succeed.py", "import torch, stepwatch; stepwatch.beat(5)"+awaitSupervisor)
			h.write("fail.py", "import succeed, sys\nif len(sys.argv) == 1: raise ValueError('bad batch')")
			h.write("catch.py", "import traceback\ntry: import fail\nexcept ValueError: traceback.print_exc()")
			h.write("evaluate.py", "import torch")
			h.write("probe.py", "import torch"+awaitSupervisor+"import flash_attn")
			h.write("upload.py", "import torch; raise OSError('no network')")
			j := h.run(0, notifyFlag, "bash", "-c", script)
			if !isReported {
				equal(t, "whether stepwatch speaks", strings.Contains(j.stderr.String(), "stepwatch:"), false)
				return
			}
			h.wantRunSummary("1 attempts; crash [0] stop")
			matches(t, j.stderr.String(), `the command exited with 0, but the training failed after step 5`, `pipefail`)
			matches(t, h.read("notified"), `^stop: rank 0 failed with ValueError: bad batch`)
		})
	}
}

func TestOnlyALaterProgramMakesUpForAFailure(t *testing.T) {
	h := unseenTest(t)
	h.write("fails.py", `
import os, stepwatch, time
stepwatch.beat(1)
while not os.path.exists("up"):
    time.sleep(0.01)
raise ValueError("bad batch")`)
	h.write("lasts.py", `
import os, stepwatch, subprocess, sys, time
stepwatch.beat(1)
subprocess.run("stepwatch dump >/dev/null; touch up; until [ -e failed ]; do sleep 0.01; done", shell=True)`)
	j := h.run(0, "bash", "-c", "python3 lasts.py & python3 fails.py; touch failed; wait")
	matches(t, j.stderr.String(), `the training failed`, `ValueError: bad batch`)

	j = h.run(0, "bash", "-c", `python3 -c "import torch; assert False"; RANK=0 python3 -c "import torch"; true`)
	equal(t, "whether a failed probe is reported", strings.Contains(j.stderr.String(), "stepwatch:"), false)
}

func TestFailureAfterATrainingWithoutTheHookIsNotTheTrainings(t *testing.T) {
	h := unseenTest(t)
	h.write("train.py", "import torch"+awaitNotice)
	h.write("upload.py", "import time; time.sleep(1); raise OSError('no network')")
	j := h.run(0, "bash", "-c", "python3 -E train.py; python3 -E upload.py || true")
	equal(t, "whether a failure is reported", strings.Contains(j.stderr.String(), "the training failed"), false)
}

// bash executes its last command in its own process, which is the parent of the first command.
func TestLastCommandOfAScriptGetsTheBlameForItsOwnFailure(t *testing.T) {
	h := quickTest(t)
	h.write("job.py", "import stepwatch, sys; stepwatch.beat(5); raise ValueError(sys.argv[1])")
	h.run(1, "--max-restarts=0", "bash", "-c", "python3 job.py first || python3 job.py second")
	equal(t, "the error", h.onlyIncident().Error, "ValueError: second")
}

func TestTorchrunIntoTee(t *testing.T) {
	t.Parallel()
	for name, prefix := range map[string]string{"with the hook": "", "without": "PYTHONPATH=. "} {
		t.Run(name, func(t *testing.T) {
			h := slowTest(t).withOlderTorch()
			h.write("job.py", `
import os, torch.distributed as dist
dist.init_process_group("gloo")
assert os.environ["RANK"] == "0", "bad batch"
dist.barrier()`)
			h.run(0, "bash", "-c", prefix+strings.Join(torchrun(2, "job.py"), " ")+" 2>&1 | tee log")
			h.wantRunSummary("1 attempts; crash [1] stop")
			matches(t, h.onlyIncident().Error, `AssertionError: bad batch`)
		})
	}
}

func TestFailureBehindExitCodeZeroOnAnotherNode(t *testing.T) {
	h := multiNodeTest(t)
	h.write("job.py", "import os, stepwatch; stepwatch.beat(1); assert os.uname().nodename == 'node1', 'bad batch'")
	log := h.sbatch(`
		stepwatch srun bash -c 'python job.py | cat'
		stepwatch bash -c 'srun stepwatch python job.py | cat'`).stdout.String()
	equal(t, "the number of incidents", strings.Count(log, "the command exited with 0, but the training failed"), 2)
	equal(t, "the number of culprits", strings.Count(log, "node2: rank 1 failed with AssertionError: bad batch"), 2)
}
