package supervisor

import (
	"time"

	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/machine"
)

// This file keeps the job off bad nodes: before its first launch, and after an incident.

// stateFolderTimeout is how long stepwatch waits for the file server that has the user's list of bad nodes.
const stateFolderTimeout = 10 * time.Second

// checkNode finds out whether the job should start on this node, and answers the machine with Checked.
func (r *run) checkNode() {
	go func() {
		budget := make(chan restart.Budget, 1)
		go func() { budget <- r.loadBudgetInTime() }()

		if requeue := r.requeueIfCordoned(); requeue != nil {
			r.post(func() {
				r.requeue = requeue
				r.handle(machine.Checked{Avoided: true})
			})
			return
		}

		var health host.Report
		guard.Run("checking the node", func() { health = r.nodes.Check(r.ctx) })
		input := evidence.Input{Event: machine.Checked{Fault: health.Fault(), Budget: <-budget}}
		r.post(func() {
			if health.Fault().Found() {
				input.Health = &health
				r.guardReporting("reporting an incident", func() { r.incidents.AddHealth(health, time.Now()) })
			}
			r.handleInput(input)
		})
	}()
}

// requeueIfCordoned returns the requeue that takes the job off this node, if the node is on the user's list.
func (r *run) requeueIfCordoned() (requeue *cordon.Requeue) {
	if r.config.Machine.Observe || r.isLeaderlessAgent() {
		return nil
	}
	guard.Run("reading the list of bad nodes", func() {
		requeue = r.config.Cordon.LeaveIfCordoned(r.ctx, r.host, r.postWarning)
	})
	return requeue
}

// reserveCordon asks whether the job may cordon the blamed nodes, and answers the machine with CordonReserved.
func (r *run) reserveCordon() {
	blamed := r.ensureIncident().BlamedNodes()
	go func() {
		answer := machine.CordonReserved{Refusal: "stepwatch has had an internal error"}
		guard.Run("cordoning a node", func() { answer = r.reserveNodes(blamed) })
		r.post(func() { r.handle(answer) })
	}()
}

func (r *run) reserveNodes(blamed []string) (answer machine.CordonReserved) {
	for _, name := range blamed {
		// If the list does not answer in time, the cordon is allowed, since the job cannot run on this node.
		refusal := guard.WithTimeout(stateFolderTimeout, nil, func() error { return r.config.Cordon.Reserve(name) })
		if refusal != nil {
			answer.Refusal = refusal.Error()
		}
	}
	answer.Spare = answer.Refusal == "" && r.nodes.ReplaceNodes(blamed)
	return answer
}

// cordonNodes cordons the nodes that an incident blames. If the run ends with that incident, it also prepares the
// job's requeue. It runs off the loop.
func (r *run) cordonNodes(closed record.Incident, runEnds bool) {
	mayRequeue := runEnds
	var cordoned []string
	for _, planned := range restart.PlanCordon(closed) {
		config := r.config.Cordon
		if planned.AvoidOnly {
			config.Mode = cordon.Avoid
		}
		entry := cordon.Entry{
			Node: planned.Node, Reason: closed.Reason, Run: r.record.Dir(), Evidence: planned.Findings,
		}
		// After a timeout the cordon may not have been counted, and such a job could requeue itself for ever.
		allowsRequeue := guard.WithTimeout(stateFolderTimeout+cordon.SchedulerTimeout, false, func() bool {
			return config.Cordon(r.followUpsCtx, entry, r.postWarning)
		})
		mayRequeue = mayRequeue && allowsRequeue
		cordoned = append(cordoned, planned.Node)

		forNode := closed
		forNode.Host = planned.Node
		r.notify(r.followUpsCtx, incidentNotification("cordon", r.config.Commands.OnCordon, forNode), r.postWarning)
	}
	if !mayRequeue || r.followUpsCtx.Err() != nil {
		return
	}
	requeue, err := cordon.PlanRequeue(r.followUpsCtx, append(cordoned, r.nodes.ReplacedNodes()...)...)
	if err != nil {
		r.postWarning(err.Error())
	}
	r.post(func() { r.requeue = requeue })
}
