package e2e

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepwatch/record"
)

var rescueFaults = flag.Int("rescue-faults", 4, "the number of faults at random moments in jobs that offer a rescue")

const rescueFlags = "--timeout 2 --startup-timeout 120 --kill-after 0.5 --backoff 0"

// wantAtMostOneStepAgain checks each attempt that follows a rescue, and returns the number of rescues.
func wantAtMostOneStepAgain(t *testing.T, run record.Run) (rescues int) {
	t.Helper()
	for i, attempt := range run.Attempts[:len(run.Attempts)-1] {
		if !attempt.Rescue.Saved() {
			t.Logf("there was no rescue after %q: %+v", run.Incidents[i].Summary, attempt.Rescue)
			continue
		}
		rescues++
		if origin := run.Attempts[i+1].Origin; origin == nil || *attempt.LastStep-*origin > 1 {
			t.Errorf("after the rescue in %+v, the next attempt is %+v", attempt, run.Attempts[i+1])
		}
	}
	return rescues
}

// TestRescueCampaign has hangs, exceptions and deaths strike at random moments of a step.
func TestRescueCampaign(t *testing.T) {
	t.Parallel()
	const maxFaultsPerRun = 10
	for first := 0; first < *rescueFaults; first += maxFaultsPerRun {
		t.Run(fmt.Sprint("from fault ", first), func(t *testing.T) {
			h := slowTest(t)
			if !*whole {
				h.withOlderTorch()
			}
			faults := min(*rescueFaults-first, maxFaultsPerRun)
			seed := fmt.Sprint(int(*campaignSeed) + first)
			train := func(folder string, faults int) string {
				h.shell(0, "mkdir "+folder)
				command := torchrun(2, example("faults/rescue.py"), folder, fmt.Sprint(faults), seed)
				return h.run(0, splitArgs(rescueFlags+" --max-restarts 10", command...)...).awaitOutput(`weights (\w+)`)
			}
			unbroken := train("unbroken", 0)
			equal(t, "the weights", train("broken", faults), unbroken)
			run := h.latestRun()
			equal(t, "the number of incidents", len(run.Incidents), faults)
			rescues := wantAtMostOneStepAgain(t, run)
			t.Logf("%d of %d faults had a rescue", rescues, faults)
			equal(t, "whether any fault had a rescue", rescues > 0, true)
		})
	}
}

// userFiles are the files that the save function of rescue_cases.py overwrites, renames and removes.
var userFiles = []string{"model.pt", "notes.txt", "old/inner/file", "removed", "renamed"}

// dailyRescueCases are the cases of rescue_cases.py that run without -whole.
var dailyRescueCases = []string{
	"rank-0-hangs", "running", "skipped-step",
	"own-shards", "mid-update", "not-finite", "loop-variable", "raises", "killed",
}

// runRescueCase runs one attempt of rescue_cases.py, and returns its output and the files that it has left.
func runRescueCase(t *testing.T, name, flags string) (j *job, files []string) {
	if !*whole && !slices.Contains(dailyRescueCases, name) {
		t.Skip("this case runs with -whole")
	}
	h := slowTest(t)
	if name != "compiled" {
		h.withOlderTorch()
	}
	h.copyTestdata("rescue_cases.py")
	script := h.path("rescue_cases.py")
	h.shell(0, `mkdir -p job/old/inner; cd job; for f in `+strings.Join(userFiles, " ")+`; do echo old >$f; done`)
	j = h.shell(124, "cd job; stepwatch --max-restarts 0 "+rescueFlags+" "+flags+" python "+script+" "+name)
	listing := h.shell(0, `cd job; find . -type f ! -name store ! -name 'own-*' | sort | while read -r f; do
		echo "${f#./}:$(grep -ax 'old\|new' "$f")"; done; find . -mindepth 1 -type d -empty`)
	return j, strings.Fields(listing.stdout.String())
}

func TestRescueSavesTheStateOfAWholeStep(t *testing.T) {
	t.Parallel()
	for name, want := range map[string]string{
		"rank-0-hangs":   "rank 1 saves step 7",
		"barrier-at-top": "rank 0 saves step 7",
		"own-all-reduce": "rank 0 saves step 7",
		"numbered-beats": "rank 0 saves step 107",
		"skipped-step":   "rank 0 saves step 7",
		"running":        `rank 0 saves step \d+`,
		"compiled":       "rank 0 saves step 7",
	} {
		t.Run(name, func(t *testing.T) {
			j, files := runRescueCase(t, name, "")
			// The weights, the statistics of batch norm and the random state are those from right after the step.
			matches(t, j.stdout.String(), "^"+want+"; same state: True\n$")
			matches(t, j.stderr.String(), `rescue +rank \d has saved step \d+ to /`)
			equal(t, "the files", strings.Join(files, " "), "model.pt: new/folder/renamed:old notes.txt:new")
		})
	}
}

func TestRescueThatIsRefusedOrFailsChangesNoFile(t *testing.T) {
	const noCollectives = `a rescue runs in one rank alone, so its function cannot call a collective`
	t.Parallel()
	for name, want := range map[string]string{
		"zero":              `(?s)cannot be rescued, because .*refused: rank 0: its state is sharded by ZeroRedundancy`,
		"own-shards":        `refused: ranks 0 and 1 hold different weights`,
		"mid-update":        `refused: rank 0: it is in the middle of an update`,
		"after-update":      `refused: rank 0: it is between an update and the next step`,
		"not-finite":        `refused: rank 0: .* not finite`,
		"loop-variable":     `refused: rank 0: its function has saved 'step' as 8, but .* imply 7`,
		"beats-from-0":      `refused: rank 0: its function takes the step's number, which is not certain`,
		"micro-batches":     `refused: rank 0: its function reads 'batch_index', which has risen by 3`,
		"only-rank-0-saves": `failed: rank 1: its function has written no local file`,
		"collective":        `failed: rank 0: RuntimeError: ` + noCollectives,
		"raises":            `failed: rank 0: OSError: the disk is on fire, in save \(rescue_cases.py:\d+\)`,
		"hangs":             `failed: rank 0: it had not finished saving after \d+s`,
		"killed":            `failed: rank 0: it was ended before it had saved`,
	} {
		t.Run(name, func(t *testing.T) {
			var flags string
			if name == "hangs" {
				flags = "--save-timeout 10"
			}
			j, files := runRescueCase(t, name, flags)
			matches(t, j.stderr.String(), want)
			equal(t, "the files", strings.Join(files, " "), strings.Join(userFiles, ":old ")+":old")
		})
	}
}

func TestOnRescueWithoutSupervisorOrPyTorch(t *testing.T) {
	h := quickTest(t)
	h.write("train.py", `
import os, time, stepwatch
@stepwatch.on_rescue
def save(step):
    open("saved", "w").write(f"{step} {done}")
for done in range(1, 3 if os.path.exists("saved") else 10**9):
    stepwatch.beat(done)
    print("beat", done, flush=True)
    time.sleep(0.01)`)
	j := h.start("python3", "train.py")
	j.awaitOutput(`beat 30\n`)
	h.run(0, "restart")
	j.wantExit(0)
	saved := strings.Fields(h.read("saved"))
	equal(t, "the step that the function was given", saved[0], saved[1])
	equal(t, "the step in the record", fmt.Sprint(*h.onlyIncident().Rescue.Step), saved[1])

	h.run(0, "env", "-u", "STEPWATCH_SOCKET", "python3", "-c", `
import sys, stepwatch
assert stepwatch.on_rescue(divmod) is divmod and "stepwatch._rescue" not in sys.modules`)
	wrong := h.run(1, "python3", "-c", "import stepwatch; stepwatch.on_rescue(lambda model, path: 0)")
	matches(t, wrong.stderr.String(), `TypeError: stepwatch.on_rescue needs a function that takes no argument`)
}

// The trainers' scripts do not know of stepwatch. Without -trainers, only Lightning runs, with one fault.
func TestRescueOfTrainers(t *testing.T) {
	t.Parallel()
	for trainer, faults := range map[string][]string{
		"lightning":    {"0:3:step", "1:10:step", "0:20:validation", "1:24:crash"},
		"transformers": {"0:3:step", "1:16:step", "0:20:save", "1:27:crash"},
	} {
		t.Run(trainer, func(t *testing.T) {
			if !*withTrainers && trainer != "lightning" {
				t.Skip("this trainer runs with -trainers")
			}
			h := slowTest(t)
			if !*withTrainers {
				faults = faults[:1]
			}
			h.copyTestdata("rescue_trainers.py")
			script := h.path("rescue_trainers.py")
			train := func(faults ...string) string {
				command := torchrun(2, append([]string{script, trainer}, faults...)...)
				flags := rescueFlags + " --rescue --timeout 5"
				return h.run(0, splitArgs(flags, command...)...).awaitOutput(`step 30 weights (\w+)`)
			}
			broken := train(faults...)
			run := h.latestRun()
			equal(t, "the number of rescues", wantAtMostOneStepAgain(t, run), len(faults))
			equal(t, "the origin of the second attempt", *run.Attempts[1].Origin, 3)
			matches(t, h.run(0, "report").stdout.String(), `rescued +\d+ steps`)
			files := strings.Fields(h.shell(0, "ls out").stdout.String())
			equal(t, "whether there is a last-v1.ckpt", slices.Contains(files, "last-v1.ckpt"), false)
			if *withTrainers {
				h.shell(0, "rm -r out")
				equal(t, "the weights", broken, train())
			}
		})
	}
}

// With this seed, rank 0 hangs first, so the rank that saves is on the other node.
func TestRescueOnAnotherNode(t *testing.T) {
	h := multiNodeTest(t).withEnv("WORLD_SIZE=2", "MASTER_ADDR=node1", "MASTER_PORT=29500")
	h.write("task.sh", "RANK=$SLURM_PROCID exec python "+example("faults/rescue.py")+" . 1 2")
	j := h.sbatch("stepwatch srun sh task.sh")
	matches(t, j.stdout.String(), `rescue +rank 1 has saved step \d+`, `weights \w+`)
	equal(t, "the number of rescues", wantAtMostOneStepAgain(t, h.latestRun()), 1)
}
