package evidence

import (
	"fmt"

	"stepwatch/diagnose"
	"stepwatch/record"
)

// Outcome is what came of some evidence, in the terms in which a run and its replay are compared. Its zero value
// means that the job was left running.
type Outcome struct {
	// Trigger, Cause, Culprits and Action are those of the incident. Trigger is empty if there was no incident.
	Trigger  diagnose.Trigger `json:"trigger,omitempty"`
	Cause    diagnose.Cause   `json:"cause,omitempty"`
	Culprits []int            `json:"culprits,omitempty"`
	Action   record.Action    `json:"action,omitempty"`
	// ExitCode is set if the run ended without an incident.
	ExitCode *int `json:"exit_code,omitempty"`
}

// OutcomeOf returns the outcome that an incident stands for.
func OutcomeOf(incident record.Incident) Outcome {
	return Outcome{
		Trigger:  diagnose.Trigger(incident.Trigger),
		Cause:    incident.Cause,
		Culprits: incident.Culprits,
		Action:   incident.Action,
	}
}

// String is equal for equal outcomes. An example is "rank-stuck, rank 1, trigger idle, action restart".
func (o Outcome) String() string {
	switch {
	case o.Trigger == "" && o.ExitCode != nil:
		return fmt.Sprintf("no incident, exit code %d", *o.ExitCode)
	case o.Trigger == "":
		return "no incident"
	}
	culprits := "no culprit"
	if len(o.Culprits) > 0 {
		culprits = diagnose.FormatRanks(o.Culprits)
	}
	return fmt.Sprintf("%s, %s, trigger %s, action %s", o.Cause, culprits, o.Trigger, o.Action)
}
