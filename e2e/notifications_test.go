package e2e

import (
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"stepwatch/record"
)

// tellExit keeps the JSON of --on-exit in the file "exit.json", and adds a line with its variables to "exits".
const tellExit = `cat >exit.json; ` +
	`echo "$STEPWATCH_EVENT $STEPWATCH_OUTCOME $STEPWATCH_EXIT_CODE [$STEPWATCH_CAUSE] $STEPWATCH_ERROR" >>exits`

func (h *home) toldExit() (exit record.Exit) {
	h.t.Helper()
	must(h.t, json.Unmarshal([]byte(h.read("exit.json")), &exit))
	return exit
}

func TestOnExitRunsOnceAtEveryEnd(t *testing.T) {
	t.Parallel()
	const failsOnce = `import os, stepwatch
stepwatch.beat(7)
assert os.environ["STEPWATCH_ATTEMPT"] == "2", "$(touch pwned)"`
	for name, c := range map[string]struct {
		args          []string
		code          int
		told, summary string
	}{
		"success":    {[]string{"true"}, 0, `finished 0 \[\] `, `^the job has finished after \S+$`},
		"plain exit": {[]string{"sh", "-c", "exit 3"}, 3, `failed 3 \[crash\] .*3`, `failed with exit code 3`},
		"not found":  {[]string{"no-such"}, 127, `failed 127 \[crash\] .*no-such.*`, `no-such`},
		"error before the first step": {
			[]string{"python", "-c", "import no_such"}, 1,
			`failed 1 \[crash\] ModuleNotFoundError: No module named 'no_such'`, `no_such`,
		},
		"recovered": {
			[]string{"python", "-c", failsOnce}, 0,
			`finished 0 \[crash\] AssertionError: \$\(touch pwned\)`,
			`finished after \S+, at step 7, in attempt 2; its last incident was: .*AssertionError`,
		},
		"observed crash": {
			[]string{"--observe", "python", "-c", failsOnce}, 1,
			`failed 1 \[crash\] AssertionError.*`, `AssertionError`,
		},
		"stalled": {
			splitArgs("--timeout 1 --max-restarts 0 sleep 600"), 124, `stalled 124 \[\S+\] .+`, `has stalled`,
		},
		"bad node": {splitArgs("--check false true"), 75, `cordoned 75 \[gpu-fault\] .+`, `on a bad node`},
	} {
		t.Run(name, func(t *testing.T) {
			h := quickTest(t)
			h.run(c.code, append([]string{"--on-exit", tellExit}, c.args...)...)
			matches(t, h.read("exits"), `^exit `+c.told+`\n$`)
			exit := h.toldExit()
			matches(t, exit.Summary, c.summary)
			equal(t, "the exit code", exit.ExitCode, c.code)
			run := h.latestRun()
			equal(t, "the run directory", exit.Dir, run.Dir)
			equal(t, "the state in the record", run.State, string(exit.Outcome))
			h.shell(0, "! ls pwned")
		})
	}
}

func TestOnExitOutlastsRepeatedTERM(t *testing.T) {
	h := quickTest(t)
	command := `until [ -e go-on ]; do sleep 0.05; done; stepwatch status; ` + tellExit
	j := h.start("--on-exit", "echo >began; "+command, "sh", "-c", "echo running; exec sleep 600")
	j.awaitOutput("running")
	j.signal(syscall.SIGTERM)
	eventually(t, "the command to begin", func() bool { return h.read("began") != "" })
	j.signal(syscall.SIGTERM)
	h.write("go-on", "")
	j.wantExit(143)
	matches(t, h.read("exits"), `^exit cancelled 143 `)
	// The record is complete when the command runs.
	matches(t, j.stderr.String(), `the --on-exit command has printed:\n(?:  .*\n)*  .*ended`)
}

func TestOutputAndFailureOfACommandAreShown(t *testing.T) {
	h := quickTest(t).withEnv("API_TOKEN=hunter2hunter2hunter2")
	for command, want := range map[string]string{
		`echo sent`:                   "the --on-exit command has printed:\n  sent\n$",
		`echo no network >&2; exit 7`: "warning: the --on-exit command ended with exit status 7: no network\n$",
		`printf '\033[2Ja\nb'; false`: `printed:\n  \\x1b\[2Ja\n  b\n.*ended with exit status 1: b\n$`,
		`seq 1000`:                    `printed:\n  \(900 earlier lines are left out\)\n  901\n`,
		`echo $API_TOKEN`:             `printed:\n  \[redacted\]\n$`,
		`if`:                          `ended with exit status 2: .*[Ss]yntax error`,
	} {
		matches(t, h.run(0, "--on-exit", command, "true").stderr.String(), want)
	}
	j := h.run(3, "--probe-timeout", "2", "--on-exit", "sleep 600", "sh", "-c", "exit 3")
	matches(t, j.stderr.String(), `the --on-exit command did not finish within --probe-timeout \(2s\)`)
}

func TestOnWarning(t *testing.T) {
	h := quickTest(t)
	h.write("train.py", `
import os, time, stepwatch
step = 0
while not os.path.exists("told"):
    step += 1
    stepwatch.beat(step)
    print(f"step {step} loss {0.5 if step < 3 else float('nan')}", flush=True)
    time.sleep(0.02)`)
	const command = `cat >warning.json; echo "$STEPWATCH_EVENT $STEPWATCH_WARNING $STEPWATCH_SUMMARY" >>told`
	h.run(0, "--on-warning", command, "python", "train.py")
	matches(t, h.read("told"), `^warning nan-loss the loss has been NaN since step 3; .*\n$`)
	var warning record.Warning
	must(t, json.Unmarshal([]byte(h.read("warning.json")), &warning))
	run := h.latestRun()
	equal(t, "the run directory", warning.Dir, run.Dir)
	equal(t, "the kind in the record", run.Notices[0].Warning, record.WarningNaNLoss)
}

func TestOnWarningTellsOfAHangUnderObserve(t *testing.T) {
	h := quickTest(t)
	h.write("train.py", `
import os, stepwatch
stepwatch.beat(5)
os.mkfifo("pipe")
open("pipe").read()`)
	const command = `echo "$STEPWATCH_WARNING $STEPWATCH_SUMMARY" >>told; echo >pipe`
	h.run(0, "--observe", "--timeout", "2", "--startup-timeout", "0", "--on-warning", command, "python", "train.py")
	matches(t, h.read("told"), `^stall no progress for \S+ after step 5 .*\n$`)
	matches(t, h.run(0, "report").stdout.String(), `observed the job went on by itself`)
}

// The config file is the only place that names the commands here, as it would be for a user's batch jobs.
func TestOnExitUnderSlurm(t *testing.T) {
	h := multiNodeTest(t).withEnv("STEPWATCH_TIMEOUT=120")
	h.write(".config/stepwatch/config.toml", `on-exit = 'echo "$STEPWATCH_OUTCOME: $STEPWATCH_SUMMARY" >>exits'`)
	h.write("check", "#!/bin/sh\n[ \"$SLURM_RESTART_COUNT\" = 1 ]")
	h.runInSlurm(2, `
		sbatch --job-name both --nodes 2 --wrap 'stepwatch srun true'
		drained
		sbatch --job-name long --wrap 'exec stepwatch sh -c "touch running; exec sleep 600"'
		await test -e running
		scancel 2
		drained
		sbatch --job-name moved --wrap 'stepwatch --check ./check true'
		drained`).wantExit(0)
	exits := h.read("exits")
	matches(t, exits, `^finished: job 1 \(both\) has finished.*\ncancelled: job 2 \(long\) was cancelled.*\n`+
		`requeued: job 3 \(moved\) is being requeued.*\nfinished: job 3 `)
	equal(t, "the number of calls", strings.Count(exits, "\n"), 4)
}
