package proc

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestStuckCallsMakeRoomUpToABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := NewThreadLimiter()
		done := make(chan struct{})
		defer close(done)
		var started atomic.Int64
		for range 2 * maxAdmittedCalls {
			go limiter.Run(done, func() {
				started.Add(1)
				<-done
			})
		}
		startedAfter := func(fakeTime time.Duration) int64 {
			time.Sleep(fakeTime)
			synctest.Wait()
			return started.Load()
		}
		expect(t, "at first", startedAfter(0), maxActiveCalls)
		expect(t, "once the first calls are stuck", startedAfter(stuckAfter), 2*maxActiveCalls)
		expect(t, "in the end", startedAfter(time.Hour), maxAdmittedCalls)
	})
}
