package report

// This file splits attempts at the launcher's own restarts, which lose time just as stepwatch's restarts do.

import (
	"cmp"
	"slices"
	"time"

	"stepwatch/record"
)

// launch is the life of one set of ranks, described as if it were an attempt. An attempt without relaunches is one
// launch.
type launch struct {
	record.Attempt
	// isReplaced means that the launcher has replaced these ranks. The launch then ends with its last step.
	isReplaced bool
}

// launchesOf lists the launches of some attempts, in order.
func launchesOf(attempts ...record.Attempt) []launch {
	var launches []launch
	for _, attempt := range attempts {
		rest := attempt
		for _, relaunch := range attempt.Relaunches {
			var replaced record.Attempt
			replaced, rest = splitAt(rest, relaunch)
			launches = append(launches, launch{Attempt: replaced, isReplaced: true})
		}
		launches = append(launches, launch{Attempt: rest})
	}
	return launches
}

// splitAt returns the parts of an attempt before and after a relaunch.
func splitAt(attempt record.Attempt, relaunch record.Relaunch) (before, after record.Attempt) {
	cut := slices.IndexFunc(attempt.Steps, func(mark record.StepAt) bool { return !mark.Time.Before(relaunch.Time) })
	if cut < 0 {
		cut = len(attempt.Steps)
	}
	before = withSteps(attempt, attempt.Steps[:cut])
	before.Ended = cmp.Or(before.LastStepAt, relaunch.Time)
	before.Rescue = relaunch.Rescue

	after = withSteps(attempt, attempt.Steps[cut:])
	after.Started = before.Ended
	after.Origin = relaunch.Origin
	if before.LastStep != nil && (after.EarlierBestStep == nil || *before.LastStep > *after.EarlierBestStep) {
		after.EarlierBestStep = before.LastStep
	}
	return before, after
}

// withSteps returns a copy of an attempt that has made only the given steps.
func withSteps(attempt record.Attempt, steps []record.StepAt) record.Attempt {
	attempt.Steps = steps
	attempt.FirstStep = time.Time{}
	attempt.LastStepAt = time.Time{}
	attempt.LastStep = nil
	if len(steps) > 0 {
		last := steps[len(steps)-1]
		attempt.FirstStep = steps[0].Time
		attempt.LastStepAt = last.Time
		attempt.LastStep = &last.Step
	}
	return attempt
}
