package report

import (
	"cmp"
	"time"

	"stepwatch/record"
)

// periodKind says what a run was doing in a period. The values are also the names of CSS classes in pages/head.html.
type periodKind string

const (
	starting   periodKind = "start"
	training   periodKind = "train"
	repeating  periodKind = "repeat"
	hanging    periodKind = "hang"
	restarting periodKind = "restart"
)

// period is one stretch of a run's timeline.
type period struct {
	kind    periodKind
	attempt int
	from    time.Time
	to      time.Time
}

func (p period) length() time.Duration { return p.to.Sub(p.from) }

// lastRecordedTime returns the time up to which a run's record goes. The run need not have ended.
func lastRecordedTime(run *record.Run) time.Time {
	last := cmp.Or(run.Ended, run.LastSeen, run.Started)
	for _, attempt := range run.Attempts {
		for _, t := range []time.Time{attempt.Started, attempt.FirstStep, attempt.LastStepAt, attempt.Ended} {
			if t.After(last) {
				last = t
			}
		}
	}
	return last
}

// recordedSeconds returns the length of a run's record. The result is never 0, so it is safe to divide by.
func recordedSeconds(run *record.Run) float64 {
	return max(lastRecordedTime(run).Sub(run.Started).Seconds(), 1e-9)
}

// timeline divides a run into periods. Each start-up but the first counts as restarting, because a failure has made
// it necessary.
func timeline(run *record.Run) []period {
	failures := map[int]record.Incident{} // The key is the number of the attempt whose progress the incident has ended.
	for _, incident := range run.Incidents {
		if incident.Action != record.ActionNone || incident.IsObservedStall() && !hasRecoveredAfter(run, incident) {
			failures[incident.Attempt] = incident
		}
	}

	var periods []period
	parts := partsOf(run.Attempts...)
	for i, part := range parts {
		attempt := part.Attempt
		add := func(kind periodKind, from, to time.Time) {
			if to.After(from) {
				periods = append(periods, period{kind: kind, attempt: attempt.Number, from: from, to: to})
			}
		}
		ended := cmp.Or(attempt.Ended, lastRecordedTime(run))
		healthyUntil := ended
		if failure, failed := failures[attempt.Number]; failed && !part.endsInRelaunch {
			healthyUntil = lastProgress(attempt, failure)
		} else if since, wasIdle := idleAtEndSince(run, attempt); wasIdle && !part.endsInRelaunch {
			healthyUntil = since
		}
		trainingFrom := cmp.Or(attempt.FirstStep, healthyUntil)
		if healthyUntil.Before(trainingFrom) {
			healthyUntil = trainingFrom
		}

		// An attempt that neither steps nor fails may be working without heartbeats, so its time is not called lost.
		healthyWithoutSteps := attempt.FirstStep.IsZero() && healthyUntil.Equal(ended)
		if i == 0 || healthyWithoutSteps {
			add(starting, attempt.Started, trainingFrom)
		} else {
			add(restarting, attempt.Started, trainingFrom)
		}
		newStepsFrom := trainingFrom
		if steps := stepsDoneAgain(attempt); steps > 0 {
			newStepsFrom = timeOfStep(attempt, *attempt.Origin+steps)
		}
		if healthyUntil.Before(newStepsFrom) {
			newStepsFrom = healthyUntil
		}
		add(repeating, trainingFrom, newStepsFrom)
		add(training, newStepsFrom, healthyUntil)
		add(hanging, healthyUntil, ended)
		if i+1 < len(parts) {
			add(restarting, ended, parts[i+1].Started)
		}
	}
	return periods
}

// idleAtEndSince returns when an attempt made its last progress, if the attempt was idle when it was told to end.
func idleAtEndSince(run *record.Run, attempt record.Attempt) (since time.Time, wasIdle bool) {
	for _, notice := range run.Notices {
		if notice.Attempt == attempt.Number && notice.QuietSeconds > 0 && !attempt.LastStepAt.After(notice.Time) {
			return notice.Time.Add(-fromSeconds(notice.QuietSeconds)), true
		}
	}
	return time.Time{}, false
}

// lastProgress returns when a failed attempt made its last progress. That time can be later than the last step,
// because an evaluation after the last step is progress too.
func lastProgress(attempt record.Attempt, failure record.Incident) time.Time {
	if failure.QuietSeconds > 0 && !attempt.FirstStep.IsZero() {
		return failure.Time.Add(-fromSeconds(failure.QuietSeconds))
	}
	return cmp.Or(attempt.LastStepAt, attempt.Started)
}
