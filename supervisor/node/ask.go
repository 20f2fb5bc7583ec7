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

// answerTimeout is short, since a process whose GIL is held will never answer.
const answerTimeout = 300 * time.Millisecond

// question asks the wanted clients about a topic, and returns their answers by pid. An answer that is too long or
// malformed is used as far as it could be read, and the user is warned.
func (a *Attempt) question(
	ctx context.Context, topic string, wanted func(heartbeat.Client) bool,
) map[int]heartbeat.Answer {
	answers := map[int]heartbeat.Answer{}
	if a.beats == nil {
		return answers
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for pid, text := range a.beats.Ask(ctx, topic, wanted) {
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

// ask gets what only a process itself knows, and fills the gaps in the snapshots with it.
func (a *Attempt) ask(ctx context.Context, snapshots []stacks.Process) map[int]diagnose.PythonState {
	byPID := map[int]*stacks.Process{}
	for i := range snapshots {
		byPID[snapshots[i].PID] = &snapshots[i]
	}
	awake := func(c heartbeat.Client) bool {
		return byPID[c.PID] != nil && slices.Contains([]string{"R", "S", "D"}, byPID[c.PID].State)
	}
	unread := func(c heartbeat.Client) bool {
		return awake(c) && byPID[c.PID].Problem != "" &&
			!slices.ContainsFunc(byPID[c.PID].Main().Frames, func(f stacks.Frame) bool { return !f.Native })
	}
	for pid, answer := range a.question(ctx, "stacks", unread) {
		if answer.Stacks == nil {
			continue
		}
		byPID[pid].Problem += "; its Python stacks come from the hook"
		for _, told := range answer.Stacks {
			threads := byPID[pid].Threads
			if i := slices.IndexFunc(threads, func(t stacks.Thread) bool { return t.ID == told.ID }); i >= 0 {
				threads[i].Frames = told.Frames
			}
		}
	}
	insights := map[int]diagnose.PythonState{}
	for pid, answer := range a.question(ctx, "state", awake) {
		insights[pid] = answer.State
	}
	return insights
}

// addVariables completes the insights with what the snapshots have read from the variables of Python processes.
func addVariables(insights map[int]diagnose.PythonState, snapshots []stacks.Process) {
	for _, p := range snapshots {
		if p.Uncaught == "" && p.Handling == "" && p.Rendezvous == nil {
			continue
		}
		insight := insights[p.PID]
		insight.Error = cmp.Or(insight.Error, p.Uncaught)
		insight.Handling = p.Handling
		insight.Rendezvous = p.Rendezvous
		insights[p.PID] = insight
	}
}

// Pace asks all ranks at one moment how many collectives they have issued, and returns that by rank.
func (a *Attempt) Pace(ctx context.Context) map[int]diagnose.PythonState {
	ranks := map[int]int{}
	answers := a.question(ctx, "pace", func(c heartbeat.Client) bool {
		ranks[c.PID] = c.Rank
		return c.Declared
	})
	insights := map[int]diagnose.PythonState{}
	for pid, answer := range answers {
		insights[ranks[pid]] = answer.State
	}
	return insights
}
