package gpu

// #include "cuda.h"
import "C"

import (
	"fmt"
	"math"
	"slices"
	"time"

	"stepwatch/probes"
)

const (
	// PeerCheck is the Check of a finding about a copy between GPUs.
	PeerCheck = "peer"
	// A copy between GPUs is broken if its best rate is under slowPeer, in bytes a second, and under half
	// of that to the host. So neither a narrow slot nor a busy machine makes it look so.
	slowPeer   = 1e9
	peerTrials = 5
)

func peerFinding(verdict probes.Verdict, reason, format string, args ...any) *probes.Finding {
	return &probes.Finding{Check: PeerCheck, Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// copyAround copies each GPU's result to the next GPU to which one of the paths leads.
func copyAround(ring []*trialGPU, paths []Path, report func(Trial)) {
	for i, from := range ring {
		others := slices.Concat(ring[i+1:], ring[:i])
		next := slices.IndexFunc(others, func(to *trialGPU) bool {
			return slices.ContainsFunc(paths, func(path Path) bool { return path.Joins(from.index, to.index) })
		})
		if next >= 0 {
			finding := copyToPeer(from, others[next], report)
			finding.Check = PeerCheck
			report(Trial{Ordinal: from.ordinal, Finding: finding})
		}
	}
}

func copyToPeer(from, to *trialGPU, report func(Trial)) (finding *probes.Finding) {
	var direct C.int
	if result := C.sw_connect(&from.state, &to.state, &direct); result.code != 0 {
		return failure(result)
	}
	if direct == 0 {
		return peerFinding(probes.Healthy, "no-peer-access", "it has no direct path to %s, so their data goes through the host", to.name)
	}
	stuck := peerFinding(probes.Unhealthy, "peer-timeout", "a copy to %s did not finish in time", to.name)
	reportIfStuck(
		func() { finding = measureCopies(from, to) },
		func() { report(Trial{Ordinal: from.ordinal, Finding: stuck, Provisional: true}) },
	)
	return finding
}

func measureCopies(from, to *trialGPU) *probes.Finding {
	received := make([]uint32, probeWords)
	peer, host := time.Duration(math.MaxInt64), time.Duration(math.MaxInt64)
	for range peerTrials {
		began := time.Now()
		result := C.sw_send(&from.state, &to.state)
		sent := time.Now()
		if result.code == 0 {
			result = C.sw_fetch(&to.state, (*C.uint32_t)(&received[0]))
		}
		if result.code != 0 {
			return failure(result)
		}
		peer, host = min(peer, sent.Sub(began)), min(host, time.Since(sent))
		if !slices.Equal(received, from.words) {
			return peerFinding(probes.Unhealthy, "peer-wrong-result", "a copy to %s arrived damaged", to.name)
		}
	}
	rate := func(d time.Duration) float64 { return 4 * probeWords / d.Seconds() }
	if rate(peer) < min(slowPeer, rate(host)/2) {
		return peerFinding(probes.Unhealthy, "peer-slow", "copies to %s run at %.2f GB/s, and those to the host at %.1f GB/s", to.name, rate(peer)/1e9, rate(host)/1e9)
	}
	return peerFinding(probes.Healthy, "ok", "copies to %s arrive whole, at %.0f GB/s", to.name, rate(peer)/1e9)
}
