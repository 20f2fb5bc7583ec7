package e2e

// These tests run jobs of which stepwatch cannot see everything.

import (
	"os"
	"strings"
	"testing"

	"stepwatch/record"
)

// unseenTest begins a test whose jobs can import a stand-in for PyTorch.
func unseenTest(t *testing.T) *home {
	t.Helper()
	h := quickTest(t)
	h.copyTestdata("unseen")
	return h
}

// awaitNotice is Python code that waits until stepwatch has noticed that the current attempt's steps are unknown.
const awaitNotice = `
import json, os, subprocess
def is_noticed():
    status = json.loads(subprocess.run(["stepwatch", "status", "--json"], capture_output=True).stdout or "{}")
    return status.get("step_source") == "unknown" and status["attempt"] == int(os.environ["STEPWATCH_ATTEMPT"])
while not is_noticed():
    pass
`

func TestTrainingWithoutTheHookHangsAndCrashes(t *testing.T) {
	h := slowTest(t).withOlderTorch()
	h.copyTestdata("faulty_training.py")
	h.write("job.sh", "export PYTHONPATH=.\n"+strings.Join(torchrun(2, "faulty_training.py"), " "))
	j := h.run(0, splitArgs("--timeout 4 --startup-timeout 1h --backoff 0 bash job.sh")...)
	h.wantRunSummary("3 attempts; rank-stuck [1] restart; crash [1] restart")
	matches(t, j.stderr.String(),
		`loaded PyTorch without stepwatch's hook, because PYTHONPATH has been replaced.*PYTHONPATH=src:\$PYTHONPATH`,
		`no progress for \S+ at an unknown step \(attempt 1\)`,
		`rank 1 failed with OSError: the batch is damaged`)
	equal(t, "the number of warnings", strings.Count(j.stderr.String(), "without stepwatch's hook"), 1)
}

func TestMissingHookIsExplained(t *testing.T) {
	t.Parallel()
	for command, want := range map[string]string{
		"python3 -E job.py":                                   `ignores PYTHONPATH under -I and -E.*with pip`,
		"python3 -uS job.py":                                  `runs with -S.*leave that option out`,
		"env -i /usr/bin/python3 job.py":                      `has cleared its environment.*put stepwatch inside`,
		`sh -c 'PYTHONPATH=${PYTHONPATH:-$0} python3 job.py'`: `has a default for PYTHONPATH.*with pip`,
	} {
		t.Run(command, func(t *testing.T) {
			h := unseenTest(t)
			h.write("job.py", "import torch, sys; sys.stdin.read()")
			j := h.command("bash", "-c", "exec stepwatch "+command)
			stdin := j.openStdin()
			j.start().awaitOutput(`python3 \(pid \d+\) has loaded PyTorch without stepwatch's hook, because .*` + want)
			must(t, stdin.Close())
			j.wantExit(0)
		})
	}
}

func TestDefaultForPythonPathKeepsItsMeaning(t *testing.T) {
	h := quickTest(t)
	h.write("scripts/env.sh", `export PYTHONPATH="${PYTHONPATH:-$PWD/src}"`)
	h.write("scripts/job", "#!/bin/bash\n"+`source "$(dirname "$0")/env.sh"; echo "$PYTHONPATH"`)
	matches(t, h.run(0, "scripts/job").stdout.String(), `/inject:[^:]*:`+h.path("src")+`\n`)
	h.write("scripts/env.sh", `export PYTHONPATH="${PYTHONPATH:-$(dirname "$0")}"`)
	equal(t, "a default that only the shell knows", h.run(0, "scripts/job").stdout.String(), "scripts\n")
	matches(t, h.shell(0, "PYTHONPATH=mine stepwatch scripts/job").stdout.String(), `/inject:.*:mine\n`)
}

func TestUnknownStepsAndTheRestartBudget(t *testing.T) {
	t.Parallel()
	const save = `
os.makedirs(os.path.dirname(path), exist_ok=True)
open(path, "w").write("weights")
`
	for name, c := range map[string]struct {
		script string
		code   int
		want   string
	}{
		"new checkpoints": {
			script: `path = f"out/checkpoint-{attempt}00/model.bin"` + save + `assert attempt == 4`,
			want:   "4 attempts",
		},
		"a rewritten checkpoint": {script: `path = "out/last.pt"` + save + `assert attempt == 4`, want: "4 attempts"},
		"only logs": {
			script: `path = f"out/{attempt}.log"` + save + `assert False`,
			code:   1,
			want:   "2 attempts",
		},
		"a mistake": {script: `misspelt()`, code: 1, want: "1 attempts"},
	} {
		t.Run(name, func(t *testing.T) {
			skipIfShort(t)
			h := unseenTest(t)
			h.write("job.py", "import torch"+awaitNotice+`attempt = int(os.environ["STEPWATCH_ATTEMPT"])`+"\n"+c.script)
			h.run(c.code, splitArgs("--max-restarts 1 --backoff 0 python3 -E job.py")...)
			matches(t, h.runSummary(), "^"+c.want+"; crash")
		})
	}
}

// Both jobs are idle for longer than the timeout. Only the one that has reached its training loop has stalled.
func TestOnlyATrainingLoopEndsTheStartUpOfAJobWithoutTheHook(t *testing.T) {
	h := unseenTest(t)
	h.write("job.py", `
import torch, time
for shard in range(1):
    time.sleep(5)
print("prepared", flush=True)
for batch in range(100):
    time.sleep(600)
    loss.backward()`)
	j := h.run(124, splitArgs("--timeout 2 --startup-timeout 1h --max-restarts 0 python3 -E job.py")...)
	equal(t, "the output", j.stdout.String(), "prepared\n")
	matches(t, h.onlyIncident().Summary, `job.py:7`)
}

// Each job only sleeps, for three timeouts in all. It then polls for ever within one step, which is a hang.
func TestSlowLoopWithoutTheHookIsNotKilledUntilItHangs(t *testing.T) {
	t.Parallel()
	const loop = `
for step in range(1000, 1031):
    load_batch(step)`
	const start = `
import time, torch
def load_batch(step):
    tries = 0
    time.sleep(0.2)
    while step == 1030:
        tries += 1
        time.sleep(0.1)
    if step == 1029:
        print("trained", flush=True)`
	scripts := map[string]string{
		"a module":   start + loop,
		"a function": start + "\ndef main():" + strings.ReplaceAll(loop, "\n", "\n    ") + "\nmain()",
	}
	for _, version := range []string{"3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"} {
		for place, script := range scripts {
			if place == "a function" && version != "3.12" { // Only the globals need an offset of their own.
				continue
			}
			t.Run(version+" in "+place, func(t *testing.T) {
				skipIfShort(t)
				h := unseenTest(t)
				python := needProgram(t, toolsDir+"/python"+version+"/bin/python3")
				h.write("job.py", script)
				const flags = "--timeout 2 --startup-timeout 1h --max-restarts 0"
				j := h.run(124, splitArgs(flags, python, "-E", "job.py")...)
				equal(t, "the output", j.stdout.String(), "trained\n")
			})
		}
	}
}

// An unset variable leaves an empty entry in PYTHONPATH, and Python then imports from the working directory.
func TestEmptyEntryOfPythonPathKeepsItsMeaning(t *testing.T) {
	h := quickTest(t)
	h.write("models.py", "")
	h.write("tools/train.py", "import models, sys; print('_stepwatch_imports' in sys.modules)")
	h.write("job.sh", "export PYTHONPATH=$PYTHONPATH:/opt/lib\npython3 tools/train.py")
	equal(t, "whether the hook is loaded", h.run(0, "bash", "job.sh").stdout.String(), "True\n")
}

func TestRunWithoutStepsIsWarnedOfOnce(t *testing.T) {
	h := quickTest(t)
	j := h.start(splitArgs("--timeout 0.2 --startup-timeout 1h sh -c", "until [ -e go ]; do sleep 0.1; done")...)
	j.awaitOutput(`warning: no step has been seen in 1\S*s: no process has loaded PyTorch.*--progress-regex`)
	eventually(t, "a status", func() bool {
		return strings.Contains(h.run(0, "status").stdout.String(), "steps: none seen so far")
	})
	h.write("go", "")
	j.wantExit(0)
	equal(t, "the number of messages", strings.Count(j.stderr.String(), "stepwatch:"), 1)
}

func TestStatusNamesTheSourceOfSteps(t *testing.T) {
	t.Parallel()
	for step, want := range map[string]string{
		"stepwatch beat":              record.StepsFromBeats,
		`echo "step $((++i)) loss 1"`: record.StepsFromOutput,
	} {
		t.Run(want, func(t *testing.T) {
			h := quickTest(t)
			j := h.start("bash", "-c", "until [ -e go ]; do "+step+"; touch up; sleep 0.1; done")
			eventually(t, "the source "+want, func() bool {
				return strings.Contains(h.shell(0, "stepwatch status --json || true").stdout.String(), `"`+want+`"`)
			})
			h.write("go", "")
			j.wantExit(0)
		})
	}
}

// No Docker engine can run here. The stand-in prints steps as the client of one would, and goes on when told to.
const dockerStandIn = `#!/bin/bash
for step in 1 2 3; do echo "step $step loss 0.$step"; done
read -r
exit 3`

func TestJobUnderDockerIsNeitherKilledNorRestarted(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"docker run --rm image train", "bash job.sh"} {
		t.Run(command, func(t *testing.T) {
			h := quickTest(t)
			h.prependPath(h.path("bin"))
			h.write("bin/docker", dockerStandIn)
			h.write("job.sh", "docker run --rm image train || exit")
			j := h.command(splitArgs("stepwatch --timeout 1 --startup-timeout 1h " + command)...)
			stdin := j.openStdin()
			j.start().awaitOutput(`action +none: stepwatch cannot end the ranks that docker has started`)
			matches(t, h.run(125, "restart").stderr.String(), `cannot end the ranks that docker`)
			must(t, stdin.Close())
			j.wantExit(3)
			matches(t, j.stderr.String(), `entry point: docker run --entrypoint stepwatch`)
			h.wantRunSummary("1 attempts; unknown [] none; crash [] none")
		})
	}
}

// The job trains here before it goes on in a container, or has merely imported a framework.
func TestDockerIsNoticedBehindOtherPrograms(t *testing.T) {
	t.Parallel()
	for _, script := range []string{
		`python3 -c "import stepwatch; stepwatch.beat(1)"; sleep 1; docker run image`,
		`python3 -c "import torch, os; os.system('docker run image')"`,
	} {
		t.Run(script, func(t *testing.T) {
			h := unseenTest(t)
			h.prependPath(h.path("bin")).write("bin/docker", dockerStandIn)
			j := h.command("stepwatch", "--timeout=3", "--startup-timeout=1h", "bash", "-c", script+"; true")
			stdin := j.openStdin()
			j.start().awaitOutput(`action +none: stepwatch cannot end the ranks that docker has started`)
			must(t, stdin.Close())
			j.wantExit(0)
		})
	}
}

// torch.compile starts its workers in this way. The job's own process has the hook, so there is nothing to warn of.
func TestHelperThatGetsTheJobsSysPathIsNoTrainer(t *testing.T) {
	h := unseenTest(t)
	h.write("job.py", `
import os, subprocess, sys, torch
environment = {**os.environ, "PYTHONPATH": ":".join(sys.path)}
subprocess.run([sys.executable, "-c", "import sys, torch; sys.stdin.read()"], env=environment)`)
	j := h.command(splitArgs("stepwatch --timeout 0.6 --startup-timeout 1h python3 job.py")...)
	stdin := j.openStdin()
	j.start().awaitOutput(`no step has been seen.*the hook is loaded`)
	must(t, stdin.Close())
	j.wantExit(0)
}

func TestRanksOnOtherNodesAreWarnedOf(t *testing.T) {
	h := quickTest(t)
	const rank = "RANK=0 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 sh -c 'until [ -e go ]; do stepwatch beat; sleep 0.1; done'"
	j := h.start("sh", "-c", rank)
	j.awaitOutput(`some of the job's ranks are on other nodes.*--nodes`)
	h.write("go", "")
	j.wantExit(0)
}

func TestSrunInAScriptIsWarnedOf(t *testing.T) {
	h := multiNodeTest(t)
	h.write("train.sh", `
		srun bash -c 'until grep -q "have no agents" log; do echo "step $((++i)) loss 1"; sleep 0.2; done'`)
	matches(t, h.sbatch("stepwatch bash train.sh").stdout.String(), `srun \.\.\. stepwatch COMMAND`)
}

func TestEnvironmentManagersAreLookedThrough(t *testing.T) {
	t.Parallel()
	for manager, options := range map[string]string{
		"micromamba": "run --prefix " + toolsDir + "/python3.12",
		"uv":         "run --no-project --offline",
	} {
		t.Run(manager, func(t *testing.T) {
			h := quickTest(t)
			if manager == "micromamba" { // It may be installed where the tests' user cannot read it.
				program, err := os.ReadFile(needProgram(t, manager))
				must(t, err)
				h.prependPath(h.dir).write(manager, string(program))
			}
			h.write("job.py", "import stepwatch, threading\nstepwatch.beat(3)\nthreading.Event().wait()")
			flags := "--timeout 1 --startup-timeout 1h --max-restarts 0 "
			h.run(124, splitArgs(flags+manager+" "+options+" python job.py")...)
			equal(t, "the summary", h.onlyIncident().Summary, "rank 0 is stuck; it is in <module> (job.py:3)")
		})
	}
}
