package e2e

import "testing"

func TestSubmititDriverGetsTheResultOfTheLastAttempt(t *testing.T) {
	h := slowTest(t)
	j := h.runInSlurm(1, "python "+example("trainers/with_submitit.py")+"\ndrained").wantExit(0)
	matches(t, j.stdout.String(), `finished at step 40`)
	h.wantRunSummary("3 attempts; rank-stuck [0] restart; crash [0] restart")
}

// Both tasks are peers. The second fails in every attempt, until the job is given up.
func TestSubmititDriverGetsTheErrorOfAJobThatIsGivenUp(t *testing.T) {
	h := multiNodeTest(t)
	h.write("driver.py", `
import sys, submitit
def train():
    import os, stepwatch
    stepwatch.beat(5)
    assert os.environ["SLURM_PROCID"] == "0", "bad batch in attempt " + os.environ["STEPWATCH_ATTEMPT"]
executor = submitit.AutoExecutor(folder="logs", slurm_python="stepwatch " + sys.executable)
executor.update_parameters(nodes=2, timeout_min=20)
try:
    executor.submit(train).task(1).result()
except submitit.core.utils.FailedJobError as error:
    print(error)`)
	// The tasks' logs have stepwatch's messages, which explain a failure of this test.
	j := h.runInSlurm(2, toolsDir+"/venv/bin/python driver.py\ndrained\ncat logs/*_log.err >&2").wantExit(0)
	matches(t, j.stdout.String(), `AssertionError: bad batch in attempt 2\n`)
}

// A restart of the driver would submit the job a second time.
func TestSubmititDriverUnderStepwatchIsNotKilled(t *testing.T) {
	h := slowTest(t)
	h.write("driver.py", `
import submitit, time
def train():
    while "cannot end the ranks" not in open("log").read():
        time.sleep(0.1)
    return "trained"
job = submitit.AutoExecutor(folder="logs").submit(train)
while not job.done():
    time.sleep(1)
print(job.result())`)
	h.runInSlurm(1, "stepwatch --timeout 3 python driver.py &>log\ndrained").wantExit(0)
	matches(t, h.read("log"), `slurm_python="stepwatch python"`, `trained\n`)
	equal(t, "the number of attempts", len(h.latestRun().Attempts), 1)
}
