package gpu

import (
	"sync"
	"time"
)

const (
	// Work that was given to a GPU is stuck after stuckTicks ticks. It normally takes milliseconds.
	stuckTick  = 100 * time.Millisecond
	stuckTicks = 20
)

// reportIfStuck runs wait, which waits for a GPU, and calls report if wait has not returned after two seconds. Those
// seconds keep a GPU from being blamed when a slow start has used up most of the probe's deadline. The time is counted
// in ticks, so that a suspension of this process counts as only one tick.
func reportIfStuck(wait, report func()) {
	returned := make(chan struct{})
	var counting sync.WaitGroup
	counting.Go(func() {
		for range stuckTicks {
			select {
			case <-returned:
				return
			case <-time.After(stuckTick):
			}
		}
		report()
	})
	wait()
	close(returned)
	counting.Wait()
}
