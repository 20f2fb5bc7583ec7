package gpu

import (
	"math"
	"slices"
	"time"

	"stepwatch/probes"
)

const (
	// A copy between GPUs is too slow if its best rate is under minCopyRate, in bytes a second, and also under half the
	// rate of a copy to the host. So a narrow slot does not make a copy look broken.
	minCopyRate = 1e9
	// copyRepeats is how often each copy is made and checked.
	copyRepeats = 5
	// slowCopyPatience is how long a copy that seems too slow is timed again.
	slowCopyPatience = 500 * time.Millisecond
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
			finding.Check = CopyCheck // an error of the driver during a copy is about the copy too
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
	var finding *probes.Finding
	stuck := copyFinding(probes.Unhealthy, "peer-timeout", "a copy to %s did not finish in time", to.name)
	reportIfStuck(
		func() { finding = measureCopies(from, to) },
		func() { report(ProbeUpdate{Ordinal: from.ordinal, Finding: stuck, Provisional: true}) },
	)
	return finding
}

// measureCopies checks that copies between two connected GPUs arrive whole, and fast enough.
func measureCopies(from, to *probedGPU) *probes.Finding {
	received := make([]uint32, probeWords)
	fastestToGPU := time.Duration(math.MaxInt64)
	fastestToHost := time.Duration(math.MaxInt64)
	for range copyRepeats {
		began := time.Now()
		if failure := from.context.sendResultTo(&to.context); failure != nil {
			return failure
		}
		sent := time.Now()
		if failure := to.context.fetchReceived(received); failure != nil {
			return failure
		}
		fastestToGPU = min(fastestToGPU, sent.Sub(began))
		fastestToHost = min(fastestToHost, time.Since(sent))
		if !slices.Equal(received, from.result) {
			return copyFinding(probes.Unhealthy, "peer-wrong-result", "a copy to %s arrived damaged", to.name)
		}
	}
	rateToHost := copyRate(fastestToHost)
	requiredRate := min(minCopyRate, rateToHost/2)
	// A round of the loop above lasts about one time slice, so a busy machine can take the CPU away during the same
	// copy in every round. Of copies that follow each other directly, some fit into a slice. Each of them counts as no
	// longer than the fastest, so that time without the CPU does not use up the patience.
	var spent time.Duration
	for copyRate(fastestToGPU) < requiredRate && spent < slowCopyPatience {
		began := time.Now()
		if failure := from.context.sendResultTo(&to.context); failure != nil {
			return failure
		}
		fastestToGPU = min(fastestToGPU, time.Since(began))
		spent += fastestToGPU
	}
	rateToGPU := copyRate(fastestToGPU)
	if rateToGPU < requiredRate {
		return copyFinding(probes.Unhealthy, "peer-slow",
			"copies to %s run at %.2f GB/s, and those to the host at %.1f GB/s", to.name, rateToGPU/1e9, rateToHost/1e9)
	}
	return copyFinding(probes.Healthy, "ok", "copies to %s arrive whole, at %.0f GB/s", to.name, rateToGPU/1e9)
}

// copyRate returns the rate, in bytes a second, of a copy of the probe's result that took this long.
func copyRate(took time.Duration) float64 { return probeBytes / took.Seconds() }
