package record

import (
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// This file works out how a run stands at the moment at which it is read.

// These states say how a run has ended. A Run has one of them in the place of Ended, which only a Status has.
const (
	// Finished means exit code 0, and Failed any other code, unless one of the next three states applies. So Failed
	// also stands for the outcomes of a stall and a cordon.
	Finished = string(OutcomeFinished)
	Failed   = string(OutcomeFailed)
	// Requeued means that stepwatch has put the job back in Slurm's queue.
	Requeued = string(OutcomeRequeued)
	// OutOfTime means that Slurm's time limit has ended the run, and Cancelled that any other signal has. Both apply
	// even if stepwatch was killed before it could record its exit.
	OutOfTime = string(OutcomeTimeLimit)
	Cancelled = string(OutcomeCancelled)
	// Unreadable is the state of a run in a list whose log cannot be read.
	Unreadable = "unreadable"
)

// IsGoingOn reports whether the run had neither ended nor died when it was read.
func (r *Run) IsGoingOn() bool {
	return slices.Contains(statesGoingOn, r.State)
}

// SupervisorIsAlive returns the argument for Status. It is nil if the run's stepwatch is on another machine.
func (r *Run) SupervisorIsAlive() *bool {
	if r.MachineID == "" || r.MachineID != proc.MachineID() {
		return nil
	}
	process, err := proc.Find(r.PID)
	return new(err == nil && !process.Dead() && process.Start == r.ProcessStart)
}

// settleState sets State and LastSeen, once the log has been read.
func (r *Run) settleState() {
	state := Ended
	if r.ExitCode == nil {
		status := r.Status(r.SupervisorIsAlive())
		state = status.State
		r.noteTime(status.Time)
	}
	switch {
	case slices.Contains(statesGoingOn, state):
		r.State = state
	case r.requeued:
		r.State = Requeued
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
