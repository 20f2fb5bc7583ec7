package e2e

// These tests cover how a warm attempt starts, and when an attempt starts cold instead. warm_imports_test.go covers
// what is preloaded.

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/record"
)

// libraryThatKnowsItsImporter tells a preloaded module from one that the process has imported itself.
const libraryThatKnowsItsImporter = `
import atexit, os
atexit.register(print, "the library's exit handler")
def importer(pid=os.getpid()):
    return pid
`

// libraryUserScript imports a library, makes a step, and then does what the test tells it.
const libraryUserScript = `
import library, stepwatch, faults
print("attempt", faults.attempt, "has", library.VALUE, flush=True)
stepwatch.beat(faults.attempt)
faults.crash_when_told()
`

func TestWarmAttemptCannotBeToldFromCold(t *testing.T) {
	t.Parallel()
	script, err := os.ReadFile("testdata/warm_state.py")
	must(t, err)
	for version, command := range map[string]string{
		"3.9":   `python state.py "an argument"`,
		"3.10":  `python -Bumstate -x`,
		"3.11":  `python -c 'import state' -m`,
		"3.12":  `bash -c 'umask 077; export A=1; exec 7</dev/zero; exec ./program'`,
		"3.13":  `env -u LANG python package`,
		"3.14":  `taskset -c 0 nohup python -m state`,
		"3.14t": `python state.py`,
	} {
		t.Run(version, func(t *testing.T) {
			h := slowTest(t).withWarmRestarts().withEnv("PYTHONDONTWRITEBYTECODE=1")
			h.prependPath(strings.TrimSuffix(needProgram(t, toolsDir+"/python"+version+"/bin/python"), "/python"))
			h.install("library", libraryThatKnowsItsImporter)
			h.write("state.py", string(script))
			h.write("package/__main__.py", string(script))
			h.write("program", "#!/usr/bin/env python\n"+string(script))
			h.shell(0, "stepwatch "+warmFlags+" "+command)
			h.wantStarts("cold warm")
			const commandAndFourChildren = 5
			equal(t, "the preloaded imports", h.read("preloaded"),
				strings.Repeat("1 False\n", commandAndFourChildren)+strings.Repeat("2 True\n", commandAndFourChildren))
			cold := strings.Split(h.read("state-1"), "\n")
			warm := strings.Split(h.read("state-2"), "\n")
			equal(t, "the number of lines", len(warm), len(cold))
			for i := range min(len(cold), len(warm)) {
				equal(t, "the warm state", warm[i], cold[i])
			}
			matches(t, h.read("state-2"), `exit \[true, 7, "the library's exit handler\\nthe program's exit handler`,
				`raise \[true, 1, .*KeyError`, `interrupt \[true, -2,`, `wait \[true, -15,`)
		})
	}
}

// startJobWithStandby returns once the first attempt has its standby.
func (h *home) startJobWithStandby(flags string) (*job, proc.Process) {
	h.t.Helper()
	h.withWarmRestarts().install("library", "VALUE = 'the first version'")
	h.write("train.py", libraryUserScript)
	j := h.start(splitArgs(warmFlags+" "+flags, "python", "train.py")...)
	return j, h.awaitStandby(1)
}

// restartAndFinish makes an attempt crash, and lets the attempt that next makes a step end the job.
func (h *home) restartAndFinish(j *job, attempt int) {
	h.t.Helper()
	h.write(fmt.Sprint("crash-", attempt), "")
	h.write("done", "")
	j.wantExit(0)
}

func TestWarmRestartFallsBack(t *testing.T) {
	t.Parallel()
	t.Run("when the standby has died, and then prepares another", func(t *testing.T) {
		h := quickTest(t)
		j, standby := h.startJobWithStandby("")
		standby.Signal(syscall.SIGKILL)
		j.awaitOutput(`warning: there is no standby for a warm restart: the standby has ended with SIGKILL`)
		h.write("crash-1", "")
		h.awaitStandby(2)
		h.restartAndFinish(j, 2)
		matches(t, h.wantStarts("cold cold warm"), `2: cold start: the standby has ended with SIGKILL`)
	})
	t.Run("when a library has changed", func(t *testing.T) {
		h := quickTest(t)
		j, _ := h.startJobWithStandby("")
		h.install("library", "VALUE = 'the second version'")
		h.write("crash-1", "")
		h.awaitStandby(2)
		h.restartAndFinish(j, 2)
		matches(t, j.stdout.String(), `attempt 2 has the second version`, `attempt 3 has the second version`)
		matches(t, j.stderr.String(), `attempt 2 starts cold: \S+/library.py has changed on disk`)
		h.wantStarts("cold cold warm")
	})
	t.Run("when a package has been installed", func(t *testing.T) {
		h := quickTest(t)
		j, _ := h.startJobWithStandby("")
		h.install("plugin", "")
		h.restartAndFinish(j, 1)
		matches(t, h.wantStarts("cold cold"), `site-packages has changed on disk`)
	})
	t.Run("when a file of the user's now hides a library", func(t *testing.T) {
		h := quickTest(t)
		j, _ := h.startJobWithStandby("")
		h.write("library.py", "VALUE = 'a copy'")
		h.restartAndFinish(j, 1)
		matches(t, j.stdout.String(), `attempt 3 has a copy`)
		matches(t, h.wantStarts("cold warm cold"), `2: .*given up, because library is now found at .*/library.py`)
	})
	t.Run("at no cost to the budget, when a warm attempt hangs before its first step", func(t *testing.T) {
		h := quickTest(t)
		j, _ := h.startJobWithStandby("--max-restarts 1 --timeout 200 --startup-timeout 5")
		h.write("train.py", "import faults, time\nif faults.attempt == 2: time.sleep(600)\n"+libraryUserScript)
		h.restartAndFinish(j, 1)
		matches(t, h.wantStarts("cold warm cold"), `3: cold start: attempt 2 started warm, and ended before`)
		matches(t, j.stderr.String(), `restart 1 of 1`, `restarting cold, without spending the budget`)
	})
	t.Run("only once, when the script itself is broken", func(t *testing.T) {
		h := quickTest(t)
		j, _ := h.startJobWithStandby("")
		h.write("train.py", "a typo")
		h.write("crash-1", "")
		j.wantExit(1)
		h.wantStarts("cold warm cold")
	})
	t.Run("before it stops for a failure that only warm attempts have had", func(t *testing.T) {
		h := quickTest(t)
		j, _ := h.startJobWithStandby("")
		const failsIfWarm = `stepwatch.beat(5); assert "sw-standby" not in open("/proc/self/maps").read()`
		h.write("train.py", "import stepwatch; stepwatch.beat(1)\n"+failsIfWarm)
		h.restartAndFinish(j, 1)
		matches(t, h.wantStarts("cold warm warm cold"), `4: cold start: only warm attempts have failed in this way`)
	})
	t.Run("for a wrapper that does not exec Python", func(t *testing.T) {
		h := quickTest(t).withWarmRestarts()
		h.write("train.py", "import faults, stepwatch\nstepwatch.beat()\nfaults.crash_once()")
		j := h.run(0, splitArgs(warmFlags, "bash", "-c", "python train.py; exit $?")...)
		matches(t, j.stderr.String(), `no standby for a warm restart: the command bash is not a Python .* with exec`)
		matches(t, h.wantStarts("cold cold"), `2: cold start: the command bash is not`)
	})
	t.Run("when Slurm's limit leaves too little memory", func(t *testing.T) {
		h := quickTest(t).withWarmRestarts().withEnv("SLURM_MEM_PER_NODE=250")
		h.write("train.py", "import faults, stepwatch\nx = b'x' * (100 << 20)\nstepwatch.beat()\nfaults.crash_once()")
		h.run(0, splitArgs(warmFlags, "python", "train.py")...)
		matches(t, h.wantStarts("cold cold"), `the job has 1\d\d MiB of memory left, .* only with 2\d\d MiB`)
	})
}

func TestEditOfTheScriptTakesEffectInAWarmAttempt(t *testing.T) {
	h := quickTest(t)
	j, _ := h.startJobWithStandby("")
	h.write("train.py", "print('an edited script')\n"+libraryUserScript)
	h.write("faults.py", faultsModule+"\nprint('an edited module')")
	h.restartAndFinish(j, 1)
	matches(t, j.stdout.String(), `an edited script\nan edited module\nattempt 2`)
	h.wantStarts("cold warm")
	equal(t, "whether stepwatch has warned", strings.Contains(j.stderr.String(), "warning"), false)
	matches(t, h.run(0, "report", "run").stdout.String(), `standby +the standby .* is ready`, `attempt 2: started warm`)
}

// Here the steps come from the output, so the process itself does not know that the attempt has made steps.
func TestWarmAttemptThatHasSteppedIsNeverGivenUp(t *testing.T) {
	h := quickTest(t).withWarmRestarts()
	h.install("library", "import os\nVALUE = os.getenv('MODE')")
	h.write("train.py", `
import faults, os
if faults.attempt == 2:
    print("step 1", flush=True)
    faults.wait_until(lambda: os.path.exists(os.environ["STEPWATCH_IMPORTS"] + ".stepped"))
    os.environ["MODE"] = "late"
import library
print("step", 2 * faults.attempt, "has", library.VALUE, flush=True)
faults.crash_when_told()`)
	j := h.start(splitArgs(warmFlags+` --progress-regex step.(\d+)`, "python", "train.py")...)
	h.awaitStandby(1)
	h.write("crash-1", "")
	j.awaitOutput(`step 4 has late`)
	h.restartAndFinish(j, 2)
	matches(t, j.stderr.String(), `in attempt 2, library was imported again, because the variable MODE has changed`)
	h.wantStarts("cold warm cold")
}

func TestRanksThatHaveStartedColdGetANewStandby(t *testing.T) {
	h := quickTest(t).withWarmRestarts()
	h.install("library", "VALUE = open('settings').read()")
	h.write("settings", "one setting")
	h.write("train.py", libraryUserScript)
	const launcher = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'train.py']))"
	j := h.start(splitArgs(warmFlags, "python", "-c", launcher)...)
	h.awaitStandby(1)
	h.write("settings", "another setting")
	h.write("crash-1", "")
	j.awaitOutput(`in attempt 2, a child process started cold, because .*settings, which has changed`)
	h.write("crash-2", "")
	h.awaitStandby(2)
	h.restartAndFinish(j, 3)
	matches(t, j.stdout.String(), `attempt 2 has another setting`, `attempt 4 has another setting`)
	equal(t, "whether attempt 4 has a note", strings.Contains(h.wantStarts("cold warm cold warm"), "4: "), false)
}

// The standby keeps out of the job's signals and out of its diagnosis, and a warm attempt is ended like any other.
func TestWarmAttemptIsSupervisedAsBefore(t *testing.T) {
	t.Parallel()
	startWarm := func(t *testing.T) (h *home, j *job, standby, command proc.Process) {
		h = quickTest(t)
		j, standby = h.startJobWithStandby("")
		const handlesUSR1 = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: print('USR1', flush=True))\n"
		h.write("train.py", handlesUSR1+libraryUserScript)
		standby.Signal(syscall.SIGUSR1)
		h.write("crash-1", "")
		h.awaitFirstStep(2)
		h.wantStarts("cold warm")
		command, err := proc.Find(h.warmRun().Attempts[1].PID)
		must(t, err)
		return h, j, standby, command
	}
	awaitEnd := func(t *testing.T, processes ...proc.Process) {
		for _, p := range processes {
			eventually(t, "the end of "+p.Name, func() bool {
				state := processState(p.PID)
				return state == "" || state == "Z"
			})
		}
	}
	t.Run("signals", func(t *testing.T) {
		h, j, standby, _ := startWarm(t)
		eventually(t, "the status", func() bool {
			return decodeStdout[record.Status](h.run(0, "status", "--json", "run")).Standby == record.StandbyReady
		})
		dump := decodeStdout[record.Incident](h.run(0, "dump", "--json", "run"))
		equal(t, "the number of processes in a dump", len(dump.Processes), 1)
		j.signal(syscall.SIGUSR1)
		j.awaitOutput(`USR1\n`)
		j.signalGroup(syscall.SIGINT)
		j.wantExit(128 + int(syscall.SIGINT))
		matches(t, j.stderr.String(), `KeyboardInterrupt`)
		awaitEnd(t, standby)
	})
	t.Run("a killed stepwatch", func(t *testing.T) {
		_, j, standby, command := startWarm(t)
		j.signal(syscall.SIGKILL)
		awaitEnd(t, standby, command)
	})
	t.Run("a killed standby and a killed keeper", func(t *testing.T) {
		h, j, standby, command := startWarm(t)
		keeper, err := proc.Find(command.Parent)
		must(t, err)
		standby.Signal(syscall.SIGKILL)
		keeper.Signal(syscall.SIGKILL)
		j.awaitOutput(`sw-keeper was killed; the job goes on`)
		h.write("done", "")
		j.wantExit(0)
		h.wantStarts("cold warm")
	})
}

func TestWarmRestartNeedsTheHook(t *testing.T) {
	h := quickTest(t)
	j := h.run(125, "--warm-restart", "--no-inject", "true")
	matches(t, j.stderr.String(), `cannot use --warm-restart with --no-inject`)
}

// Two tasks on each of two nodes share one standby for each node, whether stepwatch stands before srun or after it.
func TestWarmRestartUnderSlurm(t *testing.T) {
	t.Parallel()
	const script = `
import library, os, socket, stepwatch, faults
standby = int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
facts = [socket.gethostname(), standby, os.environ["SLURM_PROCID"], library.importer() != os.getpid()]
stepwatch.beat(faults.attempt)
open(f"tasks-{faults.attempt}", "a").write(" ".join(map(str, facts)) + "\n")
faults.crash_when_told()
`
	for name, command := range map[string]string{
		"inner agents": "stepwatch " + warmFlags + " srun python train.py",
		"peers":        "srun stepwatch " + warmFlags + " python train.py",
	} {
		t.Run(name, func(t *testing.T) {
			h := multiNodeTest(t).withWarmRestarts().withEnv("STEPWATCH_TIMEOUT=120")
			h.install("library", libraryThatKnowsItsImporter)
			h.write("train.py", script)
			// The batch script goes on after stepwatch, so that Slurm's own clearing up hides nothing.
			h.write("job.sh", "#!/bin/bash\n#SBATCH --ntasks-per-node 2\n"+command+`
				while squeue --steps --noheader | grep -qv batch; do sleep 0.1; done
				srun --ntasks 2 --ntasks-per-node 1 ps -eo stat,comm >processes`)
			h.runInSlurm(2, `
				sbatch --nodes 2 --output log job.sh
				tail -F --pid $$ log 2>/dev/null &
				all_stepped() { [ "$(wc -l <tasks-$1)" = 4 ]; }
				# The status gives the step of the job, and the steps of the four ranks.
				all_ready() { [ "$(grep '"standby":"ready"' run/status.json | grep -o '"step":1,' | wc -l)" = 5 ]; }
				await all_ready
				touch crash-1
				await all_stepped 2
				touch crash-2
				await all_stepped 3
				touch done
				drained`).wantExit(0)
			h.wantStarts("cold warm warm")
			standbys := map[string]bool{}
			for line := range strings.Lines(h.read("tasks-3")) {
				facts := strings.Fields(line)
				standbys[facts[0]+" "+facts[1]] = true
				equal(t, "whether task "+facts[2]+" was preloaded", facts[3], "True")
			}
			equal(t, "the number of tasks", strings.Count(h.read("tasks-3"), "\n"), 4)
			equal(t, "the number of standbys", len(standbys), 2)
			matches(t, h.read("processes"), `(?s) ps\n.* ps\n`)
			livingStandby := regexp.MustCompile(`(?m)^[^Z]\S* +sw-standby`)
			equal(t, "the standby that is left", livingStandby.FindString(h.read("processes")), "")
		})
	}
}
