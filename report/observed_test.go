package report

import (
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/record"
)

func TestObservedStallIsLostTimeUnlessTheJobGoesOn(t *testing.T) {
	start := time.Date(2026, 1, 1, 0, 0, 0, 0, time.Local)
	at := func(minutes time.Duration) time.Time { return start.Add(minutes * time.Minute) }
	for name, c := range map[string]struct {
		lastStepAt  time.Time
		state       string
		lostMinutes float64
		note        string
	}{
		"hangs until it is cancelled": {at(10), record.Cancelled, 50, "has made no step since the stall at 00:15:00"},
		"makes steps again":           {at(59), record.Cancelled, 0, "went on by itself after the stall at 00:15:00"},
		"finishes after a long wait":  {at(10), record.Finished, 0, "went on by itself"},
	} {
		attempt := record.Attempt{
			Number: 1, Started: start, FirstStep: at(1), LastStepAt: c.lastStepAt, Ended: at(60), ExitCode: new(0),
		}
		stall := record.Incident{Attempt: 1, Time: at(15), QuietSeconds: 300, Action: record.ActionNone}
		run := &record.Run{
			Started: start, Ended: at(60), State: c.state, ExitCode: new(0),
			Attempts: []record.Attempt{attempt}, Incidents: []record.Incident{stall},
		}
		if lost := NewAccount(run).LostSeconds / 60; lost != c.lostMinutes {
			t.Errorf("%s: %v minutes are lost, want %v", name, lost, c.lostMinutes)
		}
		if text := Run(run); !strings.Contains(text, c.note) {
			t.Errorf("%s: no %q in:\n%s", name, c.note, text)
		}
	}
}

func TestIncidentSaysWhatItsCauseCannotShow(t *testing.T) {
	requested := record.Incident{Trigger: "requested", Step: new(int64(5))}
	requested.Notes = []string{"check the links"}
	text := Incident(requested, "")
	if strings.Contains(text, "links") || !strings.Contains(text, "only if the job was") {
		t.Errorf("a restart on request gives:\n%s", text)
	}
	stuck := diagnose.Diagnosis{Cause: diagnose.RankStuck}
	for incident, wantsHint := range map[*record.Incident]bool{
		{Trigger: "idle", Diagnosis: stuck}:                                    true,
		{Trigger: "idle", Diagnosis: stuck, Step: new(int64(5))}:               false,
		{Trigger: "idle", Diagnosis: diagnose.Diagnosis{Cause: diagnose.Lock}}: false,
		{Trigger: "crashed", Diagnosis: stuck}:                                 false,
	} {
		if text := Incident(*incident, ""); strings.Contains(text, "--startup-timeout") != wantsHint {
			t.Errorf("%+v gives:\n%s", incident, text)
		}
	}
}
