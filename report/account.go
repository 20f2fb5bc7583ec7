package report

// This file counts where a run's time has gone.

import (
	"fmt"
	"time"

	"stepwatch/record"
)

// Account says how much of a run was useful. Its JSON form is the key "account" of "stepwatch report --json".
type Account struct {
	// TotalSeconds is the length of the run's record. The start of the first attempt is neither useful nor lost.
	TotalSeconds float64 `json:"total_seconds"`
	// UsefulSeconds is the time in which the job has trained on steps that it had not done before.
	UsefulSeconds float64 `json:"useful_seconds"`
	// LostSeconds is the time that went to hangs, restarts and steps that were done again.
	LostSeconds float64 `json:"lost_seconds"`
	// RepeatedSteps counts the steps that were done again, and RepeatedSeconds is their part of LostSeconds.
	RepeatedSteps   int64   `json:"repeated_steps"`
	RepeatedSeconds float64 `json:"repeated_seconds"`
	// AttemptsWithUnknownOrigin counts the restarts that have begun at an unknown step, and may have repeated more.
	// The launcher's own restarts count too.
	AttemptsWithUnknownOrigin int `json:"attempts_with_unknown_origin"`
	// Rescues counts the rescues that have saved a checkpoint, unless the next attempt is known to have ignored it.
	Rescues int `json:"rescues"`
	// RescuedSteps counts the steps that those rescues have kept, and RescuedSeconds is the time that they had taken.
	RescuedSteps   int64   `json:"rescued_steps"`
	RescuedSeconds float64 `json:"rescued_seconds"`
}

// NewAccount counts a run's time.
func NewAccount(run *record.Run) Account {
	account := Account{TotalSeconds: recordedSeconds(run)}
	for _, period := range timeline(run) {
		seconds := period.length().Seconds()
		switch period.kind {
		case starting:
		case training:
			account.UsefulSeconds += seconds
		case repeating:
			account.RepeatedSeconds += seconds
			account.LostSeconds += seconds
		case hanging, restarting:
			account.LostSeconds += seconds
		}
	}
	hasStepped := false
	parts := partsOf(run.Attempts...)
	for i, part := range parts {
		account.RepeatedSteps += stepsDoneAgain(part.Attempt)
		if part.LastStep == nil {
			continue
		}
		if hasStepped && part.Origin == nil {
			account.AttemptsWithUnknownOrigin++
		}
		hasStepped = true
		if part.Rescue.Saved() && !ignoresRescue(parts[i+1:], *part.LastStep) {
			account.addRescue(part)
		}
	}
	return account
}

// addRescue counts a rescue. If it has kept N steps, the time saved is that of the last N steps before it.
func (a *Account) addRescue(rescued attemptPart) {
	a.Rescues++
	a.RescuedSteps += rescued.Rescue.StepsKept
	from := timeOfStep(rescued.Attempt, *rescued.LastStep-rescued.Rescue.StepsKept)
	a.RescuedSeconds += rescued.LastStepAt.Sub(from).Seconds()
}

// ignoresRescue reports whether the next ranks that have made a step began before the step that was rescued.
func ignoresRescue(later []attemptPart, rescuedStep int64) bool {
	for _, part := range later {
		if part.LastStep != nil {
			// Another rank may have counted one more step than the rank that has saved.
			return part.Origin != nil && *part.Origin < rescuedStep-1
		}
	}
	return false
}

// stepsDoneAgain counts the steps of an attempt that an earlier attempt had done, or is 0 if that is unknown.
func stepsDoneAgain(attempt record.Attempt) int64 {
	if attempt.Origin == nil || attempt.EarlierBestStep == nil || attempt.LastStep == nil {
		return 0
	}
	return max(min(*attempt.EarlierBestStep, *attempt.LastStep)-*attempt.Origin, 0)
}

// timeOfStep estimates when an attempt has made a step, from the recorded steps on either side of it.
func timeOfStep(attempt record.Attempt, step int64) time.Time {
	for i, after := range attempt.Steps {
		if after.Step < step {
			continue
		}
		if i == 0 {
			return after.Time
		}
		before := attempt.Steps[i-1]
		share := float64(step-before.Step) / float64(after.Step-before.Step)
		return before.Time.Add(time.Duration(share * float64(after.Time.Sub(before.Time))))
	}
	return attempt.LastStepAt
}

// formatShare returns a part of the run's time, as in "10m0s (10%)".
func (a Account) formatShare(seconds float64) string {
	return fmt.Sprintf("%s (%.0f%%)", formatSeconds(seconds), 100*seconds/a.TotalSeconds)
}

// formatRescues is empty if no rescue has saved anything.
func (a Account) formatRescues() string {
	if a.Rescues == 0 {
		return ""
	}
	return fmt.Sprintf("%s (%s)", formatSteps(a.RescuedSteps), formatSeconds(a.RescuedSeconds))
}

// caveat says why the lost time may be too low, or is empty.
func (a Account) caveat() string {
	if a.AttemptsWithUnknownOrigin == 0 {
		return ""
	}
	return "more steps may have been done again, since a restart has begun at an unknown step"
}

func formatSteps(steps int64) string { return countOf(steps, "step") }

func writeAccount(w *textWriter, run *record.Run) {
	account := NewAccount(run)
	if account.UsefulSeconds > 0 {
		w.row("useful", "%s of the run went to new steps", account.formatShare(account.UsefulSeconds))
	}
	lost := account.formatShare(account.LostSeconds) + " to hangs and restarts"
	if account.RepeatedSteps > 0 {
		lost += fmt.Sprintf(", with %s for %s done again",
			formatSeconds(account.RepeatedSeconds), formatSteps(account.RepeatedSteps))
	}
	if len(run.Incidents) > 0 || account.LostSeconds > 0 || account.RepeatedSteps > 0 {
		w.row("lost", "%s", lost)
	}
	if caveat := account.caveat(); caveat != "" {
		w.row("", "%s", caveat)
	}
	if account.Rescues > 0 {
		w.row("rescued", "%s that would have been done again", account.formatRescues())
	}
}
