// Package restart decides what follows a failed attempt: restart, stop or cordon, and why. It is pure.
package restart

import (
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"

	"stepwatch/probes/diagnose"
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
	Cause diagnose.Cause
	// Hopeless says why a restart cannot help, if that is known.
	Hopeless string
	// Device names the GPU on which it hung, if it did.
	Device string
	// Stepped says that the attempt made a real step. Best is the highest, and Last the last.
	Stepped    bool
	Best, Last int64
	// Requested means that the user asked for the restart, and Cancelled for the end of the job.
	Requested, Cancelled bool
	Survivors            int
	// Fault tells of an unhealthy part of the node.
	Fault string
}

// Decision is an action with its reason.
type Decision struct {
	Action Action
	Reason string
	Delay  time.Duration
}

// once lists the causes that are usually bugs, and get one more try in case they were races.
var once = map[diagnose.Cause]bool{diagnose.CollectiveMismatch: true, diagnose.Rendezvous: true}

// Ledger remembers the failures of one run.
type Ledger struct {
	policy  Policy
	stepped bool
	best    int64
	// These cover the failures since the last new progress.
	previous Failure
	restarts int
	causes   map[diagnose.Cause]bool
	delays   backoff.BackOff
}

// NewLedger returns the ledger of a run that has not failed yet.
func NewLedger(policy Policy) *Ledger {
	return &Ledger{policy: policy, causes: map[diagnose.Cause]bool{}, delays: backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(2*time.Second), backoff.WithMultiplier(2), backoff.WithMaxInterval(5*time.Minute),
		backoff.WithRandomizationFactor(0),
		backoff.WithMaxElapsedTime(0), // or it would give up 15 minutes into the run
		backoff.WithClockProvider(stoppedClock{}),
	)}
}

type stoppedClock struct{}

func (stoppedClock) Now() time.Time { return time.Time{} }

// Decide enters a failure and says what to do about it.
func (l *Ledger) Decide(f Failure) Decision {
	if f.Stepped && (!l.stepped || f.Best > l.best) {
		l.stepped, l.best, l.restarts = true, f.Best, 0
		clear(l.causes)
		l.delays.Reset()
	}
	previous := l.previous
	if !f.Requested {
		l.previous = f
	}
	switch {
	case f.Fault != "":
		return Decision{Action: Cordon, Reason: f.Fault}
	case f.Survivors > 0:
		return Decision{Action: Cordon, Reason: "a process survived SIGKILL"}
	case f.Cancelled:
		return Decision{Action: Stop, Reason: "the job was told to end"}
	case f.Requested:
		return Decision{Action: Restart, Reason: "restart on request"}
	case f.Device != "" && f.Device == previous.Device && previous.Stepped && (!f.Stepped || f.Best < previous.Best):
		return Decision{Action: Cordon, Reason: fmt.Sprintf("the job hung again on %s, before step %d, which it had passed", f.Device, previous.Best)}
	case f.Cause == diagnose.GPUFault && l.causes[f.Cause]:
		return Decision{Action: Cordon, Reason: "CUDA has reported a fault of the hardware twice, with no new progress"}
	case f.Hopeless != "":
		return Decision{Action: Stop, Reason: f.Hopeless}
	case l.policy.MaxRestarts == 0:
		return Decision{Action: Stop, Reason: "--max-restarts is 0"}
	case once[f.Cause] && l.causes[f.Cause]:
		return Decision{Action: Stop, Reason: fmt.Sprintf("%s again with no new progress, so it is a fault of the program", f.Cause)}
	case f.Stepped && previous.Stepped && f.Last == previous.Last && f.Cause == previous.Cause:
		return Decision{Action: Stop, Reason: fmt.Sprintf("the same failure after step %d twice, so it is a fault of the program", f.Last)}
	case l.restarts >= l.policy.MaxRestarts:
		return Decision{Action: Stop, Reason: fmt.Sprintf("no new progress after restart %d of %d", l.restarts, l.policy.MaxRestarts)}
	}
	l.restarts++
	l.causes[f.Cause] = true
	decision := Decision{Action: Restart, Reason: fmt.Sprintf("restart %d of %d", l.restarts, l.policy.MaxRestarts)}
	if l.policy.Backoff != nil {
		decision.Delay = *l.policy.Backoff
	} else if l.restarts > 1 {
		decision.Delay = l.delays.NextBackOff()
	}
	if decision.Delay > 0 {
		decision.Reason += fmt.Sprintf(", in %v", decision.Delay)
	}
	return decision
}
