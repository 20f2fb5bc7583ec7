package supervisor

import (
	"context"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/machine"
)

// statePatience is how long we wait for the file server that has the user's state.
const statePatience = 10 * time.Second

// check finds out whether the job should start on this node.
func (s *supervisor) check() {
	go func() {
		memory := make(chan restart.Budget, 1)
		go func() { memory <- s.recallInTime() }()

		var requeue *cordon.Requeue
		if !s.config.Machine.Observe && s.relieved == nil {
			guard.Run("reading the list of bad nodes", func() { requeue = s.config.Cordon.LeaveIfCordoned(s.ctx, s.config.Node.Name, s.tell) })
		}
		if requeue != nil {
			s.post(func() {
				s.requeue = requeue
				s.handle(machine.Checked{Avoided: true})
			})
			return
		}

		var health host.Report
		guard.Run("checking the node", func() { health = s.nodes.Check(s.ctx) })
		checked := machine.Checked{Fault: health.Fault(), Budget: <-memory}
		s.post(func() {
			if checked.Fault.Found() {
				s.guardReport("reporting an incident", func() { s.open().AddHealth(health) })
			}
			s.handle(checked)
		})
	}()
}

// recallInTime is recall with a deadline.
func (s *supervisor) recallInTime() restart.Budget {
	memory := guard.WithTimeout(cordon.StartPatience, nil, func() *restart.Budget { return new(s.recall()) })
	if memory == nil {
		s.tell("warning: the state folder does not answer, so the restart budget begins anew")
		return restart.Budget{}
	}
	return *memory
}

func (s *supervisor) claim() {
	blamed := s.open().BlamedNodes()
	go func() {
		claimed := machine.CordonReserved{Refusal: "stepwatch has had an internal error"}
		guard.Run("cordoning a node", func() { claimed = s.claimNodes(blamed) })
		s.post(func() { s.handle(claimed) })
	}()
}

func (s *supervisor) claimNodes(blamed []string) (claimed machine.CordonReserved) {
	for _, name := range blamed {
		refusal := guard.WithTimeout(statePatience, nil, func() error { return s.config.Cordon.Reserve(name) })
		if refusal != nil {
			claimed.Refusal = refusal.Error()
		}
	}
	claimed.Spare = claimed.Refusal == "" && s.nodes.ReplaceNodes(blamed)
	return claimed
}

// leave cordons the nodes of an incident, and prepares the requeue if there is to be one. It runs off the loop.
func (s *supervisor) leave(ctx context.Context, incident record.Incident, requeues bool) {
	s.guardReport("cordoning a node", func() { s.cordonNodes(ctx, incident, requeues) })
}

func (s *supervisor) cordonNodes(ctx context.Context, incident record.Incident, requeues bool) {
	config, blamed := s.config.Cordon, incident.BlamedNodes()
	if incident.Cause == diagnose.NodeLost { // silence is reason to keep off a node, but not to take it from others
		config.Mode = cordon.Avoid
	}
	for _, name := range blamed {
		entry := cordon.Entry{Node: name, Reason: incident.Reason, Run: s.record.Dir(), Evidence: evidence(incident, name)}
		bounded := guard.WithTimeout(statePatience+cordon.SchedulerPatience, false, func() bool { return config.Cordon(ctx, entry, s.tell) })
		requeues = requeues && bounded
		incident.Host = name
		s.runHook(ctx, "--on-cordon", s.config.OnCordon, incident)
	}
	if !requeues || ctx.Err() != nil {
		return
	}
	requeue, err := cordon.PlanRequeue(ctx, append(blamed, s.nodes.ReplacedNodes()...)...)
	if err != nil {
		s.tell(err.Error())
	}
	s.post(func() { s.requeue = requeue })
}

// evidence returns what an incident holds against one node.
func evidence(incident record.Incident, node string) []probes.Finding {
	findings := slices.Clone(incident.Checks)
	for _, g := range incident.GPUs {
		for _, finding := range g.Findings {
			finding.Host, finding.Message = g.Host, g.String()+": "+finding.Message
			findings = append(findings, finding)
		}
	}
	findings = slices.DeleteFunc(findings, func(f probes.Finding) bool { return f.Verdict != probes.Unhealthy || f.Host != "" && f.Host != node })
	if len(findings) == 0 {
		return []probes.Finding{{Check: "job", Verdict: probes.Unhealthy, Reason: string(incident.Cause), Message: incident.Summary}}
	}
	return findings
}
