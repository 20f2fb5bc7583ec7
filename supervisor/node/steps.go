package node

import (
	"cmp"
	"slices"
	"time"

	"stepwatch/internal/optional"
	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/record"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/machine"
)

// StepSource is where a step number comes from. Once a source has given a number, the numbers of lower sources are
// ignored, so that the numbers which are shown and compared are all of one kind.
type StepSource int

const (
	noSource StepSource = iota
	fromFile
	fromBar
	fromLine
	fromOptimizer
	fromBeat
)

// String returns the name under which a status shows the source.
func (s StepSource) String() string {
	return [...]string{
		noSource:      record.NoStepsYet,
		fromFile:      record.StepsFromFile,
		fromBar:       record.StepsFromBar,
		fromLine:      record.StepsFromOutput,
		fromOptimizer: record.StepsFromHook,
		fromBeat:      record.StepsFromBeats,
	}[s]
}

// isFromHookOrBeats reports whether the steps come from the hook or from the job's own beats.
func (s StepSource) isFromHookOrBeats() bool { return s >= fromOptimizer }

// progressSigns is what all sources of progress have shown since the last poll.
type progressSigns struct {
	time time.Time
	// generation counts the times that the launcher has replaced its ranks.
	generation int
	heartbeats []heartbeat.Progress
	// output is the strongest sign in the job's output.
	output joblog.ProgressSign
	// watchesOptimizers means that the hook will count the real steps.
	watchesOptimizers   bool
	progressFileChanged bool
	checkpointChanged   bool
}

// stepMerger merges the signs of progress into events that carry one step number for the node. It has no clock and
// reads nothing by itself.
type stepMerger struct {
	attempt int
	// source is the highest source that has given a number, and step is that source's latest number.
	source StepSource
	step   int64
	// generation is the highest generation of ranks that has been reported.
	generation int
	// awaitsStepOfNewRanks means that the ranks have been replaced, and that the new ranks have yet to give a number.
	awaitsStepOfNewRanks bool
	// secondStep is when step first changed after the poll that first set it.
	secondStep time.Time
	// wrapped means that the step numbers have begun again, as at a new epoch, and that no relaunch explains it.
	wrapped bool
}

// merge returns the events for one poll.
func (m *stepMerger) merge(signs progressSigns) []machine.Progressed {
	hadStepped := m.source != noSource
	stepBefore := m.step
	// A step below wrapLimit means that the counter was reset, as at a new epoch. A rank that merely lags behind
	// another is not that far back.
	wrapLimit := stepBefore/2 - 1

	var events []machine.Progressed
	addProgress := func(kind machine.ProgressKind, rank int) {
		events = append(events, machine.Progressed{Kind: kind, Rank: rank})
	}
	addStep := func(kind machine.ProgressKind, rank int, source StepSource, step int64) {
		if source == m.source && step < wrapLimit {
			m.wrapped = true
		}
		if source >= m.source {
			m.source = source
			m.step = step
			m.awaitsStepOfNewRanks = false
		}
		rankStep := optional.Value[int64]{Value: step, Set: source.isFromHookOrBeats() && source == m.source}
		event := machine.Progressed{Kind: kind, Rank: rank, RankStep: rankStep}
		event.OnlyPrinted = source == fromLine && m.source == fromOptimizer
		events = append(events, event)
	}

	if signs.generation > m.generation {
		m.generation = signs.generation
		m.awaitsStepOfNewRanks = true
		addProgress(machine.ProgressRelaunch, launcher.NoRank)
	}
	if m.awaitsStepOfNewRanks && m.source.isFromHookOrBeats() {
		wrapLimit = -1 // New ranks may count from 0, and they report their own origin.
	}

	// The highest number comes last, and so becomes the node's.
	slices.SortFunc(signs.heartbeats, func(a, b heartbeat.Progress) int { return cmp.Compare(a.Step, b.Step) })
	for _, beat := range signs.heartbeats {
		switch beat.Source {
		case heartbeat.Beats:
			addStep(machine.ProgressStep, beat.Rank, fromBeat, beat.Step)
		case heartbeat.Optimizer:
			addStep(machine.ProgressStep, beat.Rank, fromOptimizer, beat.Step)
		default:
			addProgress(machine.ProgressCounter, beat.Rank)
		}
	}

	switch signs.output.Strength {
	case joblog.Nothing:
	case joblog.Text:
		addProgress(machine.ProgressOutput, launcher.NoRank)
	case joblog.OtherCounter:
		addProgress(machine.ProgressCounter, launcher.NoRank)
	case joblog.Bar:
		// A bar may be counting anything, so it is taken for steps only where no optimizer is watched.
		if signs.watchesOptimizers {
			addProgress(machine.ProgressCounter, launcher.NoRank)
		} else {
			addStep(machine.ProgressBar, launcher.NoRank, fromBar, signs.output.Step)
		}
	case joblog.Step:
		addStep(machine.ProgressStep, launcher.NoRank, fromLine, signs.output.Step)
	}

	if signs.progressFileChanged {
		addStep(machine.ProgressStep, launcher.NoRank, fromFile, m.step+1)
	}
	if signs.checkpointChanged {
		addProgress(machine.ProgressCounter, launcher.NoRank)
	}

	if hadStepped && m.step != stepBefore && m.secondStep.IsZero() {
		m.secondStep = signs.time
	}
	for i := range events {
		events[i].Attempt = m.attempt
		events[i].Step = m.step
	}
	return events
}
