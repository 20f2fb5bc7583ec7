package supervisor

import (
	"context"
	"slices"
	"time"

	"stepwatch/probes"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/record"
)

// statePatience is how long we wait for the file server that has the user's state.
const statePatience = 10 * time.Second

// within returns what work does, or fallback if that takes too long. work is then left to itself.
func within[T any](patience time.Duration, fallback T, work func() T) T {
	result := make(chan T, 1)
	go func() { result <- work() }()
	select {
	case value := <-result:
		return value
	case <-time.After(patience):
		return fallback
	}
}

// check finds out whether the job should start on this node.
func (s *supervisor) check() {
	go func() {
		var requeue *cordon.Requeue
		if !s.config.Machine.Observe {
			requeue = within(statePatience, nil, func() *cordon.Requeue { return s.config.Cordon.Arrive(s.ctx, s.config.Node.Name, s.tell) })
		}
		if requeue != nil {
			s.post(func() {
				if !s.cancelled {
					s.requeue = requeue
				}
				s.handle(machine.Checked{Avoided: true})
			})
			return
		}
		health := s.node.Check(s.ctx)
		s.post(func() {
			if health.Fault() != "" {
				s.open().Take(health)
			}
			s.handle(machine.Checked{Fault: health.Fault()})
		})
	}()
}

func (s *supervisor) claim() {
	go func() {
		refusal := within(statePatience, nil, func() error { return s.config.Cordon.Claim(s.config.Node.Name) })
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

	bounded := within(statePatience+cordon.SchedulerPatience, false, func() bool { return s.config.Cordon.Cordon(ctx, entry, s.tell) })
	s.runHook(ctx, "--on-cordon", s.config.OnCordon, incident)
	if !bounded || s.cancelled {
		return
	}
	requeue, err := cordon.PlanRequeue(ctx, entry.Node)
	if err != nil {
		s.tell(err.Error())
	}
	s.post(func() { s.requeue = requeue })
}
