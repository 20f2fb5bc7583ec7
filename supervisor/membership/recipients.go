package membership

// This file answers which members a signal, a kill, a probe or a dismissal is for.

import "slices"

// SignalRoute says who gets a signal that the leader has received.
type SignalRoute struct {
	// OwnCommand means that the leader passes the signal to its own command.
	OwnCommand bool
	// Agents are told to pass the signal to their commands.
	Agents []*Member
}

// RouteSignal decides who gets a signal. A launcher passes signals on to inner agents by itself. But srun answers
// TERM by killing its tasks at once, so the agents are told in srun's place if all of them can be reached.
func (r *Roster) RouteSignal(isTERM bool) SignalRoute {
	mayHaveProcesses := func(agent *Member) bool { return !agent.Report.ProcessesGone && agent.Presence != Exited }
	agents := filter(r.Agents(), mayHaveProcesses)
	allReachable := len(agents) > 0 && r.missing() == 0 && !slices.ContainsFunc(agents, isSilent)
	switch {
	case r.hasPeers():
		return SignalRoute{OwnCommand: true, Agents: agents}
	case isTERM && r.config.KillsTasksOnTERM && allReachable:
		return SignalRoute{Agents: agents}
	default:
		return SignalRoute{OwnCommand: true}
	}
}

// ToKill returns the workers whose processes are to be ended. leftovers means that the job has exited by itself.
func (r *Roster) ToKill(leftovers bool) []*Member {
	if r.hasPeers() && leftovers && r.FirstToFail() == nil {
		// All commands that the leader knows of have succeeded. A peer that is cut off may still be finishing.
		return filter(r.members, func(peer *Member) bool { return peer.Report.CommandExited })
	}
	return r.Workers()
}

// ToProbe picks one worker for each set of GPUs, because the probes of agents that share GPUs would disturb each other.
// A worker that has seen a fault knows more than its neighbours, and is always picked.
func (r *Roster) ToProbe() []*Member {
	type gpuSet struct{ node, gpus string }
	covered := map[gpuSet]bool{}
	var picked []*Member
	for _, worker := range r.Workers() {
		set := gpuSet{node: worker.Identity.Node, gpus: worker.Identity.GPUs}
		reachable := worker.Presence == Present && !worker.disconnected()
		if reachable && (!covered[set] || worker.Report.HasFatalFault) {
			covered[set] = true
			picked = append(picked, worker)
		}
	}
	return picked
}

// ToDismiss returns the peers that are to exit with the run's exit code. After a success, a peer that was cut off may
// still be finishing. That peer carries on alone.
func (r *Roster) ToDismiss(exitCode int) []*Member {
	if !r.hasPeers() {
		return nil
	}
	return filter(r.Agents(), func(peer *Member) bool { return exitCode != 0 || peer.Report.ProcessesGone })
}
