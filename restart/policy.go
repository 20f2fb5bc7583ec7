// Package restart decides what follows a failed attempt: restart, stop or cordon, and why. It is pure.
package restart

import (
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"

	"stepwatch/diagnose"
	"stepwatch/probes"
)

// Action is what is done about a failure.
type Action string

// The actions.
const (
	Restart Action = "restart"
	Stop    Action = "stop"
	Cordon  Action = "cordon"
	None    Action = "none"
)

// Policy is what the user has asked for.
type Policy struct {
	// MaxRestarts bounds the restarts in a row that bring no new progress.
	MaxRestarts int
	// Backoff is the delay before each restart. If it is nil, the first is at once and the others wait
	// ever longer.
	Backoff *time.Duration
}

// Failure is how an attempt went wrong.
type Failure struct {
	diagnose.Assessment
	ResumeEvidence
	// Stepped says that the attempt made a real step. Best is the highest, Last the last, and Ran the
	// time from the first to the last.
	Stepped    bool
	Best, Last int64
	Ran        time.Duration
	// Crashed means that it ended by itself. Requested means that the user asked for the restart, and
	// Cancelled for the end of the job.
	Crashed, Requested, Cancelled bool
	Survivors                     int
	// Fault tells of an unhealthy part of the node.
	Fault probes.Fault
	// CannotRestartReason says why the job cannot be started again from here.
	CannotRestartReason string
}

// Decision is an action with its reason.
type Decision struct {
	Action Action
	Reason string
	Delay  time.Duration
}

func decision(action Action, format string, args ...any) Decision {
	return Decision{Action: action, Reason: fmt.Sprintf(format, args...)}
}

// Budget is all that a ledger knows. It is stored, so that it outlasts a requeue.
type Budget struct {
	// Best is the highest step of all attempts.
	Best *int64 `json:"best_step"`
	// Restarts and Ways cover the failures since the last new progress.
	Restarts    int             `json:"restarts"`
	FailureKeys []string        `json:"ways"`
	Previous    PreviousFailure `json:"previous"`
	// Unproven counts the restarts since the last new progress that did not spend the budget, because
	// nobody could tell whether the job had advanced.
	Unproven int `json:"unproven_restarts,omitempty"`
}

// PreviousFailure is what the next failure is compared with.
type PreviousFailure struct {
	FailureKey string `json:"way"`
	Last       *int64 `json:"last_step"`
	// SavedEarly means that its only checkpoints were written as it started.
	SavedEarly bool `json:"saved_early"`
	// device is not stored, since the job may be on another node when that is read.
	device string
}

// Ledger remembers the failures of one job.
type Ledger struct {
	Policy Policy
	Budget
}

// numberTheSteps is the remedy for step numbers that cannot be compared.
const numberTheSteps = "pass the global step to stepwatch.beat, or name new checkpoints with --checkpoint"

// Decide enters a failure and says what to do about it.
func (l *Ledger) Decide(f Failure) Decision {
	previous := l.Previous
	p := l.judgeProgress(f)
	if p.newBest {
		l.Best = &f.Best
	}
	if p.proven {
		l.Restarts = 0
		l.Unproven = 0
		l.FailureKeys = nil
	}
	if !f.Requested {
		l.Previous = PreviousFailure{FailureKey: f.FailureKey, SavedEarly: f.Saved && !f.SavedLate, device: f.Device}
		if f.Stepped {
			l.Previous.Last = &f.Last
		}
	}
	again := !p.possible && slices.Contains(l.FailureKeys, f.FailureKey)

	switch {
	case f.Fault.Found():
		return decision(Cordon, "%s", f.Fault)
	case f.Survivors > 0:
		return decision(Cordon, "a process survived SIGKILL")
	case f.Cancelled:
		return decision(Stop, "the job was told to end")
	case f.Requested && f.CannotRestartReason == "":
		return decision(Restart, "restart on request")
	case f.Device != "" && f.Device == previous.device && previous.Last != nil && p.comparable && f.before(*previous.Last):
		l.Previous.device = "" // a rank's GPU will be another one
		return decision(Cordon, "the job hung again on %s, before step %d, which it had passed", f.Device, *previous.Last)
	case f.Cause == diagnose.GPUFault && again:
		return decision(Cordon, "CUDA has reported a fault of the hardware twice, with no new progress")
	case f.CannotRestartReason != "":
		return decision(Stop, "%s", f.CannotRestartReason)
	case l.Policy.MaxRestarts == 0 && f.NoRetryReason == "":
		return decision(Stop, "--max-restarts is 0")
	}
	if d, applies := f.Epochs.decide(f.Crashed && !f.Transient); applies && l.Policy.MaxRestarts > 0 {
		return l.delayed(d)
	}
	switch {
	case f.NoRetryReason != "":
		return decision(Stop, "%s", f.NoRetryReason)
	case f.RetryOnce && again:
		return decision(Stop, "%s again with no new progress, so it is a fault of the program", f.Cause)
	case p.repeated && p.comparable:
		return decision(Stop, "the same failure after step %d twice, so it is a fault of the program", f.Last)
	case p.possible:
		l.Unproven++
		return l.delayed(decision(Restart, "restart %d of %d on trust, since nothing shows whether the job has advanced; "+numberTheSteps, l.Unproven, maxUnproven))
	case previous.SavedEarly && l.Previous.SavedEarly && !f.SavedNew && !p.newBest && (p.comparable || !f.Stepped):
		return decision(Stop, "the job only rewrites its checkpoint at each start, and then fails")
	case l.Restarts >= l.Policy.MaxRestarts && f.Stepped && !p.comparable:
		return decision(Stop, "no new progress after restart %d of %d, as far as can be seen; "+numberTheSteps, l.Restarts, l.Policy.MaxRestarts)
	case l.Restarts >= l.Policy.MaxRestarts:
		return decision(Stop, "no new progress after restart %d of %d", l.Restarts, l.Policy.MaxRestarts)
	}
	l.Restarts, l.FailureKeys = l.Restarts+1, append(slices.Clip(l.FailureKeys), f.FailureKey)
	return l.delayed(decision(Restart, "restart %d of %d", l.Restarts, l.Policy.MaxRestarts))
}

func (l *Ledger) delayed(d Decision) Decision {
	if d.Action != Restart {
		return d
	}
	delays := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(2*time.Second), backoff.WithMultiplier(2), backoff.WithMaxInterval(5*time.Minute),
		backoff.WithRandomizationFactor(0), backoff.WithMaxElapsedTime(0), backoff.WithClockProvider(stoppedClock{}),
	)
	for range min(l.Restarts+l.Unproven-1, 10) {
		d.Delay = delays.NextBackOff()
	}
	if l.Policy.Backoff != nil {
		d.Delay = *l.Policy.Backoff
	}
	if d.Delay > 0 {
		d.Reason += fmt.Sprintf(", in %v", d.Delay)
	}
	return d
}

type stoppedClock struct{}

func (stoppedClock) Now() time.Time { return time.Time{} }
