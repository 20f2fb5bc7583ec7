package node

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/heartbeat"
)

// answerTimeout is short, because a process in which some thread holds on to the GIL will never answer.
const answerTimeout = 300 * time.Millisecond

// askClients asks the clients that shouldAsk selects about a topic, and returns their answers by pid. An answer that is
// too long or malformed is used as far as it could be read, and the user is warned.
func (a *Attempt) askClients(
	ctx context.Context, topic string, shouldAsk func(heartbeat.Client) bool,
) map[int]heartbeat.Answer {
	answers := map[int]heartbeat.Answer{}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for pid, text := range a.beats.Ask(ctx, topic, shouldAsk) {
		answer, err := heartbeat.DecodeAnswer(text)
		if err != nil {
			a.warnOfBadAnswer(pid, err)
		}
		answers[pid] = answer
	}
	return answers
}

// badAnswerWarning is done once this run has warned of a bad answer.
var badAnswerWarning sync.Once

// warnOfBadAnswer warns once in a run, because every rank is likely to have the same problem at every look.
func (a *Attempt) warnOfBadAnswer(pid int, problem error) {
	badAnswerWarning.Do(func() {
		a.config.Warn(fmt.Errorf("warning: the answer of process %d about its collectives or stacks %w; "+
			"only a part of that answer is used, so a diagnosis may be less exact", pid, problem))
	})
}

// askPythonStates asks the Python processes for what cannot be read from outside, and returns their states by pid. If
// the stack reader has failed to read a process's Python stacks, the stacks from the hook go into that snapshot.
func (a *Attempt) askPythonStates(ctx context.Context, snapshots []stacks.Process) map[int]diagnose.PythonState {
	snapshotByPID := map[int]*stacks.Process{}
	for i := range snapshots {
		snapshotByPID[snapshots[i].PID] = &snapshots[i]
	}
	// Asking a process that cannot answer would cost the whole timeout.
	canAnswer := func(client heartbeat.Client) bool {
		snapshot := snapshotByPID[client.PID]
		return snapshot != nil && isRunnable(snapshot)
	}
	needsStacks := func(client heartbeat.Client) bool {
		return canAnswer(client) && lacksPythonStacks(snapshotByPID[client.PID])
	}

	for pid, answer := range a.askClients(ctx, heartbeat.TopicStacks, needsStacks) {
		if answer.Stacks != nil {
			addStacksFromHook(snapshotByPID[pid], answer.Stacks)
		}
	}
	stateByPID := map[int]diagnose.PythonState{}
	answers := a.askClients(ctx, heartbeat.TopicState, canAnswer)
	for pid, answer := range answers {
		stateByPID[pid] = answer.State
	}
	for pid, published := range a.beats.pageStates() {
		snapshot := snapshotByPID[pid]
		if snapshot == nil {
			continue
		}
		state := stateByPID[pid]
		state.Requests = published.Requests
		state.Failures = published.Failures
		_, hasAnswered := answers[pid]
		if hasAnswered || isRunnable(snapshot) && confirmsReturns(snapshot, published.AssumesHeldGIL) {
			state.Returns = published.Returns
		}
		stateByPID[pid] = state
	}
	for pid, state := range stateByPID {
		stateByPID[pid] = withOuterThreadIDs(state, snapshotByPID[pid])
	}
	return stateByPID
}

// withOuterThreadIDs translates the ids that a process has reported, which differ from ours in a container with its own
// pids.
func withOuterThreadIDs(state diagnose.PythonState, snapshot *stacks.Process) diagnose.PythonState {
	for i, operation := range state.Pending {
		state.Pending[i].Thread = snapshot.OuterID(operation.Thread)
	}
	if len(state.Requests) > 0 {
		requests := map[int]diagnose.Requests{}
		for id, counts := range state.Requests {
			requests[snapshot.OuterID(id)] = counts
		}
		state.Requests = requests
	}
	return state
}

// isRunnable reports whether a process is neither stopped nor dead.
func isRunnable(snapshot *stacks.Process) bool {
	return slices.Contains([]string{"R", "S", "D"}, snapshot.State)
}

// confirmsReturns reports whether the stacks of a process that has not answered bear out the Returns on its page. The
// hook's answering thread must still exist, which it does not after an exec. If that thread is assumed to wait for the
// GIL, it must have run no Python code since it went to sleep.
func confirmsReturns(snapshot *stacks.Process, assumesHeldGIL bool) bool {
	for _, thread := range snapshot.Threads {
		if diagnose.IsResponderThread(thread) {
			innermost := thread.Frames[slices.IndexFunc(thread.Frames, stacks.Frame.IsPython)]
			return !assumesHeldGIL || innermost.Function == "futex"
		}
	}
	return false
}

// lacksPythonStacks reports whether the stack reader has had a problem, and has found no Python frame in the main
// thread.
func lacksPythonStacks(snapshot *stacks.Process) bool {
	return snapshot.Problem != "" && !slices.ContainsFunc(snapshot.MainThread().Frames, stacks.Frame.IsPython)
}

// addStacksFromHook replaces the frames of a snapshot's threads with the frames that the hook has sent.
func addStacksFromHook(snapshot *stacks.Process, fromHook []stacks.Thread) {
	snapshot.Problem += "; its Python stacks come from the hook"
	for _, reported := range fromHook {
		i := slices.IndexFunc(snapshot.Threads, func(thread stacks.Thread) bool {
			return thread.ID == snapshot.OuterID(reported.ID)
		})
		if i >= 0 {
			snapshot.Threads[i].Frames = reported.Frames
		}
	}
}

// addVariables adds to the states what the stack reader has found in the variables of Python processes: their
// exceptions, and the rendezvous in which they wait.
func addVariables(stateByPID map[int]diagnose.PythonState, snapshots []stacks.Process) {
	for _, snapshot := range snapshots {
		if snapshot.Uncaught == "" && snapshot.Handling == "" && snapshot.Rendezvous == nil {
			continue
		}
		state := stateByPID[snapshot.PID]
		state.Error = cmp.Or(state.Error, snapshot.Uncaught)
		state.Handling = snapshot.Handling
		state.Rendezvous = snapshot.Rendezvous
		stateByPID[snapshot.PID] = state
	}
}

// Pace asks all of this node's ranks at one moment how many collectives they have issued, and returns their answers by
// rank. A rank that is behind the others in most such samples slows the job down.
func (a *Attempt) Pace(ctx context.Context) map[int]diagnose.PythonState {
	rankByPID := map[int]int{}
	answers := a.askClients(ctx, heartbeat.TopicPace, func(client heartbeat.Client) bool {
		rankByPID[client.PID] = client.Rank
		return client.RankDeclared
	})
	stateByRank := map[int]diagnose.PythonState{}
	for pid, answer := range answers {
		stateByRank[rankByPID[pid]] = answer.State
	}
	return stateByRank
}
