package doctor

// This file has the test job of a plain "stepwatch doctor". A user's command gets the tiny job in tinyjob.go instead.

import (
	"context"
	"os"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/output"
)

// The test job tells how far it has got by the step number of its only heartbeat. The scripts below use these numbers.
const (
	stepNoHeartbeat  = 0
	stepHookLoaded   = 1
	stepHookMissing  = 2
	stepPythonFailed = 3
)

// pythonScript sends the heartbeat, and then waits inside pythonFunction for its stack to be read. The tiny job
// waits in a function of the same name.
const (
	pythonFunction = "wait_for_doctor"
	pythonScript   = `import sys, time, stepwatch
def wait_for_doctor():
    stepwatch.beat(1 if "_stepwatch_imports" in sys.modules else 2)
    time.sleep(60)
wait_for_doctor()`
)

// shellScript runs the Python script $1 in the interpreter $0. If that fails, stepwatch itself, which is $2, sends the
// heartbeat, and the job stays alive so that native stacks can still be read.
const shellScript = `"$0" -c "$1" 2>/dev/null || { "$2" beat --step 3 && exec sleep 60; }`

const (
	remedyPtrace = "allow ptrace, for which a container needs CAP_SYS_PTRACE; until then, diagnoses are less precise"
	remedyNoSite = "start Python without -S, or call stepwatch.beat() at each step of your script"
)

// checkTestJob launches a small job in the same way as a user's job, and checks that its stacks can be read and that
// the hook loads.
func checkTestJob(ctx context.Context, python string) []Result {
	config := node.Config{
		Rules:       diagnose.NewRules(),
		Inject:      true,
		Restarts:    true,
		KillAfter:   time.Second,
		ReapTimeout: time.Second,
		Warn:        func(error) {},
	}
	config.Stdout, config.Stderr = output.Sinks(1, 2)
	self, _ := os.Executable()
	job, _, err := node.New(config).Launch(1, []string{"/bin/sh", "-c", shellScript, python, pythonScript, self})
	if err != nil {
		return []Result{failure("job", err.Error(), "check that /proc is mounted and that /bin/sh exists")}
	}
	defer job.Close()
	defer job.Kill(false)

	const pollInterval = 20 * time.Millisecond
	deadline := time.Now().Add(checkTimeout)
	step := int64(stepNoHeartbeat)
	for step == stepNoHeartbeat && time.Now().Before(deadline) {
		for _, event := range job.Poll().Events {
			step = event.Step
		}
		// The pause after the heartbeat also lets the job reach its sleep before the stacks are read.
		time.Sleep(pollInterval)
	}
	return []Result{stacksResult(job.Snapshot(ctx, false).Processes), hookResult(step, python)}
}

func hookResult(step int64, python string) Result {
	switch step {
	case stepHookLoaded:
		return success("hook", "the hook that counts your steps loads in "+python)
	case stepHookMissing:
		return failure("hook", python+" does not load the hook that counts your steps",
			remedyNoSite)
	case stepPythonFailed:
		return failure("hook", python+" is missing, is older than 3.9, or ignores PYTHONPATH",
			"activate your training's environment, or pass --python PATH; only a Python job needs the hook")
	}
	return failure("hook", "a test job could not report its steps to stepwatch",
		"make /dev/shm or /tmp writable, or set TMPDIR to a local folder that you can write to")
}

// stacksResult says which kinds of stacks could be read from the test job's rank.
func stacksResult(processes []stacks.Process) Result {
	result := failure("stacks", "stepwatch cannot read the stacks of a test job", remedyPtrace)
	for _, process := range processes {
		switch {
		case process.Rank == launcher.NoRank:
		case process.Problem != "":
			result.Message = process.Problem
		case hasPythonStack(process):
			result = success("stacks", "stepwatch can read native stacks and those of Python "+process.Python)
		case len(process.MainThread().Frames) > 0:
			result = success("stacks", "stepwatch can read native stacks, but has found no Python stack")
		}
	}
	return result
}

// hasPythonStack reports whether a process's stack shows the function in which doctor's jobs wait.
func hasPythonStack(process stacks.Process) bool {
	isWaitingFunction := func(frame stacks.Frame) bool { return frame.Function == pythonFunction }
	return slices.ContainsFunc(process.MainThread().Frames, isWaitingFunction)
}
