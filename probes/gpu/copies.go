package gpu

import (
	"math"
	"slices"
	"time"

	"stepwatch/probes"
)

const (
	// A copy between GPUs is too slow if its best rate is under minCopyRate, in bytes a second, and also under half the
	// rate of a copy to the host. So a PCIe slot with few lanes does not make a copy look broken.
	minCopyRate = 1e9
	// checkedCopyRounds is how often the data is copied and compared.
	checkedCopyRounds = 5
	// A copy that seems too slow is retried at least minCopyRetries times, and as often as the fastest copy fits into
	// copyRetryBudget. The budget is not wall time, which would run out soonest on the busiest machine.
	minCopyRetries  = 5
	copyRetryBudget = 500 * time.Millisecond
)

// copyAroundRing copies each GPU's result to the next GPU in the ring to which one of the paths leads.
func copyAroundRing(ring []*probedGPU, paths []Path, report func(ProbeUpdate)) {
	for i, from := range ring {
		others := slices.Concat(ring[i+1:], ring[:i])
		next := slices.IndexFunc(others, func(to *probedGPU) bool {
			return slices.ContainsFunc(paths, func(path Path) bool { return path.Connects(from.index, to.index) })
		})
		if next >= 0 {
			finding := checkCopy(from, others[next], report)
			finding.Check = CopyCheck // An error of the driver during a copy is about the copy too.
			report(ProbeUpdate{Ordinal: from.ordinal, Finding: finding})
		}
	}
}

func checkCopy(from, to *probedGPU, report func(ProbeUpdate)) *probes.Finding {
	direct, failure := from.context.connectTo(&to.context)
	if failure != nil {
		return failure
	}
	if !direct {
		return copyFinding(probes.Healthy, "no-peer-access",
			"it has no direct path to %s, so their data goes through the host", to.name)
	}
	stuck := copyFinding(probes.Unhealthy, "peer-timeout", "a copy to %s did not finish in time", to.name)
	test := copyTest{
		from:          from,
		to:            to,
		reportStuck:   func() { report(ProbeUpdate{Ordinal: from.ordinal, Finding: stuck, Provisional: true}) },
		fastestToGPU:  math.MaxInt64,
		fastestToHost: math.MaxInt64,
	}
	return test.run()
}

// copyTest checks that copies between two connected GPUs arrive whole, and fast enough.
type copyTest struct {
	from, to    *probedGPU
	reportStuck func()
	// fastestToGPU and fastestToHost are the shortest times that a copy has taken so far.
	fastestToGPU, fastestToHost time.Duration
}

func (c *copyTest) run() *probes.Finding {
	var failure *probes.Finding
	reportIfStuck(func() { failure = c.copyAndCompare() }, c.reportStuck)
	if failure == nil {
		failure = c.retryWhileTooSlow()
	}
	switch {
	case failure != nil:
		return failure
	case c.isTooSlow():
		return copyFinding(probes.Unhealthy, "peer-slow",
			"copies to %s run at %.2f GB/s, and those to the host at %.1f GB/s",
			c.to.name, copyRate(c.fastestToGPU)/1e9, copyRate(c.fastestToHost)/1e9)
	}
	return copyFinding(probes.Healthy, "ok",
		"copies to %s arrive intact, at %.0f GB/s", c.to.name, copyRate(c.fastestToGPU)/1e9)
}

// copyAndCompare copies the result to the other GPU and from there to the host, and checks the data that arrives.
func (c *copyTest) copyAndCompare() *probes.Finding {
	received := make([]uint32, probeWords)
	for range checkedCopyRounds {
		if failure := c.copyToGPU(); failure != nil {
			return failure
		}
		began := time.Now()
		if failure := c.to.context.fetchReceived(received); failure != nil {
			return failure
		}
		c.fastestToHost = min(c.fastestToHost, time.Since(began))
		if !slices.Equal(received, c.from.result) {
			return copyFinding(probes.Unhealthy, "peer-wrong-result", "a copy to %s arrived damaged", c.to.name)
		}
	}
	return nil
}

// retryWhileTooSlow repeats the copy to the other GPU back to back, until one copy is fast enough. On a busy machine
// the scheduler can interrupt that copy in every round of copyAndCompare, because a round lasts about one time slice.
func (c *copyTest) retryWhileTooSlow() (failure *probes.Finding) {
	for retries := 0; failure == nil && c.isTooSlow(); retries++ {
		if retries >= minCopyRetries && time.Duration(retries)*c.fastestToGPU >= copyRetryBudget {
			break
		}
		reportIfStuck(func() { failure = c.copyToGPU() }, c.reportStuck)
	}
	return failure
}

func (c *copyTest) copyToGPU() *probes.Finding {
	began := time.Now()
	failure := c.from.context.sendResultTo(&c.to.context)
	c.fastestToGPU = min(c.fastestToGPU, time.Since(began))
	return failure
}

func (c *copyTest) isTooSlow() bool {
	return copyRate(c.fastestToGPU) < min(minCopyRate, copyRate(c.fastestToHost)/2)
}

// copyRate converts the duration of one copy to bytes a second.
func copyRate(took time.Duration) float64 { return probeBytes / took.Seconds() }
