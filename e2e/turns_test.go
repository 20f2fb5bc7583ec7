package e2e

// Some tests fill the cores for a minute, and others only wait. Go runs the cases of one test side by side, so a fixed
// number of tests at once either overloads the machine or leaves it idle. With -parallel-when-busy, -parallel is only
// the upper limit, and a further test starts when a core has time for it.

import (
	"flag"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var parallelWhenBusy = flag.Int64("parallel-when-busy", 0,
	"run more than this `number` of tests at once only while the CPU is partly idle; 0 sets no such limit")

var (
	// nextInLine is held by the test that starts next. Tests start one by one, so each sees the load of those before.
	nextInLine   sync.Mutex
	runningTests atomic.Int64
)

// runInParallel is t.Parallel, followed by the wait for the test's turn. The time that Go reports for the test includes
// that wait.
func runInParallel(t *testing.T) {
	t.Helper()
	t.Parallel()
	if *parallelWhenBusy == 0 {
		return
	}
	began := time.Now()
	nextInLine.Lock()
	defer nextInLine.Unlock()
	for runningTests.Load() >= *parallelWhenBusy {
		if cpuHasRoom(t) {
			break
		}
	}
	runningTests.Add(1)
	t.Cleanup(func() { runningTests.Add(-1) })
	t.Logf("waited %.1f s for its turn", time.Since(began).Seconds())
}

// cpuHasRoom watches the machine for a moment, and reports whether a third of a core was idle.
func cpuHasRoom(t *testing.T) bool {
	const interval = 200 * time.Millisecond
	began := time.Now()
	idleBefore := idleTime(t)
	time.Sleep(interval)
	return idleTime(t)-idleBefore > time.Since(began)/3
}

// idleTime returns how long the cores have been idle since the machine started, summed over all cores.
func idleTime(t *testing.T) time.Duration {
	text, err := os.ReadFile("/proc/uptime")
	must(t, err)
	var upSeconds, idleSeconds float64
	_, err = fmt.Sscan(string(text), &upSeconds, &idleSeconds)
	must(t, err)
	return time.Duration(idleSeconds * float64(time.Second))
}
