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
	// A job that goes on training has answered the signal only if it has begun to save within promptPolls of the polls
	// that have shown a step. A later checkpoint may be a regular one, or a best model, with the real answer yet to
	// come.
	promptPolls = 6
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
	// FoundPath is as in node.SaveProgress.
	FoundPath string
	// UnreachableNode names a node that did not answer the last poll, and whose processes may still be saving.
	UnreachableNode string
}

// saveWatch follows the job's checkpoints and steps from one poll to the next.
type saveWatch struct {
	signalled, saves, steps int
	// savesBeforeSignal is the count of saves from before the last process was signalled.
	savesBeforeSignal int
	// pollsWithSteps counts the polls that have shown a step, until the first save begins.
	pollsWithSteps int
	// wroteAt is when a checkpoint was last seen to change, and stepsAtWrite is the count of steps at that time.
	wroteAt      time.Time
	stepsAtWrite int
}

// isAnswered takes a poll, and reports whether a job that goes on training has finished its answer to the signal.
func (w *saveWatch) isAnswered(now time.Time, progress node.SaveProgress, steps int) bool {
	if progress.Signalled > w.signalled { // A node that was cut off gets the signal late, and the wait begins again.
		*w = saveWatch{signalled: progress.Signalled, saves: w.saves, steps: w.steps, savesBeforeSignal: w.saves}
	}
	if progress.Saves != w.saves || progress.Writing {
		w.wroteAt = now
		w.stepsAtWrite = steps
	}
	if w.wroteAt.IsZero() && steps != w.steps {
		w.pollsWithSteps++
	}
	w.saves = progress.Saves
	w.steps = steps
	isComplete := w.saves > w.savesBeforeSignal && now.Sub(w.wroteAt) >= quietAfterSave && steps > w.stepsAtWrite
	return isComplete && w.pollsWithSteps <= promptPolls
}

// SignalToSave signals the processes that handle the signal. It returns once they have saved or exited, or ctx has
// ended. A node that does not answer may be saving, so it is waited for too. EndSaving must follow.
func (a *Attempt) SignalToSave(ctx context.Context, request node.SaveRequest) SignalOutcome {
	a.leader.locked(func() { a.isSaving = true })
	members := a.leader.selectMembers((*membership.Roster).Workers)
	answers := make([]node.SaveProgress, len(members))
	for {
		unreachable := a.pollSaves(members, request, answers)
		total := sumProgress(answers)
		hasFinishedSaving := a.saveWatch.isAnswered(time.Now(), total, a.countSteps())
		allNodesAnswered := unreachable == ""
		switch {
		case allNodesAnswered && total.Signalled == 0:
			return SignalOutcome{}
		case (allNodesAnswered && hasFinishedSaving) || request.IsFinalPoll:
			return SignalOutcome{
				Signalled:       total.Signalled,
				Exited:          allNodesAnswered && total.Running == 0,
				Writing:         total.Writing,
				Saved:           total.Saves > 0 && !total.Writing && !total.HasFailed,
				Path:            total.Path,
				FoundPath:       total.FoundPath,
				UnreachableNode: unreachable,
			}
		case (allNodesAnswered && total.Running == 0) || ctx.Err() != nil:
			request.IsFinalPoll = true
		default:
			time.Sleep(savePollPeriod)
		}
	}
}

// pollSaves updates each member's element of answers. If a member does not answer, its previous answer still holds.
// pollSaves returns the name of a node that did not answer and may still be saving, or "" if there is none.
func (a *Attempt) pollSaves(members []*member, request node.SaveRequest, answers []node.SaveProgress) string {
	unreachable := make([]string, len(members))
	forEach(members, func(i int, m *member) {
		call := node.SaveCall{Call: a.newCall(), Request: request}
		call.Request.SearchesFiles = i == 0
		answer, err := callMember(context.Background(), a.leader, m, orderTimeout, node.Service.SignalToSave, call)
		if err == nil {
			answers[i] = answer
			return
		}
		if previous := answers[i]; previous.Signalled > 0 && previous.Running == 0 && !previous.Writing {
			return
		}
		a.leader.locked(func() {
			if m.state.Report.ProcessesGone || m.state.Presence == membership.Exited {
				answers[i].Running = 0
				answers[i].Writing = false
			} else {
				unreachable[i] = m.nodeName()
			}
		})
	})
	return cmp.Or(unreachable...)
}

// AwaitStep returns when the job has made another step or has exited, or when ctx has ended.
func (a *Attempt) AwaitStep(ctx context.Context) {
	steps := a.countSteps()
	for ctx.Err() == nil && a.countSteps() == steps {
		var hasExited bool
		a.leader.locked(func() { _, hasExited = a.leader.membership.Exit(time.Now()) })
		if hasExited {
			return
		}
		time.Sleep(tickPeriod)
	}
}

func sumProgress(answers []node.SaveProgress) node.SaveProgress {
	var total node.SaveProgress
	for _, answer := range answers {
		total.Signalled += answer.Signalled
		total.Running += answer.Running
		total.Saves += answer.Saves
		total.HasFailed = total.HasFailed || answer.HasFailed
		total.FoundPath = cmp.Or(total.FoundPath, answer.FoundPath)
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
