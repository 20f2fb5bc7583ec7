package record

import (
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// This file works out how a run stands at the moment at which it is read.

// A Run that has ended has its Outcome as its State. For a log without an outcome, one of these states is inferred.
const (
	Finished = string(OutcomeFinished)
	Failed   = string(OutcomeFailed)
	// OutOfTime and Cancelled apply even if stepwatch was killed before it could record its exit.
	OutOfTime = string(OutcomeTimeLimit)
	Cancelled = string(OutcomeCancelled)
	// Unreadable is the state of a run in a list whose log cannot be read.
	Unreadable = "unreadable"
)

// IsActive reports whether the run had neither ended nor died when it was read.
func (r *Run) IsActive() bool {
	return slices.Contains(activeStates, r.State)
}

// SupervisorIsAlive reports whether the run's stepwatch still exists. It returns nil if that process is on another
// machine.
func (r *Run) SupervisorIsAlive() *bool {
	if r.MachineID == "" || r.MachineID != proc.MachineID() {
		return nil
	}
	process, err := proc.Find(r.PID)
	return new(err == nil && !process.Dead() && process.Start == r.ProcessStart)
}

// setStateAndLastSeen sets State and LastSeen, once the log has been read.
func (r *Run) setStateAndLastSeen() {
	state := Ended
	if r.ExitCode == nil {
		status := r.Status(r.SupervisorIsAlive())
		state = status.State
		r.noteTime(status.Time)
		if state == Running && status.Step != nil {
			r.QuietSeconds = status.QuietSeconds
		}
	}
	switch {
	case slices.Contains(activeStates, state):
		r.State = state
	case r.outcome != "" && r.ExitCode != nil:
		r.State = string(r.outcome)
	case r.TimeLimit != "":
		r.State = OutOfTime
	case slices.ContainsFunc(r.Notices, tellsJobToEnd):
		r.State = Cancelled
	case state == Dead:
		r.State = Dead
	case *r.ExitCode != 0:
		r.State = Failed
	default:
		r.State = Finished
	}
}

// noteTime takes a time at which the run is known to have been going on.
func (r *Run) noteTime(at time.Time) {
	if at.After(r.LastSeen) {
		r.LastSeen = at
	}
}

// tellsJobToEnd reports whether an event is the receipt of a signal such as TERM. Every release has stored that
// signal only as the last word of the message.
func tellsJobToEnd(event Event) bool {
	name := event.Message[strings.LastIndex(event.Message, " ")+1:]
	return event.Kind == Signalled && proc.EndsJob(unix.SignalNum(name))
}
