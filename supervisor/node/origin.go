package node

import (
	"stepwatch/internal/optional"
	"stepwatch/supervisor/heartbeat"
)

// startingPoint is what an attempt has started from.
type startingPoint struct {
	attempt int
	// origin is the number of steps that were done before the attempt's first, or 0 if that is not known.
	origin int64
	// newestLoad is the time of the newest file that it has loaded, in Unix nanoseconds, or 0.
	newestLoad int64
	// ownFormat means that the attempt has written a checkpoint which --checkpoint has seen but the hook has
	// not.
	ownFormat bool
}

// origin returns the number of steps that were done before this attempt's first, if the attempt's step
// numbers can be compared with those of other attempts. inferred means that the job has not reported an origin,
// and 0 is assumed. The caller must hold a.polling.
func (a *Attempt) origin(history heartbeat.History) (origin optional.Value[int64], inferred bool) {
	if a.wraps.Load() {
		return origin, false
	}
	// A file is taken for the job's own checkpoint if it is newer than all that the first attempt has loaded.
	// A fine-tune that starts over loads the same pretrained weights every time.
	first := a.firstStart.Load()
	if first == nil || first.attempt == a.number {
		first = &startingPoint{}
	}
	loadedCheckpoint := history.NewestLoad > first.newestLoad
	mayHaveResumed := loadedCheckpoint || history.LoadedUndated || history.Origins[heartbeat.Optimizer] > 0

	if told, known := a.toldOrigin(history); known {
		// If a job has resumed but its first step number has not grown, its numbers are relative to an epoch or
		// an attempt.
		relative := told <= 0 && mayHaveResumed || told <= first.origin && loadedCheckpoint
		return optional.Value[int64]{Value: told, Set: !relative}, false
	}
	// A single step may have served only to create the optimizer's state, before a checkpoint is loaded into it.
	watched := a.source == fromOptimizer && a.step > 1 || a.source == 0 && a.beats != nil && a.beats.Hooked()
	loadedFromUnknownSource := history.Loaded && history.NewestLoad == 0
	inferred = watched && !mayHaveResumed && !loadedFromUnknownSource && !first.ownFormat
	return optional.Value[int64]{Set: inferred}, inferred
}

// toldOrigin returns the origin according to the counter from which the attempt's step numbers come.
func (a *Attempt) toldOrigin(history heartbeat.History) (origin int64, known bool) {
	origin, known = history.Origins[heartbeat.Beats]
	switch {
	case known:
	case a.source == fromLine:
		origin, known = a.lines.Origin()
	case a.source == fromOptimizer || a.source == 0:
		origin, known = history.Origins[heartbeat.Optimizer]
	}
	return origin, known
}
