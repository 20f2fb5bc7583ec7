package cluster

// This file probes the nodes after a failure, and merges their reports.

import (
	"context"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

// Probe checks the health of all nodes after a failure.
func (a *Attempt) Probe(cause diagnose.Cause, stepped bool) host.Report {
	l := a.leader
	l.mu.Lock()
	probedBeforeDismissal := l.membership.HasInnerAgents()
	l.mu.Unlock()
	if !probedBeforeDismissal {
		a.probeWorkers(cause, stepped)
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.membership.ManyNodes() {
		return l.ownMember.reports.health
	}
	return mergeHealth(l.membersFor(l.membership.Members()), l.membership.LostNodes())
}

func (a *Attempt) probeWorkers(cause diagnose.Cause, stepped bool) {
	workers := a.leader.selectMembers((*membership.Roster).ToProbe)
	forEach(workers, func(_ int, worker *member) { a.probe(worker, cause, stepped) })
}

// probe checks one node, and keeps the report with the member.
func (a *Attempt) probe(m *member, cause diagnose.Cause, stepped bool) {
	l := a.leader
	call := node.ProbeCall{Call: a.newCall(), Cause: cause, Stepped: stepped}
	health, err := callMember(context.Background(), l, m, l.config.probeCallTimeout(), node.Service.Probe, call)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil && l.attempt == a {
		m.reports.health = health
	}
}

// mergeHealth makes one report with the GPUs of all nodes, and the checks that have not passed. The caller must hold
// Leader.mu.
func mergeHealth(members []*member, lostNodes []string) host.Report {
	var merged host.Report
	type gpuKey struct{ node, uuid string }
	gpuIndexes := map[gpuKey]int{}
	for _, m := range members {
		health := m.reports.health
		fatal := m.reports.status.FatalFault
		if fatal.Found() && !health.Fault().Found() { // The agent has ended before its node could be probed.
			merged.Checks = append(merged.Checks, unhealthy(m.nodeName(), "watch", "fatal", fatal.String()))
		}
		// Agents that share a node may report the same GPU. An unhealthy verdict wins, and an unknown one loses.
		for _, gpu := range health.GPUs {
			gpu.Host = m.nodeName()
			key := gpuKey{node: gpu.Host, uuid: gpu.UUID}
			index, known := gpuIndexes[key]
			if !known {
				gpuIndexes[key] = len(merged.GPUs)
				merged.GPUs = append(merged.GPUs, gpu)
			} else if gpu.Verdict == probes.Unhealthy || merged.GPUs[index].Verdict == probes.Unknown {
				merged.GPUs[index] = gpu
			}
		}
		for _, finding := range health.Checks {
			finding.Host = m.nodeName()
			if finding.Verdict != probes.Healthy {
				merged.Checks = append(merged.Checks, finding)
			}
		}
	}
	for _, name := range lostNodes {
		finding := unhealthy(name, "node", string(diagnose.NodeLost), "it has stopped answering")
		merged.Checks = append(merged.Checks, finding)
	}
	return merged
}

func unhealthy(nodeName, check, reason, message string) probes.Finding {
	return probes.Finding{Host: nodeName, Check: check, Verdict: probes.Unhealthy, Reason: reason, Message: message}
}
