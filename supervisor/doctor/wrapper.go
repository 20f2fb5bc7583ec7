package doctor

// This file is "stepwatch doctor -- COMMAND". It turns what a trial has seen into results.

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/secret"
	"stepwatch/launcher"
	"stepwatch/report"
)

const (
	remedyInside    = "put stepwatch inside the wrapper, directly before the training command"
	remedyPip       = "install stepwatch with pip in the job's environment"
	remedyArguments = `give doctor only the part of your command before python; a wrapper script must end in exec "$@"`
)

// Wrapper is a user's command through which the tiny job is tried.
type Wrapper struct {
	// Command may end in the training, which is then left out.
	Command []string
	// Python is the interpreter that the user has named, or empty.
	Python string
	// StartTimeout is how long the command may take to start the job. 0 allows any time.
	StartTimeout time.Duration
}

// String returns the command that is tried, without its secrets.
func (w Wrapper) String() string {
	return report.Quote(secret.ForThisProcess().RedactCommand(withJob(w.Command, w.Python, "TINY_JOB"))...)
}

// Examine tries the wrapper. If ctx ends, Examine cleans up, and its results mean nothing.
func (w Wrapper) Examine(ctx context.Context) []Result {
	secret.ForThisProcess().LearnCommand(w.Command)
	if script := findTrainingScript(w.Command); script != "" {
		message := report.Quote(script) + " was not run, because it ignores its arguments and could start your training"
		return []Result{failure("job", message, remedyArguments)}
	}
	trial, err := startTrial(withJob(w.Command, w.Python, tinyJobArgument()))
	if err != nil {
		return []Result{failure("job", err.Error(), "check that /proc is mounted and that TMPDIR is writable")}
	}
	trial.watch(ctx, w.StartTimeout)
	return w.results(trial.finish())
}

func (w Wrapper) results(seen observation) []Result {
	results := []Result{w.jobResult(seen)}
	if seen.started() {
		results = append(results, w.hookResult(seen), w.heartbeatResult(seen), w.stacksResult(seen), w.killResult(seen))
	}
	for _, warning := range seen.warnings {
		results = append(results, warningResult(warning))
	}
	return results
}

func (w Wrapper) jobResult(seen observation) Result {
	failed := func(problem, remedy string) Result {
		message := w.String() + " " + problem
		if len(seen.lastOutput) > 0 {
			message += "; its last output:\n" + secret.Redact(strings.Join(seen.lastOutput, "\n"))
		}
		return failure("job", message, remedy)
	}
	const notExecutable, notFound = 126, 127
	switch {
	case seen.startedTasks() == seen.expectedTasks():
		return success("job", "it starts: "+w.String())
	case seen.started():
		problem := fmt.Sprintf("has started only %d of its %d tasks", seen.startedTasks(), seen.expectedTasks())
		return failed(problem, "check that the same Python, and any image, exists on all nodes")
	case seen.otherJobStepped:
		return failed("has started a training of its own, and was ended", remedyArguments)
	case seen.exitCode == nil:
		return failed("has not started the job within "+report.Duration(w.StartTimeout),
			`if the queue is long or the image is large, raise --timeout; a wrapper script must end in exec "$@"`)
	case *seen.exitCode == 0:
		return failed("has ended without running the job",
			remedyArguments+", and a container must run in the foreground")
	case *seen.exitCode == notExecutable || *seen.exitCode == notFound:
		return failed("names a program that is missing or cannot run",
			"correct the command; if the job's Python has another name or path, pass --python PATH")
	}
	return failed(fmt.Sprintf("has failed with exit code %d", *seen.exitCode),
		"first get the command to work without stepwatch, with `python3 -c pass` in place of your training")
}

func (w Wrapper) hasInnerStepwatch() bool {
	return slices.ContainsFunc(w.Command, func(word string) bool { return filepath.Base(word) == "stepwatch" })
}

// remedyForIsolation is the remedy for a wrapper that cuts the job off from the stepwatch outside.
func (w Wrapper) remedyForIsolation() string {
	switch {
	case w.hasInnerStepwatch():
		return "the inner stepwatch watches the job; to check it, run `stepwatch doctor` inside the wrapper"
	case launcher.ContainerClientOf(w.Command) != "":
		return launcher.RemedyForContainerClient
	}
	return remedyInside
}

// worstHookState returns 0 if no task has reported the state of its hook.
func worstHookState(seen observation) hookState {
	var worst hookState
	for _, report := range seen.reports {
		worst = max(worst, report.Hook)
	}
	for _, rank := range seen.heartbeats {
		worst = max(worst, hookState(*rank.Step))
	}
	return worst
}

func (w Wrapper) hookResult(seen observation) Result {
	state := worstHookState(seen)
	switch {
	case state == hookLoaded:
		return success("hook", "the hook that counts your steps loads")
	case state == hookOldPython:
		return failure("hook", "the job's Python is older than 3.9",
			"use a newer Python, or print your step numbers so that stepwatch can read them from the output")
	case state == 0:
		return failure("hook", "doctor cannot tell, since the job has sent neither output nor a heartbeat",
			w.remedyForIsolation())
	case seen.tasksWithSocket(socketMissing) > 0:
		return failure("hook", "stepwatch's environment variables do not reach the job", w.remedyForIsolation())
	case seen.tasksWithSocket(socketUnreachable) > 0:
		return failure("hook", "the job cannot reach the folder that holds stepwatch's hook and socket",
			w.remedyForIsolation())
	case state == hookNoSite:
		return failure("hook", "Python runs with -S, and so does not load the hook", remedyNoSite)
	case state == hookIgnoresEnvironment:
		return failure("hook", "Python runs with -I or -E, and so ignores PYTHONPATH", remedyPip)
	case state == hookPathReplaced:
		return failure("hook", "PYTHONPATH has been replaced",
			remedyPip+", or keep the old value: PYTHONPATH=src:$PYTHONPATH")
	}
	return failure("hook", "the hook is on PYTHONPATH, but another sitecustomize hides it, or it cannot be read",
		remedyPip+", or put the old value first: PYTHONPATH=$PYTHONPATH:src")
}

func (w Wrapper) heartbeatResult(seen observation) Result {
	const check = "heartbeats"
	var nodes []string
	for _, rank := range seen.heartbeats {
		nodes = append(nodes, rank.Node)
	}
	slices.Sort(nodes)
	sources := counted(len(seen.heartbeats), "rank") + " on " + counted(len(slices.Compact(nodes)), "node")

	var message string
	switch {
	case len(seen.heartbeats) == seen.expectedTasks():
		return success(check, "they arrive from "+sources)
	case len(seen.heartbeats) > 0:
		message = fmt.Sprintf("they arrive from only %s, but the job has %d tasks", sources, seen.expectedTasks())
	case seen.tasksWithSocket(socketConnected) == seen.expectedTasks() && w.hasInnerStepwatch():
		return success(check, "they go to the stepwatch inside the wrapper")
	default:
		message = "no heartbeat reaches stepwatch"
	}
	if seen.tasksWithSocket(socketMissing) > 0 {
		message += ": STEPWATCH_SOCKET is missing from the job's environment"
	} else if seen.tasksWithSocket(socketUnreachable) > 0 {
		message += ": the job cannot connect to STEPWATCH_SOCKET"
	}
	return failure(check, message, w.remedyForIsolation())
}

// whyOutOfSight returns "" if stepwatch has found the processes of all tasks.
func whyOutOfSight(seen observation) string {
	// The dump of a large job lists only some of the ranks. There the heartbeats show that every task is watched.
	const maxTasksInWholeDump = 16
	isLargeJob := seen.expectedTasks() > maxTasksInWholeDump && len(seen.heartbeats) == seen.expectedTasks()
	switch {
	case len(seen.processes) == 0:
		return "the job runs outside stepwatch's process tree"
	case len(seen.processes) < seen.expectedTasks() && !isLargeJob:
		const message = "%d of the %d tasks run outside stepwatch's process tree"
		return fmt.Sprintf(message, seen.expectedTasks()-len(seen.processes), seen.expectedTasks())
	}
	return ""
}

func (w Wrapper) stacksResult(seen observation) Result {
	if reason := whyOutOfSight(seen); reason != "" {
		return failure("stacks", "stepwatch cannot read them: "+reason, w.remedyForIsolation())
	}
	for _, process := range seen.processes {
		switch {
		case hasPythonStack(process):
		case process.Problem != "":
			return failure("stacks", process.Problem, remedyPtrace)
		default:
			return failure("stacks", "stepwatch can read native stacks, but no Python stacks",
				"use CPython 3.9 or later; until then, diagnoses are less precise")
		}
	}
	return success("stacks", strings.TrimSpace("those of Python "+seen.processes[0].Python)+" can be read")
}

func (w Wrapper) killResult(seen observation) Result {
	if reason := whyOutOfSight(seen); reason != "" {
		return failure("kill", "a hung job would not be ended: "+reason, w.remedyForIsolation())
	}
	if seen.killProblem != "" {
		return failure("kill", seen.killProblem, "run the job as your own user, or "+remedyInside)
	}
	return success("kill", "the job's processes can be ended")
}

// warningResult passes on a warning of the run. Such a warning ends in its remedy, if it has one.
func warningResult(warning string) Result {
	if cut := strings.LastIndex(warning, "; "); cut >= 0 {
		return failure("warning", warning[:cut], warning[cut+len("; "):])
	}
	return failure("warning", warning, "a real run prints the same warning, but does not stop because of it")
}
