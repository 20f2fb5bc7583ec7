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
func (r *Roster) missing() int {
	if !r.ManyNodes() {
		return 0
	}
	workers := r.Workers()
	newest := workers[len(workers)-1]
	return max(newest.Identity.Size-len(workers), 0)
}

// warnOfOverdueAgents warns, once in a run, of the agents that should have joined by now.
func (r *Roster) warnOfOverdueAgents(now time.Time) {
	waited := r.sinceLastJoin.read(now)
	if r.closed || r.warnedOfMissing || r.missing() == 0 {
		return
	}
	switch {
	case r.hasPeers() && waited >= peerJoinTimeout:
		r.warnOfMissingPeers()
	case !r.hasPeers() && r.config.StartsTasksTogether && waited >= SilenceTimeout:
		r.warnedOfMissing = true
		r.warn("warning: no agent has joined for %d of the tasks, so their stacks and GPUs are not watched, "+
			"and a stall may go unnoticed; check that their nodes can run %s and reach this node",
			r.missing(), r.config.Binary)
	}
}

// warnOfMissingPeers names the peers that have not joined. It leaves out a peer that was refused, because the warning
// about that refusal had the better remedy.
func (r *Roster) warnOfMissingPeers() {
	if r.closed || r.warnedOfMissing {
		return
	}
	var indexes []int
	for index := 1; index < r.config.Self.Size; index++ {
		if r.bySlot[slot{index: index}] == nil && !r.refusedPeers[index] {
			indexes = append(indexes, index)
		}
	}
	if len(indexes) == 0 {
		return
	}
	r.warnedOfMissing = true
	remedy := "check that every task runs stepwatch, shares this home folder and can reach " + r.config.Self.Node
	if r.config.Address != "" {
		remedy = fmt.Sprintf("check that stepwatch runs there with --nodes %d, can reach %s, "+
			"and has the same STEPWATCH_SECRET or home folder", r.config.Self.Size, r.config.Address)
	}
	r.warn("warning: %d of the %d nodes did not join (node %s), so the ranks there are not watched "+
		"and the job cannot be restarted; %s",
		len(indexes), r.config.Self.Size, diagnose.FormatRanks(indexes), remedy)
}
