package cluster

import (
	"context"
	"fmt"
	"slices"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
)

// AttemptResult is what is left on all nodes when an attempt is over.
type AttemptResult struct {
	Ending    diagnose.Ending
	Survivors []stacks.Process
	Resume    restart.ResumeEvidence
	// CannotRestartReason says why the job cannot be started again, whatever has gone wrong.
	CannotRestartReason string
}

// result needs the lock.
func (a *Attempt) result() AttemptResult {
	all := AttemptResult{CannotRestartReason: a.barred(), Ending: diagnose.Ending{ManyNodes: a.spread()}}
	first, unanswering := a.firstToFail(), a.unanswering()
	for i, m := range a.members {
		ending := diagnose.NodeEnding{
			Name: m.Node, LauncherOnly: i == 0 && a.spread() && !a.peers(), ClockSkew: m.skew, Failed: m.failed(), ExitedAt: m.exited,
			FirstToFail: m == first, LastHeard: m.heard, Unanswering: slices.Contains(unanswering, m), FatalFault: m.pulse.Fatal,
		}
		if r := m.pulse.Remains; r != nil {
			ending.Exit = &r.Exit
			for _, p := range r.Survivors {
				if a.spread() {
					p.Host = m.Node
				}
				all.Survivors = append(all.Survivors, p)
			}
			all.Resume = all.Resume.Merge(r.Resume)
		}
		all.Ending.Nodes = append(all.Ending.Nodes, ending)
	}
	return all
}

func (m *member) failed() bool { return m.pulse.Exit != nil && m.pulse.Exit.Code != 0 }

// barred needs the lock.
func (a *Attempt) barred() string {
	absent := slices.DeleteFunc(slices.Clone(a.members), func(m *member) bool {
		return m.presence == present || m.presence == departed && !a.peers()
	})
	blocked := slices.IndexFunc(a.members, func(m *member) bool { return m.pulse.LaunchBlocked })
	switch {
	case blocked >= 0:
		return a.on(a.members[blocked], "the launch of the command is still blocked")
	case a.agent != nil:
		return "this node has no leader, and never restarts alone"
	case len(absent) > 0:
		return "the job cannot start again without " + names(absent)
	case a.peers() && a.missing() > 0:
		return fmt.Sprintf("%d of the %d nodes never joined, and all must restart together", a.missing(), a.config.Role.Size)
	case a.peers() && slices.ContainsFunc(a.members, func(m *member) bool { return m.pulse.Remains != nil && m.pulse.Remains.MPI }):
		return fmt.Sprintf(restartOutside, "srun")
	}
	return a.config.Role.CannotRestartReason
}

// probers picks one member for each set of GPUs: with an agent for each rank, they would get in each
// other's way. One that has seen a fault knows more than its neighbours.
func (a *Attempt) probers(members []*member) map[*member]bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	chosen, covered := map[*member]bool{}, map[[2]string]bool{}
	for _, m := range members {
		if set := [2]string{m.Node, m.GPUs}; m.presence == present && m.disconnected.IsZero() && (!covered[set] || m.pulse.Fatal.Found()) {
			chosen[m], covered[set] = true, true
		}
	}
	return chosen
}

func (a *Attempt) probe(m *member, request Request) {
	if health, err := call(context.Background(), a.Leader, m, "Probe", (*NodeService).Probe, a.request(request)); err == nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		m.health = health
	}
}

// Probe checks all nodes. Inner agents have been probed before they were dismissed.
func (a *Attempt) Probe(cause diagnose.Cause, stepped bool) (all host.Report) {
	request := Request{Cause: cause, Stepped: stepped}
	members := a.all()
	if a.peers() || len(members) == 1 {
		probers := a.probers(members)
		each(members, func(_ int, m *member) {
			if probers[m] {
				a.probe(m, request)
			}
		})
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.spread() {
		return members[0].health
	}
	seen := map[[2]string]int{}
	for _, m := range members {
		if m.pulse.Fatal.Found() && !m.health.Fault().Found() { // it was ended before it could be probed
			all.Checks = append(all.Checks, probes.Finding{Host: m.Node, Check: "watch", Verdict: probes.Unhealthy, Reason: "fatal", Message: m.pulse.Fatal.String()})
		}
		for _, g := range m.health.GPUs {
			g.Host = m.Node
			if i, known := seen[[2]string{m.Node, g.UUID}]; !known {
				seen[[2]string{m.Node, g.UUID}], all.GPUs = len(all.GPUs), append(all.GPUs, g)
			} else if g.Verdict == probes.Unhealthy || all.GPUs[i].Verdict == probes.Unknown {
				all.GPUs[i] = g
			}
		}
		for _, finding := range m.health.Checks {
			if finding.Host = m.Node; finding.Verdict != probes.Healthy {
				all.Checks = append(all.Checks, finding)
			}
		}
	}
	// If most nodes are lost at once, it is more likely that we are the one that is cut off.
	lost := nodesOf(slices.DeleteFunc(slices.Clone(members), func(m *member) bool { return m.presence != silent }))
	if 2*len(lost) <= len(nodesOf(members)) {
		for _, name := range nodesOf(a.unanswering()) {
			all.Checks = append(all.Checks, probes.Finding{Host: name, Check: "node", Verdict: probes.Unhealthy, Reason: string(diagnose.NodeLost), Message: "it has stopped answering"})
		}
	}
	return all
}
