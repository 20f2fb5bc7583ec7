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
	"stepwatch/probes/stacks"
	"stepwatch/report"
)

const (
	remedyInside = "put stepwatch inside the wrapper, directly before the training command"
	remedyPip    = "install stepwatch with pip in the job's environment"
	remedyArgs   = `give only the part of the command that comes before python; a script must end in exec "$@"`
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
		message := report.Quote(script) + " was not run, because it runs commands of its own instead of its arguments"
		return []Result{failure("job", message, remedyArgs)}
	}
	trial, err := startTrial(withJob(w.Command, w.Python, tinyJobArgument()))
	if err != nil {
		return []Result{failure("job", err.Error(), "stepwatch needs /proc, and a TMPDIR that it can write")}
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
	heardFrom := max(len(seen.reports), len(seen.beating), len(seen.processes))
	switch {
	case heardFrom == seen.tasks():
		return success("job", "it starts: "+w.String())
	case seen.started():
		problem := fmt.Sprintf("has started only %d of its %d tasks", heardFrom, seen.tasks())
		return failed(problem, "check that all nodes have the image and the Python, and try again")
	case seen.otherJobStepped:
		return failed("has started a training of its own, and was ended", remedyArgs)
	case seen.exitCode == nil:
		return failed("has not started the job within "+report.Duration(w.StartTimeout),
			`for a long queue or a large image, raise --timeout; a script must end in exec "$@"`)
	case *seen.exitCode == 0:
		return failed("has ended without running the job", remedyArgs+", and a container must stay in the foreground")
	case *seen.exitCode == notExecutable || *seen.exitCode == notFound:
		return failed("names a program that is missing or cannot run",
			"correct the command; if Python has another name or path there, give that with --python")
	}
	return failed(fmt.Sprintf("has failed with exit code %d", *seen.exitCode),
		"make the command work without stepwatch, with python3 -c pass at its end")
}

func (w Wrapper) hasInnerStepwatch() bool {
	return slices.ContainsFunc(w.Command, func(word string) bool { return filepath.Base(word) == "stepwatch" })
}

// remedyForIsolation is the remedy for a wrapper that cuts the job off from the stepwatch outside.
func (w Wrapper) remedyForIsolation() string {
	switch {
	case w.hasInnerStepwatch():
		return "the inner stepwatch watches the job; to check that one, run `stepwatch doctor` inside the wrapper"
	case launcher.ContainerClientOf(w.Command) != "":
		return launcher.RemedyForContainerClient
	}
	return remedyInside
}

// worstHookState returns 0 if no task has told of its hook.
func worstHookState(seen observation) hookState {
	var worst hookState
	for _, report := range seen.reports {
		worst = max(worst, report.Hook)
	}
	for _, rank := range seen.beating {
		worst = max(worst, hookState(*rank.Step))
	}
	return worst
}

func (w Wrapper) hookResult(seen observation) Result {
	state := worstHookState(seen)
	switch {
	case state == hookLoaded:
		return success("hook", "it loads")
	case state == hookOldPython:
		return failure("hook", "the job's Python is older than 3.9",
			"use a newer Python, or rely on the steps in the output")
	case state == 0:
		return failure("hook", "unknown: neither output nor a heartbeat has arrived", w.remedyForIsolation())
	case seen.tasksWithSocket(socketMissing) > 0:
		return failure("hook", "the environment does not reach the job", w.remedyForIsolation())
	case seen.tasksWithSocket(socketUnreachable) > 0:
		return failure("hook", "the job cannot reach stepwatch's folder", w.remedyForIsolation())
	case state == hookNoSite:
		return failure("hook", "Python runs with -S", "leave -S out, or call stepwatch.beat() in the script")
	case state == hookIgnoresEnvironment:
		return failure("hook", "Python runs with -I or -E, and so ignores PYTHONPATH", remedyPip)
	case state == hookPathReplaced:
		return failure("hook", "PYTHONPATH has been replaced",
			remedyPip+", or keep the old value: PYTHONPATH=src:$PYTHONPATH")
	}
	return failure("hook", "it is on PYTHONPATH, but is hidden by another sitecustomize or cannot be read",
		remedyPip+", or put $PYTHONPATH first in the assignment")
}

func (w Wrapper) heartbeatResult(seen observation) Result {
	const check = "heartbeats"
	var nodes []string
	for _, rank := range seen.beating {
		nodes = append(nodes, rank.Node)
	}
	slices.Sort(nodes)
	sources := counted(len(seen.beating), "rank") + " on " + counted(len(slices.Compact(nodes)), "node")

	var message string
	switch {
	case len(seen.beating) == seen.tasks():
		return success(check, "they arrive from "+sources)
	case len(seen.beating) > 0:
		message = fmt.Sprintf("they arrive from only %s, of %d tasks", sources, seen.tasks())
	case seen.tasksWithSocket(socketConnected) == seen.tasks() && w.hasInnerStepwatch():
		return success(check, "they go to the stepwatch inside the wrapper")
	default:
		message = "none arrives"
	}
	if seen.tasksWithSocket(socketMissing) > 0 {
		message += ": STEPWATCH_SOCKET is missing from the job's environment"
	} else if seen.tasksWithSocket(socketUnreachable) > 0 {
		message += ": the job cannot connect to STEPWATCH_SOCKET"
	}
	return failure(check, message, w.remedyForIsolation())
}

func hasPythonStack(process stacks.Process) bool {
	isTinyJob := func(frame stacks.Frame) bool { return frame.Function == pythonFunction }
	return slices.ContainsFunc(process.MainThread().Frames, isTinyJob)
}

// whyOutOfSight returns "" if stepwatch has found the processes of all tasks.
func whyOutOfSight(seen observation) string {
	// The dump of a large job has only some of the ranks. A rank whose heartbeat arrives on many nodes has an agent.
	const maxTasksInWholeDump = 16
	isLargeJob := seen.tasks() > maxTasksInWholeDump && len(seen.beating) == seen.tasks()
	switch {
	case len(seen.processes) == 0:
		return "the job runs outside stepwatch's process tree"
	case len(seen.processes) < seen.tasks() && !isLargeJob:
		const message = "%d of the %d tasks run outside stepwatch's process tree"
		return fmt.Sprintf(message, seen.tasks()-len(seen.processes), seen.tasks())
	}
	return ""
}

func (w Wrapper) stacksResult(seen observation) Result {
	if reason := whyOutOfSight(seen); reason != "" {
		return failure("stacks", "they cannot be read: "+reason, w.remedyForIsolation())
	}
	for _, process := range seen.processes {
		switch {
		case hasPythonStack(process):
		case process.Problem != "":
			return failure("stacks", process.Problem, remedyPtrace)
		default:
			return failure("stacks", "only native ones can be read",
				"diagnoses will be coarser; use CPython 3.9 or later")
		}
	}
	return success("stacks", strings.TrimSpace("those of Python "+seen.processes[0].Python)+" can be read")
}

func (w Wrapper) killResult(seen observation) Result {
	if reason := whyOutOfSight(seen); reason != "" {
		return failure("kill", "a hung job would not be ended: "+reason, w.remedyForIsolation())
	}
	if seen.killProblem != "" {
		return failure("kill", seen.killProblem, "run the job as your own user; or "+remedyInside)
	}
	return success("kill", "the job's processes can be ended")
}

// warningResult passes on a warning of the run. Such a warning ends in its remedy, if it has one.
func warningResult(warning string) Result {
	if cut := strings.LastIndex(warning, "; "); cut >= 0 {
		return failure("warning", warning[:cut], warning[cut+len("; "):])
	}
	return failure("warning", warning, "a real run gives this warning too, and goes on")
}

func counted(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}
