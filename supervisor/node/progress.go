package node

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stepwatch/internal/optional"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/output"
	"stepwatch/supervisor/slowdown"
)

// fileWatchPeriod is the interval between checks of the progress files and the checkpoints.
const fileWatchPeriod = 200 * time.Millisecond

// ProgressReport is the answer to Poll.
type ProgressReport struct {
	// Events is the progress since the last poll.
	Events []machine.Progressed
	// Source is where the step numbers come from. It is 0 before the first step.
	Source StepSource
	// Counts are what the step rate is measured from.
	Counts slowdown.Counts
	// Origin is the number of steps that were done before the attempt's first step.
	Origin optional.Value[int64]
	// Phase is the timeout that the job's phases ask for.
	Phase optional.Value[time.Duration]
	// Ranks lists the ranks on this node, by number.
	Ranks []RankStatus
	// Survey is what has been found out about the job's programs.
	Survey Survey
	// Warm says how the attempt started under --warm-restart, and gives the standby's state.
	Warm WarmReport
	// Saving says what the job offers and wants for its checkpoints.
	Saving SavingReport
	// NaNLoss is nil unless the job's lines show a loss that stays NaN.
	NaNLoss *NaNLoss
}

// SavingReport says what a job offers and wants for its checkpoints.
type SavingReport struct {
	// HasSaved means that the attempt is known to have written a checkpoint.
	HasSaved bool
	// OffersRescue means that some rank has offered a rescue.
	OffersRescue bool
	// WantsRescue means that a rank has failed, and that the job's end is being held up for a rescue.
	WantsRescue bool
	// ResubmitsItself means that the job is a RETURNN that stops by itself before its time limit.
	ResubmitsItself bool
}

// Merge combines the reports of two nodes.
func (r SavingReport) Merge(other SavingReport) SavingReport {
	r.HasSaved = r.HasSaved || other.HasSaved
	r.OffersRescue = r.OffersRescue || other.OffersRescue
	r.WantsRescue = r.WantsRescue || other.WantsRescue
	r.ResubmitsItself = r.ResubmitsItself || other.ResubmitsItself
	return r
}

// RankStatus says where a rank runs, and what it is doing.
type RankStatus struct {
	Rank int
	// Node is the name of the rank's node, which the leader fills in.
	Node string
	// Phase is the name of the phase that the rank has declared, or empty.
	Phase string
	// GPU lists the indices of the rank's GPUs.
	GPU string
}

// progressReader reads an attempt's progress from its heartbeats, its output and its files.
type progressReader struct {
	beats         *heartbeats
	lines         *output.Watcher
	progressFiles *output.FileWatcher
	checkpoints   *output.FileWatcher
	census        *census
	run           *runHistory
	launched      time.Time

	// lastAdvanceNanos is when a counter last moved, in Unix nanoseconds. It is atomic because the health monitor
	// reads it while holding a lock of its own.
	lastAdvanceNanos atomic.Int64
	// lastStepNanos is the same for steps.
	lastStepNanos atomic.Int64
	// loopAdvanced means that a look has found a training loop further on, since the last poll.
	loopAdvanced atomic.Bool

	mu      sync.Mutex // guards the fields below
	steps   stepMerger
	counter stepCounter
	// activeRanks has the ranks that have shown any progress.
	activeRanks map[int]bool
	// hasSaved means that the hook or --checkpoint has seen a checkpoint being written.
	hasSaved bool
	// returnn is nil unless the job is RETURNN.
	returnn *returnnTraining
}

// newProgressReader starts to watch an attempt's files, until ctx ends.
func newProgressReader(ctx context.Context, a *Attempt, run *runHistory) *progressReader {
	return &progressReader{
		beats:         a.beats,
		lines:         a.output.lines,
		progressFiles: output.WatchFiles(ctx, a.config.ProgressFiles, fileWatchPeriod),
		checkpoints:   output.WatchFiles(ctx, a.config.Checkpoints, fileWatchPeriod),
		census:        a.processes.census,
		run:           run,
		launched:      time.Now(),
		steps:         stepMerger{attempt: a.number},
		activeRanks:   map[int]bool{},
	}
}

// Poll returns the progress since the last call.
func (a *Attempt) Poll() ProgressReport {
	report := a.progress.poll(a.PID(), a.health.GPUOf)
	report.Survey = a.surveyor.result(report.Source.isFromHookOrBeats())
	report.Warm = a.warm.poll(report.Source != noSource)
	clients := a.beats.clients()
	report.Saving.OffersRescue = a.offersRescue(clients)
	report.Saving.WantsRescue = a.watchHolds(clients)
	report.NaNLoss = a.pollNaNLoss()
	return report
}

// stepsAreCounted reports whether the hook, or the job itself, has reported a step.
func (r *progressReader) stepsAreCounted() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.steps.source.isFromHookOrBeats()
}

// poll returns the progress since the last call. gpuOf lists the GPUs of a process.
func (r *progressReader) poll(commandPID int, gpuOf func(pid int) string) ProgressReport {
	r.mu.Lock()
	defer r.mu.Unlock()
	beats := r.beats.poll() // This comes first, since it also brings the history up to date.
	history := r.beats.history()
	r.noteRETURNN(history.RETURNN)
	signs := progressSigns{
		time:                time.Now(),
		generation:          max(history.Generation, r.census.generation()),
		heartbeats:          beats,
		output:              r.lines.Poll(),
		watchesOptimizers:   r.beats.watchesOptimizers(),
		progressFileChanged: r.progressFiles.Changed(),
		checkpointChanged:   r.checkpoints.Changed(),
	}
	r.hasSaved = r.hasSaved || signs.checkpointChanged || history.Saves > 0
	events := r.steps.merge(signs)
	for _, event := range events {
		if event.Kind != machine.ProgressOutput {
			r.lastAdvanceNanos.Store(signs.time.UnixNano())
		}
		if event.Kind >= machine.ProgressBar {
			r.lastStepNanos.Store(signs.time.UnixNano())
		}
		if event.Rank != launcher.NoRank {
			r.activeRanks[event.Rank] = true
		}
	}
	// A look finds a loop's advance only long after it has happened, so that does not count for lastAdvance.
	if r.loopAdvanced.Swap(false) {
		advance := machine.Progressed{Kind: machine.ProgressCounter, Rank: launcher.NoRank}
		advance.Attempt = r.steps.attempt
		events = append(events, advance)
	}
	if r.steps.wrapped {
		r.run.stepsWrap.Store(true)
	}

	clients := r.beats.clients()
	ranks := r.rankStatuses(clients, gpuOf)
	if len(ranks) == 0 {
		ranks = []RankStatus{{Rank: r.census.fallbackRank, GPU: gpuOf(commandPID)}}
	}
	origin, _ := r.originEvidence(history).Origin()
	return ProgressReport{
		Events: events,
		Source: r.steps.source,
		Counts: r.counter.count(signs, r.beats.totals(), firstPhase(clients)),
		Origin: origin,
		Phase:  optional.FromPointer(longestPhaseTimeout(clients)),
		Ranks:  ranks,
		Saving: SavingReport{HasSaved: r.hasSaved, ResubmitsItself: r.returnn != nil && r.returnn.config.Resubmits},
	}
}

// step returns the node's latest step number, or nil before the first step.
func (r *progressReader) step() *int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.steps.source == noSource {
		return nil
	}
	return new(r.steps.step)
}

// lastAdvance returns when a counter last moved. Before any has, it returns the start of Unix time.
func (r *progressReader) lastAdvance() time.Time { return time.Unix(0, r.lastAdvanceNanos.Load()) }

// rankStatuses lists the ranks that are connected or have shown progress. The caller must hold r.mu.
func (r *progressReader) rankStatuses(clients []heartbeat.Client, gpuOf func(pid int) string) []RankStatus {
	statuses := map[int]RankStatus{}
	for rank := range r.activeRanks {
		statuses[rank] = RankStatus{Rank: rank}
	}
	jobHasRanks := len(statuses) > 0 || slices.ContainsFunc(clients, hasRank)
	for _, client := range clients {
		if client.Closed || !standsForRank(client, jobHasRanks) {
			continue
		}
		rank := r.census.rankOrFallback(client)
		statuses[rank] = RankStatus{
			Rank:  rank,
			Phase: cmp.Or(client.Phase.Name, statuses[rank].Phase),
			GPU:   cmp.Or(gpuOf(client.PID), statuses[rank].GPU),
		}
	}
	return slices.SortedFunc(maps.Values(statuses), func(a, b RankStatus) int { return a.Rank - b.Rank })
}

// firstPhase returns the name of the first open phase of any client, or "".
func firstPhase(clients []heartbeat.Client) string {
	for _, client := range clients {
		if !client.Closed && client.Phase.Name != "" {
			return client.Phase.Name
		}
	}
	return ""
}

// longestPhaseTimeout returns the longest timeout of the open phases, since all ranks may wait for any one of them.
func longestPhaseTimeout(clients []heartbeat.Client) *time.Duration {
	var longest *time.Duration
	for _, client := range clients {
		if !client.Closed {
			longest = LongerTimeout(longest, client.Phase.Timeout)
		}
	}
	return longest
}

// LongerTimeout returns the longer of two timeouts. A nil timeout is not set, and a timeout of 0 allows any time.
func LongerTimeout(a, b *time.Duration) *time.Duration {
	switch {
	case a == nil:
		return b
	case b == nil || *a == 0:
		return a
	case *b == 0 || *b > *a:
		return b
	}
	return a
}
