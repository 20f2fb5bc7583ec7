package slowdown

import (
	"cmp"
	"slices"
	"time"
)

const (
	// A window lasts a fifth of --timeout, within these bounds.
	minWindowLength = time.Second
	maxWindowLength = time.Minute
	// minWindowIntervals makes the windows of a job with long steps longer, so that those steps may differ in length.
	minWindowIntervals = 6
)

// windowLength returns the least time that a window covers. A timeout of 0 allows any time.
func windowLength(timeout time.Duration) time.Duration {
	if timeout == 0 {
		return maxWindowLength
	}
	return min(max(timeout/slowGroups, minWindowLength), maxWindowLength)
}

// window is the sum of some intervals. The zero window is empty.
type window struct {
	began time.Time
	// duration lacks the intervals that were left out. longestInterval is the longest of the others.
	duration        time.Duration
	longestInterval time.Duration
	intervals       int
	steps, batches  float64
}

func windowOf(i interval) window {
	return window{
		began:           i.from.at,
		duration:        i.duration(),
		longestInterval: i.duration(),
		intervals:       1,
		steps:           float64(i.steps()),
		batches:         float64(i.batches()),
	}
}

// sum joins windows that follow each other.
func sum(windows ...window) window {
	var total window
	for _, w := range windows {
		total.began = cmp.Or(total.began, w.began)
		total.duration += w.duration
		total.longestInterval = max(total.longestInterval, w.longestInterval)
		total.intervals += w.intervals
		total.steps += w.steps
		total.batches += w.batches
	}
	return total
}

// lastGroups returns the last windows as count sums of size windows each. It returns nil if there are too few windows.
//
//nolint:unparam // The callers have separate counts, which only happen to be equal.
func lastGroups(windows []window, count, size int) []window {
	if len(windows) < count*size {
		return nil
	}
	var groups []window
	for group := range slices.Chunk(keepLast(windows, count*size), size) {
		groups = append(groups, sum(group...))
	}
	return groups
}

// rate is in steps per second.
func (w window) rate() float64 { return w.steps / w.duration.Seconds() }

func (w window) batchRate() float64 { return w.batches / w.duration.Seconds() }

func byRate(a, b window) int { return cmp.Compare(a.rate(), b.rate()) }

func byDuration(a, b window) int { return cmp.Compare(a.duration, b.duration) }

// isBelow reports whether a window has got less done than a share of what another window has, in the same time. Fewer
// steps from as many batches as before only mean that the job accumulates more gradients.
func (w window) isBelow(share float64, other window) bool {
	return w.rate() < share*other.rate() && w.batchRate() <= share*other.batchRate()
}
