package report

// This file marks the periods in which a run's steps came slowly.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"stepwatch/record"
)

// slowdownEnd returns when a slowdown has ended, or else how far the record of its attempt goes.
func slowdownEnd(run *record.Run, attempt record.Attempt, slowdown record.Slowdown) time.Time {
	return cmp.Or(slowdown.Ended, attempt.Ended, lastRecordedTime(run))
}

func describeSlowdown(run *record.Run, attempt record.Attempt, slowdown record.Slowdown) string {
	length := "for " + Duration(slowdownEnd(run, attempt, slowdown).Sub(slowdown.Started))
	if slowdown.Ended.IsZero() && run.IsActive() && attempt.Ended.IsZero() {
		length += " so far"
	}
	return fmt.Sprintf("from %s, %s: %s", formatTimeOfDay(slowdown.Started), length, slowdown.Summary)
}

// notesOnAttempt returns the lines that follow an attempt, in the text and on the page.
func notesOnAttempt(run *record.Run, attempt record.Attempt) []attemptNote {
	notes := append(notesOnParts(attempt), notesOnObservedStalls(run, attempt)...)
	for _, slowdown := range attempt.Slowdowns {
		notes = append(notes, attemptNote{Label: "slowdown", Text: describeSlowdown(run, attempt, slowdown)})
	}
	return notes
}

// noticesToShow leaves out the warning of a slowdown, if the note on that slowdown says the same.
func noticesToShow(run *record.Run) []record.Event {
	return slices.DeleteFunc(slices.Clone(run.Notices), func(notice record.Event) bool {
		hasNote := func(a record.Attempt) bool { return a.Number == notice.Attempt && len(a.Slowdowns) > 0 }
		return notice.Warning == record.WarningSlowdown && slices.ContainsFunc(run.Attempts, hasNote)
	})
}
