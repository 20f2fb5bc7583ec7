package cluster

import (
	"context"
	"testing"
	"time"

	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

func TestOnlyAPromptSaveAnswersTheSignal(t *testing.T) {
	// answeredAt returns the first of 100 polls at which the job has answered, or 0.
	answeredAt := func(savesAt int, stepsAt func(poll int) int) int {
		var watch saveWatch
		for poll := 1; poll <= 100; poll++ {
			now := time.Unix(0, 0).Add(time.Duration(poll) * savePollPeriod)
			if watch.isAnswered(now, node.SaveProgress{Saves: min(poll/savesAt, 1)}, stepsAt(poll)) {
				return poll
			}
		}
		return 0
	}
	fast := func(poll int) int { return poll }
	slow := func(poll int) int { return poll / 20 }
	stuck := func(int) int { return 1 }
	for name, c := range map[string][2]int{
		"a save at once":                 {answeredAt(2, fast), 8},
		"a save after a slow step":       {answeredAt(21, slow), 40},
		"a regular save, much later":     {answeredAt(30, fast), 0},
		"a first file, and then no step": {answeredAt(2, stuck), 0},
	} {
		if c[0] != c[1] {
			t.Errorf("%s counts as the answer at poll %d, want %d", name, c[0], c[1])
		}
	}
}

func TestProcessThatIsSignalledLateGetsItsOwnTimeToSave(t *testing.T) {
	var watch saveWatch
	poll := 0
	isAnsweredAfter := func(polls int, progress node.SaveProgress) (isAnswered bool) {
		for range polls {
			poll++
			isAnswered = watch.isAnswered(time.Unix(0, 0).Add(time.Duration(poll)*savePollPeriod), progress, poll)
		}
		return isAnswered
	}
	if !isAnsweredAfter(20, node.SaveProgress{Signalled: 1, Saves: 1}) {
		t.Error("the first process's save is no answer")
	}
	if isAnsweredAfter(2, node.SaveProgress{Signalled: 2, Saves: 1}) {
		t.Error("the first process's save counts for the second too")
	}
	if !isAnsweredAfter(20, node.SaveProgress{Signalled: 2, Saves: 2}) {
		t.Error("the second process's save is no answer")
	}
}

// signalToSave asks the job to save within ten minutes. The leader's own node has no processes.
func (f peerFixture) signalToSave(t *testing.T) (outcome SignalOutcome, took time.Duration) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	began := time.Now()
	outcome = f.attempt.SignalToSave(ctx, node.SaveRequest{})
	return outcome, time.Since(began)
}

var stillSaving = node.SaveProgress{Signalled: 1, Running: 1, Writing: true}

func TestSaveOfANodeThatWasCutOffIsAwaited(t *testing.T) {
	for name, answerAtFirst := range map[string]func(context.Context) error{
		"while it saves": answerAtOnce, "before the signal": answerNever,
	} {
		t.Run(name, func(t *testing.T) {
			runWithPeer(t, func(t *testing.T, f peerFixture) {
				f.connect(answerAtFirst).setSaveProgress(stillSaving)
				time.AfterFunc(time.Minute, func() {
					f.connect(answerAtOnce).setSaveProgress(node.SaveProgress{Signalled: 1, Saves: 1})
				})
				outcome, took := f.signalToSave(t)
				if outcome != (SignalOutcome{Signalled: 1, Exited: true, Saved: true}) || took > 2*time.Minute {
					t.Errorf("after %v the outcome is %+v", took, outcome)
				}
			})
		})
	}
}

func TestNodeThatStaysSilentIsAwaitedUntilTheDeadline(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		f.connect(answerAtOnce).setSaveProgress(stillSaving)
		outcome, took := f.signalToSave(t)
		if outcome != (SignalOutcome{Signalled: 1, Writing: true, UnreachableNode: "pod1"}) || took < 10*time.Minute {
			t.Errorf("after %v the outcome is %+v", took, outcome)
		}
	})
}

func TestNodeWithoutProcessesIsNotAwaited(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		f.connect(answerAtOnce).setSaveProgress(stillSaving)
		gone := membership.Report{CommandExited: true, ProcessesGone: true}
		f.leader.lockAndHandle(membership.Reported{Member: f.peer.state.ID, Attempt: 1, Report: gone})
		outcome, took := f.signalToSave(t)
		if outcome != (SignalOutcome{Signalled: 1, Exited: true}) || took > time.Minute {
			t.Errorf("after %v the outcome is %+v", took, outcome)
		}
	})
}
