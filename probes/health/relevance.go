package health

import (
	"slices"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

// This file decides whether a fault has anything to do with the job's trouble. The methods need the lock.

// queuedWorkTime is how long a job may seem to advance after the fault that stops it, since work for a GPU is queued.
const queuedWorkTime = 2 * time.Second

// advancedAfter reports whether the job has gone on advancing after a fault.
func (m *Monitor) advancedAfter(g gpu.GPU, fault probes.Finding) bool {
	occurred, known := m.occurred[[2]string{g.UUID, fault.Reason}]
	return known && m.job != nil && m.job.LastAdvance().Sub(occurred) > queuedWorkTime
}

// explainsHang reports whether a fault proves that a job which waits for a GPU will never go on.
func (m *Monitor) explainsHang(g gpu.GPU, fault probes.Finding) bool {
	switch {
	case fault.Verdict != probes.Unhealthy, m.advancedAfter(g, fault):
		return false
	case fault.Reason == host.IOMMUFault:
		return m.copiesDirectly(g)
	case fault.Reason == gpu.SwitchPortFailed:
		return m.mayUseSwitch()
	}
	return true
}

func (m *Monitor) mayUseSwitch() bool {
	return len(m.possible()) > 1 || m.usage.declaredLocalRanks() > 1 || m.usage.spansNodes(m.config.HasPeers)
}

// downgradeFaults lowers the verdict from Unhealthy to Unknown for each fault that does not prove the node bad.
func (m *Monitor) downgradeFaults(gpus []gpu.GPU, copies peerPlan) {
	copiesFailed := !copies.warnOnly && slices.ContainsFunc(gpus, func(g gpu.GPU) bool {
		return slices.ContainsFunc(g.Findings, func(f probes.Finding) bool { return f.Check == gpu.PeerCheck && f.Verdict == probes.Unhealthy })
	})
	for _, g := range gpus {
		for i, finding := range g.Findings {
			var doubt string
			switch {
			case finding.Verdict != probes.Unhealthy:
			case finding.Check == gpu.PeerCheck && copies.warnOnly:
				doubt = "many platforms cannot copy across a host bridge, and NCCL_P2P_LEVEL=PXB avoids that"
			case finding.Reason == host.IOMMUFault && !copiesFailed:
				doubt = "a program that gives the GPU a bad address causes that too"
			case finding.Reason == gpu.SwitchPortFailed && !m.explainsHang(g, finding):
				doubt = "the job did not depend on that port"
			}
			if doubt != "" {
				g.Findings[i].Verdict = probes.Unknown
				g.Findings[i].Message += "; " + doubt
			}
		}
	}
}
