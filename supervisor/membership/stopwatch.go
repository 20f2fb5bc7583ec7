package membership

import (
	"time"

	"stepwatch/supervisor/machine"
)

// stopwatch measures a wait, less the time for which this process was suspended. A process that was stopped for a
// minute must not conclude that everybody else has been silent. The zero stopwatch starts at its first reading.
type stopwatch struct {
	lastReading time.Time
	elapsed     time.Duration
}

func (w *stopwatch) restart(now time.Time) {
	*w = stopwatch{lastReading: now}
}

// read returns the time since the start. Of a gap between two readings, at most machine.MaxGap counts.
func (w *stopwatch) read(now time.Time) time.Duration {
	if !w.lastReading.IsZero() {
		w.elapsed += min(max(now.Sub(w.lastReading), 0), machine.MaxGap)
	}
	w.lastReading = now
	return w.elapsed
}
