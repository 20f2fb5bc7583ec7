package node

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"stepwatch/probes/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/heartbeat"
)

// answerTimeout is short, since a process whose GIL is held will never answer.
const answerTimeout = 300 * time.Millisecond

// hookAnswer is an answer of the Python client.
type hookAnswer struct {
	diagnose.Insight
	Stacks []stacks.Thread `json:"stacks"`
	Locks  []stacks.Thread `json:"locks"`
}

func (a *Attempt) question(ctx context.Context, topic string, wanted func(heartbeat.Client) bool) map[int]hookAnswer {
	answers := map[int]hookAnswer{}
	if a.beats == nil {
		return answers
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for pid, text := range a.beats.Ask(ctx, topic, wanted) {
		var answer hookAnswer
		if json.Unmarshal(text, &answer) == nil {
			answers[pid] = answer
		}
	}
	return answers
}

// ask gets what only a process itself knows, and fills the gaps in the snapshots with it.
func (a *Attempt) ask(ctx context.Context, snapshots []stacks.Process) map[int]diagnose.Insight {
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
		byPID[pid].Problem += "; its Python stacks come from the hook"
		merge(byPID[pid], answer.Stacks, func(t *stacks.Thread, told stacks.Thread) { t.Frames = told.Frames })
	}
	insights := map[int]diagnose.Insight{}
	for pid, answer := range a.question(ctx, "state", awake) {
		insights[pid] = answer.Insight
		merge(byPID[pid], answer.Locks, func(t *stacks.Thread, told stacks.Thread) {
			if t.Lock == nil && told.Lock != nil {
				t.Lock = told.Lock
				t.Lock.Holder = stacks.LockHolder(t.Lock.Inode)
			}
		})
	}
	return insights
}

func merge(p *stacks.Process, told []stacks.Thread, update func(*stacks.Thread, stacks.Thread)) {
	for _, thread := range told {
		if i := slices.IndexFunc(p.Threads, func(t stacks.Thread) bool { return t.ID == thread.ID }); i >= 0 {
			update(&p.Threads[i], thread)
		}
	}
}

// Pace asks all ranks at one moment how many collectives they have issued, and returns that by rank.
func (a *Attempt) Pace(ctx context.Context) map[int]diagnose.Insight {
	ranks := map[int]int{}
	answers := a.question(ctx, "pace", func(c heartbeat.Client) bool {
		ranks[c.PID] = c.Rank
		return c.Declared
	})
	insights := map[int]diagnose.Insight{}
	for pid, answer := range answers {
		insights[ranks[pid]] = answer.Insight
	}
	return insights
}
