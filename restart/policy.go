// Package restart decides what follows a failed attempt: a restart, a stop or a cordon, and why.
//
// A Ledger takes each Failure of a job and returns a Decision. PlanCordon then says which nodes a cordon covers. Begin
// with Ledger.Decide, which lists the rules in order. It goes by compare.go, which says whether the job has advanced
// since its earlier failures.
//
// The same Ledger decides about a requeue at the time limit (requeue.go). PlanRescue chooses the ranks that may save
// before a kill, and SaveWait says how long the kill waits for a save. checkpoints.go, foundcheckpoints.go and
// halfwritten.go recognise checkpoints by their names.
//
// The package is pure: it has no clock, no I/O and no goroutines. Package cordon carries cordons out.
package restart

import (
	"fmt"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
)

// Action is what is done about a failure.
type Action string

// The actions.
const (
	Restart Action = "restart" // Start the command again.
	Stop    Action = "stop"    // End the run.
	Cordon  Action = "cordon"  // Move the job off a bad node.
	None    Action = "none"    // Only report the incident.
)

// Policy holds the user's restart settings.
type Policy struct {
	// MaxRestarts limits the restarts in a row that bring no new progress.
	MaxRestarts int `json:"max_restarts,omitempty"`
	// Backoff is a fixed delay before each restart. If Backoff is nil, the first restart is immediate and the delay
	// of later restarts grows exponentially.
	Backoff *time.Duration `json:"backoff_ns,omitempty"`
}

// Failure describes how one attempt went wrong.
type Failure struct {
	// Assessment is the part of the diagnosis on which the decision depends.
	Assessment diagnose.Assessment `json:"assessment,omitzero"`
	// ResumeEvidence tells of the checkpoints that the attempt loaded and saved.
	ResumeEvidence ResumeEvidence `json:"resume,omitzero"`

	// Stepped means that the attempt made a step, even if only that of a progress bar. The next three fields have a
	// meaning only then.
	Stepped bool `json:"stepped,omitempty"`
	// BestStep is the attempt's highest step.
	BestStep int64 `json:"best_step,omitempty"`
	// LastStep is the attempt's last step.
	LastStep int64 `json:"last_step,omitempty"`
	// SteppingTime is the time from the attempt's first step to its last.
	SteppingTime time.Duration `json:"stepping_time_ns,omitempty"`
	// StepsUnknown means that no step was seen, but that the attempt may have made some.
	StepsUnknown bool `json:"steps_unknown,omitempty"`
	// ActiveTime is the time from the attempt's launch to its last sign of progress or work.
	ActiveTime time.Duration `json:"active_time_ns,omitempty"`

	// Crashed means that the attempt ended by itself, and was not killed for a stall.
	Crashed bool `json:"crashed,omitempty"`
	// Requested means that the user asked for this restart.
	Requested bool `json:"requested,omitempty"`
	// Cancelled means that a signal has told the job to end.
	Cancelled bool `json:"cancelled,omitempty"`
	// StartedWarm means that the attempt was forked from a standby.
	StartedWarm bool `json:"started_warm,omitempty"`
	// LastColdFailureKey is the FailureKey of the latest attempt that was not forked from a standby.
	LastColdFailureKey string `json:"last_cold_failure_key,omitempty"`

	// Survivors counts the processes that survived SIGKILL.
	Survivors int `json:"survivors,omitempty"`
	// Fault is the unhealthy hardware that the checks found after the attempt, if any.
	Fault probes.Fault `json:"fault,omitzero"`
	// CannotRestartReason says why this run cannot start the job again. It is empty if a restart is possible.
	CannotRestartReason string `json:"cannot_restart_reason,omitempty"`
}

// Decision is an action with its reason.
type Decision struct {
	Action Action `json:"action,omitempty"`
	// Reason is a message for the user.
	Reason string `json:"reason,omitempty"`
	// Delay is the time to wait before a restart.
	Delay time.Duration `json:"delay_ns,omitempty"`
	// Cold means that the restart must not use the standby, although the standby is there.
	Cold bool `json:"cold,omitempty"`
	// SetAside means that the half-written checkpoints must be moved aside before the restart.
	SetAside bool `json:"set_aside,omitempty"`
}

func newDecision(action Action, format string, args ...any) Decision {
	return Decision{Action: action, Reason: fmt.Sprintf(format, args...)}
}
