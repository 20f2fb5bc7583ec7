package e2e

import (
	"strings"
	"syscall"
	"testing"
)

// chainedJob trains until the file "done" exists, and resumes if it is given --resume. Its first argument says how it
// answers USR1. Rank 0 keeps the checkpoint.
const chainedJob = `
import os, signal, subprocess, sys, time, stepwatch
mode, is_first = sys.argv[1], os.environ.get("SLURM_PROCID", "0") == "0"
step = int(open("last.ckpt").read()) if "--resume" in sys.argv and os.path.exists("last.ckpt") else 0
print("start", os.environ.get("SLURM_RESTART_COUNT", 0), "from", step, sys.argv[2:], flush=True)
def save(*_):
    if is_first:
        open("last.ckpt", "w").write(str(step))
        print("saved", step, flush=True)
    if mode == "requeues-itself":
        subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
    if mode == "exits":
        sys.exit(3)
if mode == "rescue":
    stepwatch.on_rescue(save)
elif mode != "no-handler" and is_first:
    signal.signal(signal.SIGUSR1, save)
last_step = step + 5 if step else 10**9
while step < last_step:
    step += 1
    stepwatch.beat(step)
    time.sleep(0.05)
print("finished", flush=True)
`

// chain runs a batch job with a time limit of one minute until it has left the queue, and returns its log.
func (h *home) chain(sbatchOptions, command string) string {
	h.write("train.py", chainedJob)
	h.write("job.sh", "#!/bin/bash\n"+command)
	h.runInSlurm(2, `
		sbatch --time 1 --open-mode append --output log `+sbatchOptions+` job.sh
		drained`).wantExit(0)
	return h.read("log")
}

// requeueSoon has the job save 12 s into each allocation.
const requeueSoon = "stepwatch --requeue-before 48 --restart-args \"--resume 'two words'\" "

func TestJobSavesAndIsRequeuedBeforeItsTimeLimit(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ options, command, want string }{
		// The second rank has no handler, and would die of the signal.
		"agents": {
			"--nodes 2", requeueSoon + "--checkpoint '*.ckpt' srun python3 train.py goes-on",
			`saved \S+last.ckpt on SIGUSR1`,
		},
		"peers": {"--nodes 2", "srun " + requeueSoon + "python3 train.py exits", `last.ckpt has been written since`},
		// A shell with a trap on EXIT seems to handle every signal.
		"rescue": {"", requeueSoon + `bash -c 'trap : EXIT; python3 train.py rescue "$@"' bash`, `has saved step`},
		"itself": {"", "exec " + requeueSoon + "python3 train.py requeues-itself", `asking the job to save`},
	} {
		t.Run(name, func(t *testing.T) {
			h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120")
			log := h.chain(c.options, c.command)
			saved := strings.TrimSpace(h.read("last.ckpt"))
			matches(t, log, c.want, `start 0 from 0 \[\]`, `start 1 from `+saved+` \['--resume', 'two words'\]`)
			matches(t, log, `finished`)
			equal(t, "whether the job was requeued twice", strings.Contains(log, "start 2"), false)
			hasRequeued := strings.Contains(log, "requeueing job 1\n")
			equal(t, "whether stepwatch has requeued the job", hasRequeued, name != "itself")
			h.wantRunSummary("1 attempts")
		})
	}
}

func TestJobThatNeverSavesIsRequeuedOnlyOnce(t *testing.T) {
	h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120")
	log := h.chain("", requeueSoon+notifyFlagInShell+" python3 train.py no-handler")
	matches(t, log,
		`neither handles SIGUSR1 nor offers a rescue; it will go on from its last checkpoint`,
		`start 1 from 0`,
		`not requeued, since it has started where its previous allocation did`)
	equal(t, "the number of requeues", strings.Count(log, "requeueing job"), 1)
	matches(t, h.read("notified"), `^time-limit stop`)
	equal(t, "the exit code", *h.latestRun().ExitCode, 124)
	matches(t, h.run(0, "report").stdout.String(), `limit +the time limit was near`, `for \d+ steps done again`)
}

const notifyFlagInShell = `--on-incident 'echo $STEPWATCH_CAUSE $STEPWATCH_ACTION $STEPWATCH_SUMMARY >>notified'`

// Four jobs run into their time limit side by side, since Slurm takes over a minute for that.
func TestTimeLimitWithoutRequeue(t *testing.T) {
	h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120", "STEPWATCH_STARTUP_TIMEOUT=0")
	h.write("train.py", chainedJob)
	h.runInSlurm(1, `
		submit() { sbatch --time 1 --output "$1.log" "${@:3}" --wrap "exec stepwatch --dir $1 $2"; }
		submit plain "python3 train.py no-handler"
		submit notice "python3 train.py no-handler" --signal B:USR1@50
		submit idle "--requeue-before 50 sleep 600"
		submit forbidden "--requeue-before 50 --checkpoint last.ckpt python3 train.py goes-on" --no-requeue
		drained`).wantExit(0)
	report := func(name string) string { return h.run(0, "report", h.path(name)).stdout.String() }
	const timedOut = `limit +Slurm's time limit of 1m0s has ended the run`
	matches(t, report("plain"), timedOut+`; with --requeue-before`)
	matches(t, report("notice"), `exit code 138`, `limit +the run has ended after SIGUSR1, which came \w+ before`)
	matches(t, report("idle"), timedOut+`\n`, `the job has made no step; it is requeued only if it makes one`)
	matches(t, report("forbidden"), timedOut, `only be asked to save.*submit with --requeue`, `the job has saved`)
}

// A rank that has saved exits with an error, upon which torchrun would end the rank that is still saving.
func TestTorchrunWaitsForRanksThatAreSaving(t *testing.T) {
	h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120")
	h.write("train.py", `
import os, signal, sys, time, stepwatch
def save(*_):
    time.sleep(5 if os.environ["RANK"] == "0" else 0)
    open("rank" + os.environ["RANK"] + ".ckpt", "w").write("whole")
    sys.exit(1)
if os.path.exists("rank1.ckpt"):
    sys.exit()
signal.signal(signal.SIGUSR2, save)
open("ready" + os.environ["RANK"], "w")
while True:
    if os.path.exists("ready0") and os.path.exists("ready1"):
        stepwatch.beat()
    time.sleep(0.1)`)
	h.write("job.sh", "#!/bin/bash\nstepwatch --requeue-before 119 --save-signal sigusr2 "+
		strings.Join(torchrun(2, "train.py"), " "))
	h.runInSlurm(1, `
		sbatch --time 2 --open-mode append --output log job.sh
		drained`).wantExit(0)
	equal(t, "the slow rank's checkpoint", h.read("rank0.ckpt"), "whole")
	matches(t, h.read("log"), `requeueing job 1\n`)
}

// After TERM, torchrun kills its ranks when 30 s are over. Older versions have no setting for that time.
func TestTorchrunDoesNotKillRankWhoseCheckpointGrows(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.write("train.py", `
import signal, sys, time
def save(*_):
    with open("last.ckpt", "wb", buffering=0) as file:
        for _ in range(36):
            file.write(b"x")
            time.sleep(1)
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(600)`)
	j := h.start(torchrun(1, "train.py")...)
	j.awaitOutput("ready")
	j.signal(syscall.SIGTERM)
	j.wantExit(1)
	equal(t, "the checkpoint's size", len(h.read("last.ckpt")), 36)
}

func TestJobThatFinishesNearItsTimeLimitIsNotRequeued(t *testing.T) {
	h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120")
	log := h.chain("", `exec stepwatch --requeue-before 55 sh -c '
		stepwatch beat
		until grep -q "asking the job to save" log; do sleep 0.1; done
		sleep 3
		echo exported'`)
	matches(t, log, `asking the job to save\nexported\n$`)
	equal(t, "the exit code", *h.latestRun().ExitCode, 0)
}

func TestSrunDoesNotKillRankThatIsSaving(t *testing.T) {
	h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120")
	h.write("task.sh", `
		[ -e last.ckpt ] && exit
		trap '[ $SLURM_PROCID = 0 ] && sleep 5 && echo whole >last.ckpt; exit 1' USR1
		while stepwatch beat; do sleep 0.1; done`)
	h.chain("--nodes 2", "exec "+requeueSoon+"srun --kill-on-bad-exit=1 bash task.sh")
	equal(t, "the checkpoint", h.read("last.ckpt"), "whole\n")
}
