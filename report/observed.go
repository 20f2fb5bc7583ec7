package report

// This file tells what has become of a stall that stepwatch has only reported, as it does under --observe.

import (
	"fmt"
	"slices"

	"stepwatch/record"
)

// hasRecoveredAfter reports whether the job has made a step, or has finished well, after an incident in the same
// attempt.
func hasRecoveredAfter(run *record.Run, incident record.Incident) bool {
	return slices.ContainsFunc(run.Attempts, func(attempt record.Attempt) bool {
		hasFinished := attempt.ExitCode != nil && *attempt.ExitCode == 0 && run.State == record.Finished
		return attempt.Number == incident.Attempt && (attempt.LastStepAt.After(incident.Time) || hasFinished)
	})
}

// notesOnObservedStalls answers the question of a first night under --observe: would a kill have been right?
func notesOnObservedStalls(run *record.Run, attempt record.Attempt) []attemptNote {
	var notes []attemptNote
	for _, incident := range run.Incidents {
		if incident.Attempt != attempt.Number || !incident.IsObservedStall() || incident.StepsUnknown {
			continue
		}
		format := "the job has made no step since the stall at %s"
		if hasRecoveredAfter(run, incident) {
			format = "the job went on by itself after the stall at %s, so a kill would have ended a healthy job"
		}
		notes = append(notes, attemptNote{Label: "observed", Text: fmt.Sprintf(format, formatTimeOfDay(incident.Time))})
	}
	return notes
}
