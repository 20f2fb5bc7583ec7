package supervisor

import (
	"context"
	"slices"
	"time"

	"stepwatch/probes"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/record"
)

// statePatience is how long we wait for the file server that has the user's state.
const statePatience = 10 * time.Second

// check finds out whether the job should start on this node.
func (s *supervisor) check() {
	go func() {
		var requeue *cordon.Requeue
		if !s.config.Machine.Observe {
			requeue = probes.Within(statePatience, nil, func() *cordon.Requeue { return s.config.Cordon.Arrive(s.ctx, s.config.Node.Name, s.tell) })
		}
		if requeue != nil {
			s.post(func() {
				s.requeue = requeue
				s.handle(machine.Checked{Avoided: true})
			})
			return
		}
		health, memory := s.node.Check(s.ctx), probes.Within(statePatience, restart.Memory{}, s.recall)
		s.post(func() {
			if health.Fault() != "" {
				s.open().Take(health)
			}
			s.handle(machine.Checked{Fault: health.Fault(), Memory: memory})
		})
	}()
}

func (s *supervisor) claim() {
	go func() {
		refusal := probes.Within(statePatience, nil, func() error { return s.config.Cordon.Claim(s.config.Node.Name) })
		s.post(func() {
			if refusal != nil {
				s.handle(machine.Claimed{Refusal: refusal.Error()})
			} else {
				s.handle(machine.Claimed{})
			}
		})
	}()
}

// leave cordons the node of an incident, and prepares the requeue. It runs after the loop.
func (s *supervisor) leave(ctx context.Context, incident record.Incident) {
	entry := cordon.Entry{Node: incident.Host, Reason: incident.Reason, Run: s.record.Dir(), Evidence: slices.Clone(incident.Checks)}
	for _, g := range incident.GPUs {
		for _, finding := range g.Findings {
			finding.Message = g.String() + ": " + finding.Message
			entry.Evidence = append(entry.Evidence, finding)
		}
	}
	entry.Evidence = slices.DeleteFunc(entry.Evidence, func(f probes.Finding) bool { return f.Verdict != probes.Unhealthy })
	if len(entry.Evidence) == 0 {
		entry.Evidence = []probes.Finding{{Check: "job", Verdict: probes.Unhealthy, Reason: string(incident.Cause), Message: incident.Summary}}
	}

	bounded := probes.Within(statePatience+cordon.SchedulerPatience, false, func() bool { return s.config.Cordon.Cordon(ctx, entry, s.tell) })
	s.runHook(ctx, "--on-cordon", s.config.OnCordon, incident)
	if !bounded || ctx.Err() != nil {
		return
	}
	requeue, err := cordon.PlanRequeue(ctx, entry.Node)
	if err != nil {
		s.tell(err.Error())
	}
	s.post(func() { s.requeue = requeue })
}
