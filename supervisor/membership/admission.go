package membership

import (
	"fmt"
	"slices"
	"time"
)

// maxRefusalWarnings bounds the different refusals that the user is told of.
const maxRefusalWarnings = 8

// slot is a position in the job that one agent at a time can hold.
type slot struct {
	slurmStep string
	index     int
}

func (r *Roster) slotOf(agent Identity) slot {
	if r.hasPeers() { // Each peer may have its own srun, so the Slurm step is ignored.
		return slot{index: agent.Index}
	}
	return slot{slurmStep: agent.SlurmStep, index: agent.Index}
}

// admit answers an agent that asks to join.
func (r *Roster) admit(now time.Time, agent Identity) {
	if reason := r.whyIncompatible(agent); reason != "" {
		r.refuse(agent, Refuse{Reason: reason})
		return
	}
	holder := r.bySlot[r.slotOf(agent)]
	switch {
	case holder != nil && holder.Identity.Instance == agent.Instance:
		r.emit(Admit{Member: holder})
	case r.isTooLate(agent):
		r.refuse(agent, Refuse{Reason: "its attempt is over", AttemptOver: true})
	case holder != nil && (r.hasPeers() || holder.Presence != Exited):
		reason := fmt.Sprintf("node %d has joined already, from %s", agent.Index, holder.Identity.Node)
		r.refuse(agent, Refuse{Reason: reason})
	default:
		r.addMember(now, agent)
	}
}

// whyIncompatible returns the reason for which an agent can never join this leader, or "".
func (r *Roster) whyIncompatible(agent Identity) string {
	self := r.config.Self
	switch {
	case agent.Version != self.Version:
		return fmt.Sprintf("the leader runs stepwatch %s, but this node runs %s; install one version on all nodes",
			self.Version, agent.Version)
	case r.hasPeers() && (agent.Size != self.Size || agent.Index == 0):
		return fmt.Sprintf("the leader is node 0 of %d, but this node claims to be node %d of %d; "+
			"give all nodes the same --nodes, and each node its own --node-rank",
			self.Size, agent.Index, agent.Size)
	case r.closed:
		return "the leader is exiting"
	}
	return ""
}

// isTooLate reports whether a new agent's command belongs to an attempt that is over. A new peer always runs attempt 1.
func (r *Roster) isTooLate(agent Identity) bool {
	if r.hasPeers() {
		return r.attempt.ending || r.attempt.number > 1
	}
	return r.attempt.ending || agent.Attempt != r.attempt.number
}

func (r *Roster) refuse(agent Identity, refusal Refuse) {
	r.emit(refusal)
	// A refused agent dials again and again, so the user is told of each reason only once.
	if !r.warnedOfRefusal[refusal.Reason] && len(r.warnedOfRefusal) < maxRefusalWarnings {
		r.warnedOfRefusal[refusal.Reason] = true
		r.warn("warning: %s cannot join: %s", agent.Node, refusal.Reason)
	}
	if r.warnedOfRefusal[refusal.Reason] {
		r.refusedPeers[agent.Index] = true
	}
}

func (r *Roster) addMember(now time.Time, agent Identity) {
	if !r.hasPeers() && r.beginsNextLauncher(agent) {
		r.dropAgents()
	}
	r.lastID++
	member := &Member{ID: r.lastID, Identity: agent, LastHeard: now}
	member.silence.restart(now)
	r.members = append(r.members, member)
	r.byID[member.ID] = member
	r.bySlot[r.slotOf(agent)] = member
	r.sinceLastJoin.restart(now)
	r.emit(Admit{Member: member})
	if r.hasPeers() && r.warnedOfMissing && r.missing() == 0 {
		r.warn("all %d nodes have joined", r.config.Self.Size)
	}
}

// beginsNextLauncher reports whether the leader's command is a script that has gone on to its next srun or mpirun.
func (r *Roster) beginsNextLauncher(agent Identity) bool {
	return !slices.ContainsFunc(r.Agents(), func(earlier *Member) bool {
		return earlier.Identity.SlurmStep == agent.SlurmStep || !earlier.NothingToAwait()
	})
}

// dropAgents leaves the leader's own node as the only member.
func (r *Roster) dropAgents() {
	for _, agent := range r.Agents() {
		agent.Presence = Exited
		delete(r.byID, agent.ID)
		r.emit(Drop{Member: agent.ID})
	}
	r.members = []*Member{r.own()}
	clear(r.bySlot)
}
