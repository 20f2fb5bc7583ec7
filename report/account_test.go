package report

import (
	"testing"

	"stepwatch/record"
)

// trainedBetween describes an attempt that makes 100 steps a minute.
func trainedBetween(number int, origin int64, firstMinute, lastMinute int) record.Attempt {
	last := origin + int64(100*(lastMinute-firstMinute))
	return record.Attempt{
		Number:     number,
		Started:    atMinute(firstMinute - 1),
		FirstStep:  atMinute(firstMinute),
		LastStepAt: atMinute(lastMinute),
		Ended:      atMinute(lastMinute),
		Origin:     &origin,
		LastStep:   &last,
		Steps: []record.StepAt{
			{Time: atMinute(firstMinute), Step: origin}, {Time: atMinute(lastMinute), Step: last},
		},
	}
}

func TestAccount(t *testing.T) {
	run := &record.Run{Started: atMinute(0), Ended: atMinute(100), Incidents: []record.Incident{{Attempt: 1}}}
	run.Attempts = []record.Attempt{trainedBetween(1, 0, 1, 51), trainedBetween(2, 3000, 52, 100)}
	run.Attempts[1].EarlierBestStep = run.Attempts[0].LastStep
	run.Attempts[0].Rescue = &record.Rescue{Outcome: record.RescueSaved, StepsKept: 2000}
	wantParts(t, Run(run),
		"useful   1h18m0s (78%)", "lost     21m0s (21%) to hangs and restarts, with 20m0s for 2000 steps done again")
	if account := NewAccount(run); account.Rescues != 0 {
		t.Errorf("a rescue from which the job has not resumed is counted: %+v", account)
	}

	run.Attempts[1] = trainedBetween(2, 5000, 52, 100)
	run.Attempts[1].EarlierBestStep = run.Attempts[0].LastStep
	wantParts(t, Run(run), "useful   1h38m0s (98%)", "lost     1m0s (1%)", "rescued  2000 steps (20m0s)")

	run.Attempts[1].Origin = nil
	wantParts(t, Run(run), "more steps may have been done again")
}

func TestAccountOfTheLaunchersOwnRestart(t *testing.T) {
	attempt := trainedBetween(1, 0, 1, 51)
	relaunched := trainedBetween(1, 3000, 61, 100)
	attempt.Steps = append(attempt.Steps, relaunched.Steps...)
	attempt.LastStep = relaunched.LastStep
	attempt.LastStepAt = relaunched.LastStepAt
	attempt.Ended = relaunched.Ended
	rescue := &record.Rescue{Outcome: record.RescueSaved, StepsKept: 1000}
	attempt.Relaunches = []record.Relaunch{{Time: atMinute(60), Origin: relaunched.Origin, Rescue: rescue}}
	run := &record.Run{Started: atMinute(0), Ended: atMinute(100), Attempts: []record.Attempt{attempt}}
	wantParts(t, Run(run),
		"useful   1h9m0s (69%)", "lost     30m0s (30%) to hangs and restarts, with 20m0s for 2000 steps done again",
		"restarted its ranks; their last step was 5000", "2000 steps, after resuming from step 3000")
	if account := NewAccount(run); account.Rescues != 0 {
		t.Errorf("a rescue from which the new ranks have not resumed is counted: %+v", account)
	}

	run.Attempts[0].Relaunches[0].Origin = nil
	wantParts(t, Run(run), "lost     10m0s (10%)", "more steps may have been", "rescued  1000 steps (10m0s)")

	run.Attempts[0].Steps = attempt.Steps[:2] // The new ranks hang before their first step.
	run.Incidents = []record.Incident{{Attempt: 1, Action: record.ActionStop}}
	wantParts(t, Run(run), "useful   50m0s (50%)", "lost     49m0s (49%)")
}
