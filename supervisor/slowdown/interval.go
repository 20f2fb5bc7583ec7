package slowdown

import (
	"slices"
	"time"

	"stepwatch/diagnose"
)

// Counts are the running totals of one node in one attempt. Only their differences have a meaning.
type Counts struct {
	// Counter names what Steps counts. It is empty before the first step. Rates of two counters are never compared.
	Counter string
	Steps   int64
	// Batches counts the batches that data loaders have delivered, in training and in evaluations.
	Batches int64
	// Interruptions counts what takes time from the steps: saves, compilations, changes of phase and ends of epochs.
	Interruptions int64
	// Phase is the name of the phase that the job has declared, or is empty.
	Phase string
	// FinishedPrograms counts the programs that have made steps, and that another program has followed.
	FinishedPrograms int
	// FinishedBars counts the progress bars that have given Steps, and that another bar has followed.
	FinishedBars int
}

// reading is the counts at one time.
type reading struct {
	Counts
	at time.Time
}

// interval is the time between two successive readings at which the step count has changed.
type interval struct {
	from, to reading
}

func (i interval) duration() time.Duration { return i.to.at.Sub(i.from.at) }
func (i interval) steps() int64            { return i.to.Steps - i.from.Steps }
func (i interval) batches() int64          { return i.to.Batches - i.from.Batches }
func (i interval) interruptions() int64    { return i.to.Interruptions - i.from.Interruptions }

// isMeasurable reports whether both ends of the interval were read from the same counters.
func (i interval) isMeasurable() bool {
	return i.from.Counter == i.to.Counter && i.steps() >= 0 && i.batches() >= 0 && i.interruptions() >= 0
}

// stepKind tells apart the steps whose rates cannot be compared.
type stepKind struct {
	counter string
	// phase is a declared phase that spans whole steps, or is empty.
	phase string
}

func (i interval) stepKind() stepKind {
	if i.interruptions() > 0 { // The phase may be only a part of each step.
		return stepKind{counter: i.to.Counter}
	}
	return stepKind{counter: i.to.Counter, phase: i.to.Phase}
}

// recentIntervalCount is the number of intervals from which the contents of an ordinary step are known.
const recentIntervalCount = 15

// recentIntervals holds the last intervals. Each has at least one step.
type recentIntervals []interval

func (r *recentIntervals) add(latest interval) {
	*r = keepLast(append(*r, latest), recentIntervalCount)
}

// isOnlyTraining reports whether an interval holds nothing but what its steps ordinarily hold. An evaluation shows as
// a surplus of batches. What a job does in most steps is a part of its training, even if that is a save.
func (r recentIntervals) isOnlyTraining(i interval) bool {
	// A reading can fall into the middle of a step, so an interval may hold a part of one more step.
	steps := float64(i.steps() + 1)
	// Where a batch comes right after a step, intervals of one step can alternate between two batches and none.
	batchesPerStep := max(r.medianPerStep(interval.batches), 1)
	// The counts of batches and of steps may come from different ranks.
	const spareBatches = 1
	return float64(i.batches()) <= steps*batchesPerStep+spareBatches &&
		float64(i.interruptions()) <= steps*r.medianPerStep(interval.interruptions) &&
		!diagnose.NamesEvaluationOrSave(i.stepKind().phase)
}

func (r recentIntervals) medianPerStep(count func(interval) int64) float64 {
	if len(r) == 0 {
		return 0
	}
	perStep := make([]float64, len(r))
	for index, i := range r {
		perStep[index] = float64(count(i)) / float64(i.steps())
	}
	slices.Sort(perStep)
	return perStep[len(perStep)/2]
}

// keepLast returns the last n values, or all of them if there are fewer.
func keepLast[T any](values []T, n int) []T { return values[max(len(values)-n, 0):] }
