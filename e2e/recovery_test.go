package e2e

import (
	"strings"
	"testing"

	"stepwatch/record"
)

func TestDDPRecoversWithTheSameWeights(t *testing.T) {
	h := slowTest(t).withFullExit()
	unbroken := h.command(torchrun(2, example("ddp/train.py"), "--no-hang")...).start().wantExit(0)
	j := h.run(0, splitArgs("--timeout 5", torchrun(2, example("ddp/train.py"))...)...)
	equal(t, "the weights", j.awaitOutput(`weights (\w+)`), unbroken.awaitOutput(`weights (\w+)`))
	matches(t, j.stderr.String(),
		`(?s)\n  rank 1\n.*load_batch \(train.py:\d+\).*`+
			`\n  rank 0\n.*c10d::Reducer::finalize_backward.*train \(train.py:\d+\)`,
		`stepwatch: no progress for \S+ after step 24 \(attempt 1\)\n`+
			`  cause    rank-stuck: rank 1 never joined all_reduce #\d+; it is in load_batch \(train.py:\d+\)\n`)
	h.wantRunSummary("2 attempts; rank-stuck [1] restart")
}

func TestDemo(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	j := h.prependPath(toolsDir+"/python3.9/bin").run(0, "demo")
	matches(t, j.stdout.String(), `resuming after step 30`, `the weights equal those of an unbroken run`)
	h.wantRunSummary("2 attempts; rank-stuck [1] restart")
}

// stepwatch restarts a job that crashes after a step. If the job has made no step, stepwatch stays silent.
func TestCrashes(t *testing.T) {
	t.Parallel()
	const noIncident = "1 attempts"
	for _, c := range []struct {
		name, flags, script string
		exitCode            int
		wantSummary         string
	}{
		{
			name:        "before any step",
			script:      `echo loading; echo 'Loading checkpoint shards: 50%|#| 1/2 [00:01<00:01]'; exit 3`,
			exitCode:    3,
			wantSummary: noIncident,
		},
		{
			name:        "of a bar at zero",
			script:      `echo '  0%|   | 0/9 [00:00<?, ?it/s]'; exit 3`,
			exitCode:    3,
			wantSummary: noIncident,
		},
		{
			name:        "after a step",
			script:      `stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ]`,
			exitCode:    0,
			wantSummary: "2 attempts; crash [] restart",
		},
		{
			name:        "at the same step",
			script:      `stepwatch beat --step 5; exit 3`,
			exitCode:    3,
			wantSummary: "2 attempts; crash [] restart; crash [] stop",
		},
		{
			name:        "at ever earlier steps",
			flags:       "--max-restarts 2 --backoff 0",
			script:      `stepwatch beat --step $((9 - STEPWATCH_ATTEMPT)); exit 3`,
			exitCode:    3,
			wantSummary: "3 attempts; crash [] restart; crash [] restart; crash [] stop",
		},
		{
			name:        "at ever later steps",
			flags:       "--max-restarts 1",
			script:      `stepwatch beat --step $STEPWATCH_ATTEMPT; [ $STEPWATCH_ATTEMPT = 4 ]`,
			exitCode:    0,
			wantSummary: "4 attempts" + strings.Repeat("; crash [] restart", 3),
		},
		{
			name:        "with no restarts",
			flags:       "--max-restarts 0",
			script:      `stepwatch beat; exit 3`,
			exitCode:    3,
			wantSummary: "1 attempts; crash [] stop",
		},
		{
			name:        "of a full disk",
			script:      `stepwatch beat; echo 'OSError: [Errno 28] No space left on device'; exit 1`,
			exitCode:    1,
			wantSummary: "1 attempts; crash [] stop",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t)
			j := h.run(c.exitCode, splitArgs(c.flags, "sh", "-c", c.script)...)
			h.wantRunSummary(c.wantSummary)
			equal(t, "whether stepwatch was silent", j.stderr.String() == "", c.wantSummary == noIncident)
		})
	}
}

// Each source of progress advances for three timeouts, which keeps an idle job alive. Then the source only repeats
// its last step, which must end the job.
func TestSourcesOfProgress(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, c := range []struct{ name, flags, advance, repeat string }{
		{
			name:    "shell",
			advance: `stepwatch beat --step $i`,
			repeat:  `stepwatch beat --step 30`,
		},
		{
			name:    "known line",
			advance: `echo "iter $i: loss 1.5"`,
			repeat:  `echo "iter 30: loss $RANDOM"; echo new text $RANDOM | tr 0-9 a-j`,
		},
		{
			name:    "bar",
			advance: `printf '\r 1%%|#| %d/99 [00:01<00:09]' $i >&2`,
			repeat:  `printf '\r 1%%|#| 30/99 [00:%d<00:09]' $((RANDOM % 50 + 10)) >&2`,
		},
		{
			name:    "regex",
			flags:   `--progress-regex batch=(\d+)`,
			advance: `echo "$RANDOM batch=$i"`,
			repeat:  `echo "$RANDOM batch=30"`,
		},
		{
			name:    "file",
			flags:   "--progress-file *.csv",
			advance: `echo $i >>metrics.csv`,
			repeat:  `cat metrics.csv >/dev/null`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := quickTest(t)
			h.run(124, splitArgs("--timeout 2 --startup-timeout 120 --max-restarts 0 "+c.flags, "bash", "-c", `
				for i in {1..30}; do `+c.advance+`; sleep 0.2; done
				touch reached
				while :; do `+c.repeat+`; sleep 0.5; done`)...)
			h.shell(0, "ls reached")
			hasStepNumbers := c.name != "file"
			if step := h.onlyIncident().Step; step == nil || hasStepNumbers && *step != 30 {
				t.Errorf("the last step is %v, want 30", step)
			}
		})
	}
}

// Lines with new words keep the job alive. Lines that differ only in a number do not.
func TestBeforeTheFirstStepNewOutputIsProgress(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	h.run(124, splitArgs("--timeout 2 --max-restarts 0", "bash", "-c", `
		for word in {a..z}; do echo "loading $word"; sleep 0.25; done
		touch reached
		for ((i = 0; ; i++)); do echo "retry $i"; sleep 0.25; done`)...)
	h.shell(0, "ls reached")
	equal(t, "the step", h.onlyIncident().Step, nil)
}

func TestShellPhaseLastsUntilTheNextBeat(t *testing.T) {
	skipIfShort(t)
	h := quickTest(t)
	h.run(124, splitArgs("--timeout 2 --startup-timeout 120 --max-restarts 0", "sh", "-c", `
		stepwatch beat
		stepwatch beat --phase upload --phase-timeout 0
		sleep 6
		stepwatch beat
		sleep 600`)...)
	equal(t, "the last step", *h.onlyIncident().Step, 2)
}

// twoIndependentRanks is a script whose ranks never wait for each other. Rank 1 falls silent in the first attempt.
const twoIndependentRanks = `
for rank in 0 1; do
    RANK=$rank python -c '
import os, time, stepwatch
while not os.path.exists("done") and os.environ["STEPWATCH_ATTEMPT"] == "1":
    stepwatch.beat()
    while os.environ["RANK"] == "1" and not os.path.exists("done"):
        time.sleep(0.2)
    time.sleep(0.05)' &
done
wait`

func TestOneSilentRank(t *testing.T) {
	t.Parallel()
	t.Run("is a warning", func(t *testing.T) {
		h := quickTest(t)
		j := h.start(splitArgs("--timeout 2 --startup-timeout 120", "sh", "-c", twoIndependentRanks)...)
		j.awaitOutput(`warning: rank 1 has made no progress for \S+ while others advance`)
		h.write("done", "")
		j.wantExit(0)
		h.wantRunSummary("1 attempts")
	})
	t.Run("is a stall with --per-rank", func(t *testing.T) {
		skipIfShort(t)
		h := quickTest(t)
		h.run(0, splitArgs("--per-rank --timeout 2 --startup-timeout 120", "sh", "-c", twoIndependentRanks)...)
		h.wantRunSummary("2 attempts; rank-stuck [1] restart")
	})
}

func TestSlowRankIsNamedOnce(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	j := h.start(torchrun(2, h.write("train.py", `
import os, sys, time
sys.path.append(sys.argv[1])
from harness import RANK, Training, dist, torch
training = Training()
done = torch.zeros(1)
while not done:
    time.sleep(0.35 if RANK == 1 else 0.07)
    done += os.path.exists("done")
    dist.all_reduce(done)
    training.steps(1)
`), example("faults"))...)
	j.awaitOutput(`warning: rank 1 is slower than its peers, which wait for it \d+% of the time`)
	h.write("done", "")
	equal(t, "the number of messages", strings.Count(j.wantExit(0).stderr.String(), "stepwatch:"), 1)
}

// A --collect command gets a rank's facts in its variables, and the incident as JSON on its standard input.
func TestCollect(t *testing.T) {
	t.Parallel()
	// The job prints a line that no shell may interpret, and then hangs.
	const script = `
		echo '$(touch pwned)'
		RANK=3 CUDA_VISIBLE_DEVICES=5 python -c 'import time, stepwatch; stepwatch.beat(); time.sleep(600)'`
	collect := func(h *home, flags, command string) record.Collected {
		h.run(124, splitArgs(shortTimeoutFlags+" --max-restarts 0 "+flags, "--collect", command, "sh", "-c", script)...)
		return h.onlyIncident().Collected[0]
	}
	t.Run("facts", func(t *testing.T) {
		h := quickTest(t)
		got := collect(h, "", `
			echo $STEPWATCH_RANK $CUDA_VISIBLE_DEVICES $STEPWATCH_CAUSE $(cat /proc/$STEPWATCH_PID/comm)
			grep -o pwned >&2`)
		equal(t, "the result", got, record.Collected{Rank: 3, Output: "3 5 rank-stuck python\npwned\n"})
		h.shell(0, "! ls pwned")
	})
	t.Run("deadline", func(t *testing.T) {
		skipIfShort(t)
		got := collect(quickTest(t), "--probe-timeout 3", `echo so far; sleep 600 & sleep 600`)
		want := record.Collected{Rank: 3, Output: "so far\n", Problem: "it did not finish within --probe-timeout"}
		equal(t, "the result", got, want)
	})
}
