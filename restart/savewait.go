package restart

import (
	"maps"
	"time"
)

const (
	// saveStallTimeout is how long a checkpoint may stand still before its writer counts as stuck.
	saveStallTimeout = 10 * time.Second
	// gapBetweenSaves is how long a job may take to rename one file and open the next.
	gapBetweenSaves = 500 * time.Millisecond
)

// SaveWait decides how long the kill of a job waits for the checkpoints that the job is writing.
type SaveWait struct {
	// Began is when the kill began.
	Began time.Time
	// Timeout is --save-timeout, which bounds all the waiting of one kill. 0 allows any time.
	Timeout time.Duration

	// offsets is what Observe was last given, and lastChange is when the offsets last changed.
	offsets    map[string]int64
	lastChange time.Time
}

// TimedOut reports whether the kill must go on, whatever the job is writing.
func (w *SaveWait) TimedOut(now time.Time) bool {
	return w.Timeout != 0 && now.Sub(w.Began) >= w.Timeout
}

// SawCheckpoint reports whether Observe has ever been given a checkpoint.
func (w *SaveWait) SawCheckpoint() bool { return !w.lastChange.IsZero() }

// Observe takes the write offsets of the checkpoints that are open now, by path. It reports whether the job is still
// saving.
func (w *SaveWait) Observe(now time.Time, offsets map[string]int64) (stillSaving bool) {
	if !maps.Equal(offsets, w.offsets) {
		w.offsets = offsets
		w.lastChange = now
	}
	if !w.SawCheckpoint() {
		return false
	}
	unchangedFor := now.Sub(w.lastChange)
	if len(offsets) == 0 {
		return unchangedFor <= gapBetweenSaves
	}
	return unchangedFor <= saveStallTimeout
}
