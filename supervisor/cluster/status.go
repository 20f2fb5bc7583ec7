package cluster

// This file takes in the statuses of the nodes.

import (
	"context"
	"errors"
	"time"

	"stepwatch/probes/host"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

// nodeReports is what one node has reported in the current attempt.
type nodeReports struct {
	// status is the node's newest status.
	status node.Status
	// progress holds the events that Poll has yet to return.
	progress []machine.Progressed
	// steps is the highest Status.Steps so far.
	steps int
	// noticesReturned is how many of Status.Notices Poll has already returned.
	noticesReturned int
	// health is the result of the node's probe.
	health host.Report
}

// add takes in a status, and reports whether that status is the newest. Statuses can overtake each other, because
// they come with looks too.
func (r *nodeReports) add(status node.Status) bool {
	// The node may have counted steps that never arrived, because a status was lost or the agent has watched its node
	// alone. The latest of those steps then tells the machine that the job has stepped.
	if status.EarlierStep != nil && status.Steps-status.NewSteps() > r.steps {
		r.progress = append(r.progress, *status.EarlierStep)
	}
	r.steps = max(r.steps, status.Steps)
	r.progress = append(r.progress, status.Progress.Events...)
	if status.Sequence < r.status.Sequence {
		return false
	}
	r.status = status
	return true
}

func (r *nodeReports) forMembership() membership.Report {
	report := membership.Report{
		Stepped:       r.steps > 0,
		Cancelled:     r.status.CancelledBy != 0,
		LaunchBlocked: r.status.LaunchBlocked,
		HasFatalFault: r.status.FatalFault.Found(),
	}
	if exit := r.status.Exit; exit != nil {
		report.CommandExited = true
		report.ExitCode = exit.Code
	}
	if result := r.status.Result; result != nil {
		report.ProcessesGone = true
		report.HasSurvivors = len(result.Survivors) > 0
		report.UsedMPI = result.UsedMPI
	}
	return report
}

func askStatus(ctx context.Context, service node.Service, call node.StatusCall) (node.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return service.Status(ctx, call)
}

// takeStatus takes in a member's status. A status of another attempt changes nothing.
func (l *Leader) takeStatus(m *member, status node.Status) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.attempt == nil || status.Attempt != l.attempt.numberOnNodes {
		return
	}
	isNewest := m.reports.add(status)
	if isNewest && m.isAgent() {
		m.clockSkew = time.Since(status.Time)
	}
	report := m.reports.forMembership()
	if report != m.state.Report {
		l.handle(membership.Reported{Member: m.state.ID, Attempt: l.attempt.number, Report: report})
		l.changed.Broadcast()
	}
}

// followOwnNode hears at once of the end of the leader's own command. Poll takes the progress in between.
func (a *Attempt) followOwnNode() {
	l := a.leader
	call := node.StatusCall{Wait: statusTimeout / 2}
	for {
		status, err := askStatus(l.ctx, l.own, call)
		if errors.Is(err, context.DeadlineExceeded) { // This process has been suspended.
			continue
		}
		if err != nil || status.Attempt != a.numberOnNodes {
			return
		}
		l.takeStatus(l.ownMember, status)
		if status.Result != nil {
			return
		}
		call.After = status.Sequence
	}
}
