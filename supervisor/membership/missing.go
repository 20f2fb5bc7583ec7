package membership

import (
	"fmt"
	"time"

	"stepwatch/diagnose"
)

// peerJoinTimeout is how long after the last join the leader warns of the peers that are still missing. It is longer
// than SilenceTimeout, because a scheduler may start peers one by one.
const peerJoinTimeout = 30 * time.Second

// missing counts the agents that were started and have not joined. The leader learns the number of inner agents from
// those that have joined.
func (m *Machine) missing() int {
	if !m.ManyNodes() {
		return 0
	}
	workers := m.Workers()
	newest := workers[len(workers)-1]
	return max(newest.Identity.Size-len(workers), 0)
}

// warnOfOverdueAgents warns, once in a run, of the agents that should have joined by now.
func (m *Machine) warnOfOverdueAgents(now time.Time) {
	waited := m.sinceLastJoin.read(now)
	if m.closed || m.warnedOfMissing || m.missing() == 0 {
		return
	}
	switch {
	case m.hasPeers() && waited >= peerJoinTimeout:
		m.warnOfMissingPeers()
	case !m.hasPeers() && m.config.StartsTasksTogether && waited >= SilenceTimeout:
		m.warnedOfMissing = true
		m.warn("warning: no agent has joined for %d of the tasks, so their stacks and GPUs are not watched, "+
			"and a stall may go unnoticed; check that their nodes can run %s and reach this node",
			m.missing(), m.config.Binary)
	}
}

// warnOfMissingPeers names the peers that have not joined. It leaves out a peer that was refused, because the warning
// about that refusal had the better remedy.
func (m *Machine) warnOfMissingPeers() {
	if m.closed || m.warnedOfMissing {
		return
	}
	var indexes []int
	for index := 1; index < m.config.Self.Size; index++ {
		if m.bySlot[slot{index: index}] == nil && !m.refusedPeers[index] {
			indexes = append(indexes, index)
		}
	}
	if len(indexes) == 0 {
		return
	}
	m.warnedOfMissing = true
	remedy := "check that every task runs stepwatch, shares this home folder and can reach " + m.config.Self.Node
	if m.config.Address != "" {
		remedy = fmt.Sprintf("check that stepwatch runs there with --nodes %d, can reach %s, "+
			"and has the same STEPWATCH_SECRET or home folder", m.config.Self.Size, m.config.Address)
	}
	m.warn("warning: %d of the %d nodes did not join (node %s), so the ranks there are not watched "+
		"and the job cannot be restarted; %s",
		len(indexes), m.config.Self.Size, diagnose.FormatRanks(indexes), remedy)
}
