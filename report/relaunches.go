package report

// This file splits attempts at the launcher's own restarts, which lose time just as stepwatch's restarts do.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"stepwatch/record"
)

// attemptPart is the part of an attempt between two relaunches. An attempt without relaunches has one part.
type attemptPart struct {
	record.Attempt
	// endsInRelaunch means that the launcher has replaced these ranks. The part then ends with its last step.
	endsInRelaunch bool
}

// partsOf lists the parts of some attempts, in order.
func partsOf(attempts ...record.Attempt) []attemptPart {
	var parts []attemptPart
	for _, attempt := range attempts {
		rest := attempt
		for _, relaunch := range attempt.Relaunches {
			var replaced record.Attempt
			replaced, rest = splitAt(rest, relaunch)
			parts = append(parts, attemptPart{Attempt: replaced, endsInRelaunch: true})
		}
		parts = append(parts, attemptPart{Attempt: rest})
	}
	return parts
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

// attemptNote is a line about an attempt, in the text and on the page.
type attemptNote struct {
	Label, Text string
}

// notesOnParts returns a note for the steps that each part of an attempt has done again, and one for each relaunch.
func notesOnParts(attempt record.Attempt) []attemptNote {
	var notes []attemptNote
	for _, part := range partsOf(attempt) {
		if steps := stepsDoneAgain(part.Attempt); steps > 0 {
			text := fmt.Sprintf("%s, after resuming from step %d", formatSteps(steps), max(*part.Origin, 0))
			notes = append(notes, attemptNote{Label: "again", Text: text})
		}
		if part.endsInRelaunch && part.LastStep != nil {
			const format = "the launcher has restarted its ranks; their last step was %d, at %s"
			text := fmt.Sprintf(format, *part.LastStep, formatTimeOfDay(part.LastStepAt))
			notes = append(notes, attemptNote{Label: "relaunch", Text: text})
		}
	}
	return notes
}
