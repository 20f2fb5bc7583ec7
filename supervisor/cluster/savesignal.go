package cluster

// This file asks the job to save by a signal, and waits for the checkpoint.

import (
	"cmp"
	"context"
	"time"

	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

const (
	savePollPeriod = 500 * time.Millisecond
	// A checkpoint is complete once nothing has been written for quietAfterSave, and the job has made a step since. A
	// job that makes no step may only be between two files.
	quietAfterSave = 3 * time.Second
)

// SignalOutcome says what has come of the signal that asks a job to save.
type SignalOutcome struct {
	// Signalled counts the processes that were sent the signal.
	Signalled int
	// Exited means that all those processes have ended.
	Exited bool
	// Writing means that the time was over while a checkpoint was being written.
	Writing bool
	// Saved means that a checkpoint was written after the signal, and that none is being written any longer.
	Saved bool
	// Path is that checkpoint, if it is known.
	Path string
}

// SignalToSave signals the processes that handle the signal. It returns once they have saved or exited, or ctx has
// ended. EndSaving must follow.
func (a *Attempt) SignalToSave(ctx context.Context, request node.SaveRequest) SignalOutcome {
	members := a.leader.selectMembers((*membership.Roster).Workers)
	answers := make([]node.SaveProgress, len(members))
	var changes, stepsAtChange int
	changedAt := time.Now()
	for {
		forEach(members, func(i int, m *member) {
			call := node.SaveCall{Call: a.newCall(), Request: request}
			call.Request.SearchesFiles = i == 0
			answer, err := callMember(context.Background(), a.leader, m, orderTimeout, node.Service.SignalToSave, call)
			if err != nil { // The agent has exited with its processes.
				answer = answers[i]
				answer.Running = 0
				answer.Writing = false
			}
			answers[i] = answer
		})
		total := sumProgress(answers)
		if total.Changes != changes || total.Writing {
			changes = total.Changes
			changedAt = time.Now()
			stepsAtChange = a.countSteps()
		}
		outcome := SignalOutcome{
			Signalled: total.Signalled,
			Exited:    total.Running == 0,
			Writing:   total.Writing,
			Saved:     changes > 0 && !total.Writing,
			Path:      total.Path,
		}
		isComplete := time.Since(changedAt) >= quietAfterSave && a.countSteps() > stepsAtChange
		switch {
		case total.Signalled == 0:
			return SignalOutcome{}
		case request.IsFinalPoll || outcome.Saved && isComplete:
			return outcome
		case total.Running == 0 || ctx.Err() != nil:
			request.IsFinalPoll = true
		default:
			time.Sleep(savePollPeriod)
		}
	}
}

func sumProgress(answers []node.SaveProgress) node.SaveProgress {
	var total node.SaveProgress
	for _, answer := range answers {
		total.Signalled += answer.Signalled
		total.Running += answer.Running
		total.Changes += answer.Changes
		total.Writing = total.Writing || answer.Writing
		total.Path = cmp.Or(total.Path, answer.Path)
	}
	return total
}

// countSteps returns a number that rises whenever a node has reported a step.
func (a *Attempt) countSteps() int {
	l := a.leader
	l.mu.Lock()
	defer l.mu.Unlock()
	steps := 0
	for _, m := range l.members {
		steps += m.reports.steps
	}
	return steps
}
