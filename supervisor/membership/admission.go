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

func (m *Machine) slotOf(agent Identity) slot {
	if m.hasPeers() { // Each peer may have its own srun, so the Slurm step is ignored.
		return slot{index: agent.Index}
	}
	return slot{slurmStep: agent.SlurmStep, index: agent.Index}
}

// admit answers an agent that asks to join.
func (m *Machine) admit(now time.Time, agent Identity) {
	if reason := m.whyIncompatible(agent); reason != "" {
		m.refuse(agent, Refuse{Reason: reason})
		return
	}
	holder := m.bySlot[m.slotOf(agent)]
	switch {
	case holder != nil && holder.Identity.Instance == agent.Instance:
		m.emit(Admit{Member: holder})
	case m.isTooLate(agent):
		m.refuse(agent, Refuse{Reason: "its attempt is over", AttemptOver: true})
	case holder != nil && (m.hasPeers() || holder.Presence != Exited):
		reason := fmt.Sprintf("node %d has joined already, from %s", agent.Index, holder.Identity.Node)
		m.refuse(agent, Refuse{Reason: reason})
	default:
		m.addMember(now, agent)
	}
}

// whyIncompatible returns the reason for which an agent can never join this leader, or "".
func (m *Machine) whyIncompatible(agent Identity) string {
	self := m.config.Self
	switch {
	case agent.Version != self.Version:
		return fmt.Sprintf("the leader has stepwatch %s, and this node %s; install the same on all",
			self.Version, agent.Version)
	case m.hasPeers() && (agent.Size != self.Size || agent.Index == 0):
		return fmt.Sprintf("the leader is node 0 of %d, and this one says that it is %d of %d",
			self.Size, agent.Index, agent.Size)
	case m.closed:
		return "the leader is exiting"
	}
	return ""
}

// isTooLate reports whether a new agent's command belongs to an attempt that is over. A new peer always runs attempt 1.
func (m *Machine) isTooLate(agent Identity) bool {
	if m.hasPeers() {
		return m.attempt.ending || m.attempt.number > 1
	}
	return m.attempt.ending || agent.Attempt != m.attempt.number
}

func (m *Machine) refuse(agent Identity, refusal Refuse) {
	m.emit(refusal)
	// A refused agent dials again and again, so each reason is told once.
	if !m.warnedOfRefusal[refusal.Reason] && len(m.warnedOfRefusal) < maxRefusalWarnings {
		m.warnedOfRefusal[refusal.Reason] = true
		m.warn("warning: %s cannot join: %s", agent.Node, refusal.Reason)
	}
	if m.warnedOfRefusal[refusal.Reason] {
		m.refusedPeers[agent.Index] = true
	}
}

func (m *Machine) addMember(now time.Time, agent Identity) {
	if !m.hasPeers() && m.beginsNextLauncher(agent) {
		m.dropAgents()
	}
	m.lastID++
	member := &Member{ID: m.lastID, Identity: agent, LastHeard: now}
	member.silence.restart(now)
	m.members = append(m.members, member)
	m.byID[member.ID] = member
	m.bySlot[m.slotOf(agent)] = member
	m.sinceLastJoin.restart(now)
	m.emit(Admit{Member: member})
	if m.hasPeers() && m.warnedOfMissing && m.missing() == 0 {
		m.warn("all %d nodes have joined", m.config.Self.Size)
	}
}

// beginsNextLauncher reports whether the leader's command is a script that has gone on to its next srun or mpirun.
func (m *Machine) beginsNextLauncher(agent Identity) bool {
	return !slices.ContainsFunc(m.Agents(), func(earlier *Member) bool {
		return earlier.Identity.SlurmStep == agent.SlurmStep || !earlier.Done()
	})
}

// dropAgents leaves the leader's own node as the only member.
func (m *Machine) dropAgents() {
	for _, agent := range m.Agents() {
		agent.Presence = Exited
		delete(m.byID, agent.ID)
		m.emit(Drop{Member: agent.ID})
	}
	m.members = []*Member{m.own()}
	clear(m.bySlot)
}
