package e2e

import (
	"strings"
	"syscall"
	"testing"
)

// folderJob writes a folder with two files every ten steps, and resumes from the newest entry of out. In its first
// attempt it hangs in the third checkpoint, at the place that its argument names.
const folderJob = `
import os, sys, time, stepwatch
os.makedirs("out", exist_ok=True)
step = max((int(name.split("-")[1]) for name in os.listdir("out")), default=0)
if step:
    assert open(f"out/checkpoint-{step}/optimizer.pt").read() == "whole"
if sys.argv[1] == "bug" and os.environ["STEPWATCH_ATTEMPT"] != "1":
    raise ValueError("another reason")
for step in range(step + 1, 41):
    stepwatch.beat(step)
    time.sleep(0.01)
    hangs = step == 30 and os.environ["STEPWATCH_ATTEMPT"] == "1"
    if step % 10 == 0:
        os.mkdir(f"out/checkpoint-{step}")
        open(f"out/checkpoint-{step}/model.pt", "w").write("whole")
        time.sleep(600 if hangs and sys.argv[1] == "between" else 0)
        with open(f"out/checkpoint-{step}/optimizer.pt", "w") as file:
            time.sleep(600 if hangs else 0)
            file.write("whole")
`

const folderJobFlags = "--timeout 2 --startup-timeout 60 --save-timeout 1 "

func TestHalfWrittenCheckpointIsMovedAside(t *testing.T) {
	t.Parallel()
	for place, flags := range map[string]string{"within": "", "between": "--checkpoint out/checkpoint-*"} {
		t.Run(place, func(t *testing.T) {
			h := quickTest(t)
			h.write("train.py", folderJob)
			j := h.run(0, splitArgs(folderJobFlags+flags, "python3", "train.py", place)...)
			matches(t, j.stderr.String(), `note +\S+/out/checkpoint-30 was left half written`,
				`restart without the half-written checkpoint`)
			aside := j.awaitOutput(`moved the half-written \S+/out/checkpoint-30 to (\S+)\n`)
			equal(t, "the file that was moved", h.shell(0, "cat "+aside+"/model.pt").stdout.String(), "whole")
			run := h.latestRun()
			equal(t, "the number of attempts", len(run.Attempts), 3)
			named := strings.Join(run.Incidents[0].HalfWritten, " ")
			equal(t, "the checkpoint in the incident", named, h.path("out/checkpoint-30"))
			matches(t, h.run(0, "report").stdout.String(), `for 10 steps done again`, `useful +\S+ \(\d+%\)`)
		})
	}
}

func TestJobIsTriedOnlyOnceWithoutTheHalfWrittenCheckpoint(t *testing.T) {
	h := quickTest(t)
	h.write("train.py", folderJob)
	h.run(1, splitArgs(folderJobFlags, "python3", "train.py", "bug")...)
	equal(t, "the number of attempts", len(h.latestRun().Attempts), 3)
	equal(t, "the checkpoints", h.shell(0, "ls -A out").stdout.String(), "checkpoint-10\ncheckpoint-20\n")
}

// A signal ends the job inside torch.save, as a preemption does. The job's next run still knows of the file.
func TestHalfWrittenCheckpointIsRememberedByTheNextRun(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.write("train.py", `
import glob, os, signal, time, torch, stepwatch
class Preempts:
    def __reduce__(self):
        print("saving", flush=True)
        time.sleep(600)
saved = sorted(glob.glob("state-*"))
step = torch.load(saved[-1], weights_only=True) if saved else 0
stepwatch.beat(step + 1)
if not saved:
    torch.save(1, "state-1")
    stepwatch.beat(2)
    torch.save(Preempts(), "state-2")
print("resumed from", step)`)
	j := h.start("--job-id", "same", "python", "train.py")
	j.awaitOutput("saving")
	j.signal(syscall.SIGTERM)
	matches(t, j.wantExit(143).stderr.String(), `has left \S+/state-2 half written`)
	next := h.run(0, "--job-id", "same", "python", "train.py")
	matches(t, next.stdout.String(), `resumed from 1`)
	matches(t, next.stderr.String(), `moved the half-written \S+/state-2 to`)
}

func TestTrainerThatHangsBetweenTwoFilesOfItsCheckpoint(t *testing.T) {
	h := slowTest(t)
	if !*withTrainers {
		t.Skip("needs -trainers")
	}
	h.copyTestdata("rescue_trainers.py")
	command := torchrun(2, "rescue_trainers.py", "transformers", "0:20:save")
	j := h.run(0, splitArgs(rescueFlags+" --timeout 5", command...)...)
	matches(t, j.stderr.String(), `checkpoint-20 was left half written`, `moved the half-written \S+/checkpoint-20 to`)
	equal(t, "the origin of the third attempt", *h.latestRun().Attempts[2].Origin, 10)
}
