package cluster

// This file merges the nodes' statuses into one update about the whole job.

import (
	"cmp"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/slowdown"
)

// JobUpdate is what has happened on all nodes.
type JobUpdate struct {
	// Progress is the progress since the previous JobUpdate.
	Progress []machine.Progressed
	// Phase is the timeout that the job's open phases ask for, or nil.
	Phase *time.Duration
	// Origin is the number of steps that were done before the attempt's first step, or nil if that is unknown.
	Origin *int64
	// Source is where the job's step numbers come from.
	Source node.StepSource
	// Counts are what the step rate is measured from.
	Counts slowdown.Counts
	// Survey is what the nodes have found out about the job's programs.
	Survey node.Survey
	// Warm is what the nodes have reported under --warm-restart.
	Warm WarmUpdate
	// Saving says what the job offers and wants for its checkpoints.
	Saving node.SavingReport
	// NaNLoss is nil unless the job's lines show a loss that stays NaN.
	NaNLoss *node.NaNLoss
	// FatalFault is a fault of the hardware with which the attempt cannot go on.
	FatalFault probes.Fault
	// Signal is a signal that a peer has received from its scheduler, or 0.
	Signal syscall.Signal
}

// Poll merges what the nodes have reported. It does not block.
func (a *Attempt) Poll() JobUpdate {
	l := a.leader
	if status, err := askStatus(l.ctx, l.own, node.StatusCall{}); err == nil {
		l.takeStatus(l.ownMember, status)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	members := l.membersFor(l.membership.Members())
	var update JobUpdate
	for _, m := range members {
		status := &m.reports.status
		update.Progress = a.appendProgress(update.Progress, &m.reports)
		if status.Progress.Phase.Set && !m.state.NothingToAwait() {
			update.Phase = node.LongerTimeout(update.Phase, status.Progress.Phase.Pointer())
		}
		saving := status.Progress.Saving
		if m.state.Presence != membership.Present { // The node's last status would ask for a rescue for ever.
			saving.WantsRescue = false
		}
		update.Saving = update.Saving.Merge(saving)
		// A launcher prints the lines of its tasks too, but their agents know more about the checkpoints.
		if !l.runsOnlyLauncher(m) {
			update.NaNLoss = cmp.Or(update.NaNLoss, status.Progress.NaNLoss)
		}
		if status.FatalFault.Found() && !update.FatalFault.Found() {
			update.FatalFault = status.FatalFault
			if l.membership.ManyNodes() {
				update.FatalFault.Host = m.nodeName()
			}
		}
		if m.isAgent() && l.topology == membership.Peers {
			update.Signal = m.reports.takeSignal(update.Signal)
		}
	}
	update.Origin = mergeOrigins(members, a.stepSource)
	update.Source = a.stepSource
	update.Counts = l.countsOfJob(members)
	update.Survey = l.mergeSurveys(members)
	update.Warm = l.mergeWarmReports(members)
	return update
}

// countsOfJob returns the counts of the first node whose steps come from the best source. One node stands for all,
// because ranks step together, and the counts of several nodes were read at different times. The caller must hold l.mu.
func (l *Leader) countsOfJob(members []*member) slowdown.Counts {
	var best node.StepSource
	var counts slowdown.Counts
	for _, m := range members {
		// A launcher prints the lines of its tasks too, but only their agents know the phases and the saves.
		progress := &m.reports.status.Progress
		if progress.Source > best && !l.runsOnlyLauncher(m) {
			best = progress.Source
			counts = progress.Counts
		}
	}
	return counts
}

// mergeSurveys combines the surveys of all members. The caller must hold l.mu.
func (l *Leader) mergeSurveys(members []*member) node.Survey {
	var merged node.Survey
	for _, m := range members {
		survey := m.reports.status.Progress.Survey
		if m.isAgent() && m.state.NothingToAwait() && !m.state.Failed() { // A script has gone on to its next command.
			survey.Visibility = diagnose.Visibility{HasFramework: survey.Visibility.HasFramework}
		}
		merged.Visibility = merged.Visibility.Merge(survey.Visibility)
		merged.HasPyTorch = merged.HasPyTorch || survey.HasPyTorch
		merged.HasJAX = merged.HasJAX || survey.HasJAX
		merged.UsesOutsideRay = merged.UsesOutsideRay || survey.UsesOutsideRay
		if merged.HookWarning == "" && survey.HookWarning != "" {
			merged.HookWarning = survey.HookWarning
			if l.membership.ManyNodes() {
				merged.HookWarning = m.nodeName() + ": " + survey.HookWarning
			}
		}
	}
	// Where agents are expected, the roster tells of those that are missing. Command.Warning covers a plain srun.
	expectsAgents := len(members) > 1 || l.config.Role.Peers || l.topology == membership.Leaderless
	if !expectsAgents && !l.command.Traits().StartsTasksTogether && l.config.Role.Index == 0 {
		own := l.ownMember.reports.status.Progress.Survey
		merged.RemoteLauncher = own.RemoteLauncher
		merged.RanksElsewhere = own.RanksElsewhere
	}
	return merged
}

// appendProgress moves a node's progress to the list, with the step numbers of the job as a whole.
func (a *Attempt) appendProgress(list []machine.Progressed, reports *nodeReports) []machine.Progressed {
	source := reports.status.Progress.Source
	for _, progress := range reports.progress {
		// Step numbers from a weaker source are ignored, such as those in the launcher's copy of the agents' output.
		if progress.Kind >= machine.ProgressBar && source >= a.stepSource {
			a.stepSource = source
			a.step = progress.Step
		}
		progress.Attempt = a.number
		progress.Step = a.step
		list = append(list, progress)
	}
	reports.progress = reports.progress[:0]
	return list
}

// takeSignal returns the more urgent of a peer's signal and another signal, which may be 0. A notice is returned once.
func (r *nodeReports) takeSignal(other syscall.Signal) syscall.Signal {
	var notice syscall.Signal
	if r.status.Notices > r.noticesReturned {
		r.noticesReturned = r.status.Notices
		notice = syscall.SIGUSR1
	}
	return cmp.Or(r.status.CancelledBy, other, notice)
}

// mergeOrigins returns the highest origin among the nodes whose steps come from the job's source, or nil.
func mergeOrigins(members []*member, jobSource node.StepSource) *int64 {
	var highest *int64
	someNodeIsUnsure := false
	for _, m := range members {
		progress := &m.reports.status.Progress
		switch {
		case progress.Source < jobSource:
		case !progress.Origin.Set:
			someNodeIsUnsure = someNodeIsUnsure || progress.Source > 0
		case highest == nil || progress.Origin.Value > *highest:
			highest = progress.Origin.Pointer()
		}
	}
	// A node reports origin 0 if it has seen nothing loaded. A node that is unsure of its origin may have resumed.
	if someNodeIsUnsure && highest != nil && *highest <= 0 {
		return nil
	}
	return highest
}

// Ranks tells where each rank was in its node's newest status.
func (a *Attempt) Ranks() map[int]node.RankStatus {
	l := a.leader
	l.mu.Lock()
	defer l.mu.Unlock()
	ranks := map[int]node.RankStatus{}
	for _, worker := range l.membersFor(l.membership.Workers()) {
		for _, rank := range worker.reports.status.Progress.Ranks {
			rank.Node = worker.nodeName()
			ranks[rank.Rank] = rank
		}
	}
	return ranks
}
