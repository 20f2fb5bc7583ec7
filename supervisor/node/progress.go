package node

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/optional"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/output"
)

// StepSource is where a step number comes from. A higher one outranks a lower, so that the numbers which
// we show and compare are all of one kind.
type StepSource int

const (
	fromFile StepSource = iota + 1
	fromBar
	fromLine
	fromOptimizer
	fromBeat
)

// progress merges the sources of progress.
type progress struct {
	source     StepSource
	step       int64
	secondStep time.Time
	beaten     map[int]bool // by rank
	generation int          // of the launcher's ranks, as last reported
	advanced   atomic.Int64 // when a counter last moved, in Unix nanoseconds
}

// ProgressReport is the answer to Poll.
type ProgressReport struct {
	Events []machine.Progressed
	// Source is that of the step numbers, and Origin the number of steps that were done before the first.
	Source StepSource
	Origin optional.Value[int64]
	// Phase is the timeout that the job's phases ask for.
	Phase optional.Value[time.Duration]
	Ranks []RankStatus
}

// RankStatus is where a rank is.
type RankStatus struct {
	Rank             int
	Node, Phase, GPU string
}

// seats lists the ranks that are connected or have beaten, or else the command. It needs a.polling.
func (a *Attempt) seats(clients []heartbeat.Client, news []machine.Progressed) (seats []RankStatus) {
	for _, p := range news {
		if p.Rank != launcher.NoRank {
			a.beaten[p.Rank] = true
		}
	}
	known := map[int]RankStatus{}
	for rank := range a.beaten {
		known[rank] = RankStatus{Rank: rank}
	}
	ranked := len(known) > 0 || slices.ContainsFunc(clients, func(c heartbeat.Client) bool { return c.Rank != launcher.NoRank })
	for _, c := range clients {
		if rank := a.census.orFallback(c.Rank); !c.Closed && !c.Child && (c.Rank != launcher.NoRank || !ranked) {
			known[rank] = RankStatus{Rank: rank, Phase: cmp.Or(c.Phase.Name, known[rank].Phase), GPU: cmp.Or(a.health.GPUOf(c.PID), known[rank].GPU)}
		}
	}
	if len(known) == 0 {
		return []RankStatus{{Rank: a.census.fallback, GPU: a.health.GPUOf(a.PID())}}
	}
	return slices.Collect(maps.Values(known))
}

// Poll returns the progress since the last call.
func (a *Attempt) Poll() ProgressReport {
	var news []machine.Progressed
	a.polling.Lock()
	defer a.polling.Unlock()
	var beats []heartbeat.Progress
	if a.beats != nil {
		beats = a.beats.Poll() // This comes first, since it also brings the history up to date.
	}
	history, before, best := a.history(), a.step, a.step
	stepped := a.source != 0
	a.meetRETURNN(history.RETURNN)
	add := func(sign machine.ProgressKind, rank int, from StepSource, step int64) {
		if sign >= machine.ProgressBar && from >= a.source {
			if from == a.source && step < best/2-1 {
				a.wraps.Store(true)
			}
			a.source, a.step = from, step
		}
		if sign != machine.ProgressOutput {
			a.advanced.Store(time.Now().UnixNano())
		}
		news = append(news, machine.Progressed{ForAttempt: machine.ForAttempt{Attempt: a.number}, Kind: sign, Rank: rank, RankStep: optional.Value[int64]{Value: step, Set: from >= fromOptimizer && from == a.source}})
	}
	if generation := max(history.Generation, a.census.generation()); generation > a.generation {
		a.generation, best = generation, 0
		add(machine.ProgressRelaunch, launcher.NoRank, 0, 0)
	}
	clients := a.clients()
	slices.SortFunc(beats, func(x, y heartbeat.Progress) int { return cmp.Compare(x.Step, y.Step) })
	for _, p := range beats {
		switch p.Source {
		case heartbeat.Beats:
			add(machine.ProgressStep, p.Rank, fromBeat, p.Step)
		case heartbeat.Optimizer:
			add(machine.ProgressStep, p.Rank, fromOptimizer, p.Step)
		default:
			add(machine.ProgressActivity, p.Rank, 0, 0)
		}
	}

	// Where optimizers are watched, a bar need not be taken for steps: it may be counting anything.
	switch line := a.lines.Poll(); {
	case line.Strength == output.Text:
		add(machine.ProgressOutput, launcher.NoRank, 0, 0)
	case line.Strength == output.Activity, line.Strength == output.Bar && a.beats != nil && a.beats.Hooked():
		add(machine.ProgressActivity, launcher.NoRank, 0, 0)
	case line.Strength == output.Bar:
		add(machine.ProgressBar, launcher.NoRank, fromBar, line.Step)
	case line.Strength == output.Step:
		add(machine.ProgressStep, launcher.NoRank, fromLine, line.Step)
	}
	if a.files.Changed() {
		add(machine.ProgressStep, launcher.NoRank, fromFile, a.step+1)
	}
	if a.checkpoints.Changed() {
		add(machine.ProgressActivity, launcher.NoRank, 0, 0)
	}
	if stepped && a.step != before && a.secondStep.IsZero() {
		a.secondStep = time.Now()
	}
	for i := range news {
		news[i].Step = a.step
	}
	origin, _ := a.origin(history)
	return ProgressReport{Events: news, Source: a.source, Origin: origin, Phase: optional.FromPointer(longestPhase(clients)), Ranks: a.seats(clients, news)}
}

// longestPhase is the most generous timeout of the open phases, since all ranks may wait for one.
func longestPhase(clients []heartbeat.Client) (longest *time.Duration) {
	for _, client := range clients {
		if !client.Closed {
			longest = Longer(longest, client.Phase.Timeout)
		}
	}
	return longest
}

// Longer returns the more generous of two timeouts, of which 0 allows any time.
func Longer(a, b *time.Duration) *time.Duration {
	if b != nil && (a == nil || *a != 0 && (*b == 0 || *b > *a)) {
		return b
	}
	return a
}

// recentErrors returns the lines that speak of a failure and that the job has not gone on from. The
// margin covers ranks that take a few more steps before they notice.
func (a *Attempt) recentErrors() (recent []diagnose.ErrorLine) {
	const margin = 2 * time.Second
	since := time.Unix(0, a.advanced.Load()).Add(-margin)
	_, lines := a.lines.Lines()
	for _, line := range lines {
		if line.Time.After(since) {
			recent = append(recent, diagnose.ErrorLine{Rank: line.Rank, Text: line.Text})
		}
	}
	return recent
}
