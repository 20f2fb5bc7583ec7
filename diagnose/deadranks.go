package diagnose

import (
	"fmt"
	"slices"

	"stepwatch/launcher"
)

// This file has the rules for a stall in which ranks, or whole nodes, are gone.

// explainLostNode applies if a node does not answer or its stepwatch was killed, unless a visible rank is to blame.
// Silence is no proof: the network may be cut for a short time, or only the node's agent may be stopped.
func (s *stall) explainLostNode() Diagnosis {
	sample := s.sample
	if len(s.notWaiting) > 0 {
		return Diagnosis{}
	}
	var d Diagnosis
	switch {
	case len(sample.SilentNodes) > 0:
		d = d.blameLostNodes(sample.SilentNodes)
		// If no rank is seen to wait, the job may be advancing.
		d.WaitsForUnseenRanks = sample.RanksOutOfSight && len(s.ranks) == 0
	case len(sample.KilledNodes) > 0:
		d = explainKilledNodes(sample.KilledNodes)
		d.Proof = d.Summary
	default:
		return Diagnosis{}
	}
	if !sample.RanksOutOfSight {
		d.Culprits = append(d.Culprits, missingNumbers(sample.WorldSize, setOf(rankNumbers(s.ranks)))...)
	}
	if len(d.Culprits) > 0 {
		d.Summary += " (" + FormatRanks(d.Culprits) + ")"
	}
	return d
}

// explainKilledNodes explains a job whose stepwatch was killed on some nodes, which has ended the ranks of those nodes
// too.
func explainKilledNodes(nodes []string) Diagnosis {
	return Diagnosis{
		Cause:    NodeLost,
		Culprits: []int{},
		Summary:  "stepwatch was killed on " + FormatNodes(nodes) + ", which has ended the ranks there",
		Groups:   []Group{},
		Node:     nodes[0],
	}
}

// explainNoLiveRanks applies if the sample has no live rank.
func (s *stall) explainNoLiveRanks() Diagnosis {
	if len(s.ranks) > 0 {
		return Diagnosis{}
	}
	if s.sample.RanksOutOfSight {
		return Diagnosis{Cause: Unknown, Summary: "the ranks are out of sight"}
	}
	if name := s.findProcessName(launcher.StartsRemoteRanks); name != "" {
		d := ExplainUnseenRanks(name)
		d.WaitsForUnseenRanks = true
		return d
	}
	if first, failed := s.rules.firstFailure(s.sample.RankExits, s.sample.Errors); failed {
		d := s.rules.explainRankExit(first)
		d.Summary += ", but the launcher has not exited" + first.describeOrigin()
		if s.findProcessName(launcher.ExitsWithRanks) != "" {
			d.Proof = d.Summary
		}
		return d
	}
	if len(s.sample.RankExits) > 0 {
		return Diagnosis{
			Cause:               ExitHang,
			Summary:             "all ranks have ended, but the launcher has not",
			NoRetryReason:       onlyExitHangs,
			WaitsForUnseenRanks: !s.seesAllRanks(),
		}
	}
	return Diagnosis{Cause: Unknown, Summary: "no rank is running"}
}

// findProcessName returns the first name of a process that passes a test, or "".
func (s *stall) findProcessName(test func(name string) bool) string {
	for _, p := range s.sample.Processes {
		if test(p.Name) {
			return p.Name
		}
	}
	return ""
}

// explainDeadRank applies if a rank has exited or failed, and that holds up the job.
func (s *stall) explainDeadRank() Diagnosis {
	exits := s.deadRanks()
	var survivors []*rank
	for _, r := range s.ranks {
		if r.exception != "" {
			location := s.sample.PythonStates[r.process.PID].ErrorLocation
			exit := RankExit{Rank: r.number, PID: r.process.PID, Error: r.exception, ErrorLocation: location}
			exits = append(exits, exit)
		} else {
			survivors = append(survivors, r)
		}
	}
	if len(exits) == 0 {
		return s.explainAllAborting()
	}

	survivorsWaitOrExit := every(survivors, func(r *rank) bool { return r.waitsForOthers() || r.isExiting() })
	othersAreHeldUp := len(s.waiting) > 0 && survivorsWaitOrExit
	first, failed := s.rules.firstFailure(exits, s.sample.Errors)
	if !failed {
		if !othersAreHeldUp {
			return Diagnosis{} // The rank has only finished early, and something else holds up the job.
		}
		first = exits[0]
	}
	d := s.rules.explainRankExit(first)
	if len(s.waiting) > 0 {
		subject := RanksWithVerb(rankNumbers(s.waiting), "waits", "wait")
		d.Summary += fmt.Sprintf("; %s in %s", subject, s.waiting[0].waitsIn())
	} else if len(survivors) == 0 {
		d.Summary += ", and cannot exit"
		d.Notes = append(d.Notes, s.stuckRankNotes(s.ranks[0], RankDied)...)
	}
	d.Summary += first.describeOrigin()
	// After a clean exit, the others may not need the dead rank, and may be waiting for a live rank that the sample
	// does not cover. Ray may replace a worker that has died.
	if othersAreHeldUp && (failed || s.seesAllRanks()) && !first.IsRayWorker {
		d.Proof = d.Summary
	}
	return d
}

// explainAllAborting applies if all ranks hang in an abort, and the failure that caused the abort was not seen.
func (s *stall) explainAllAborting() Diagnosis {
	if !every(s.ranks, (*rank).isAborting) {
		return Diagnosis{}
	}
	subject := RanksWithVerb(rankNumbers(s.ranks), "is", "are")
	return Diagnosis{
		Cause:   RankDied,
		Summary: subject + " stuck in an abort after the failure of another rank; only SIGKILL can end such an abort",
	}
}

// deadRanks returns the ranks that should be running on the covered nodes and are not.
func (s *stall) deadRanks() []RankExit {
	sample := s.sample
	var dead []RankExit
	accountedFor := setOf(rankNumbers(s.ranks))
	for _, exit := range sample.RankExits {
		if !accountedFor[exit.Rank] && (sample.WorldSize == 0 || exit.Rank < sample.WorldSize) {
			dead = append(dead, exit)
			accountedFor[exit.Rank] = true
		}
	}
	// A rank that was never seen has died too, if it belongs on these nodes and cannot still appear.
	if sample.WorldSize <= sample.LocalSize && !s.moreRanksMayAppear() {
		for _, number := range missingNumbers(sample.WorldSize, accountedFor) {
			dead = append(dead, RankExit{Rank: number})
		}
	}
	return dead
}

// moreRanksMayAppear reports whether a rank may be yet to start, or may be running without having been recognised.
// That is so during a rendezvous, and while a rank has a live sibling that is not known as a rank.
func (s *stall) moreRanksMayAppear() bool {
	hasUnrecognisedChild := map[int]bool{}
	for _, p := range s.sample.Processes {
		if !isRank(p) && !isDead(p) {
			hasUnrecognisedChild[p.Parent] = true
		}
	}
	return slices.ContainsFunc(s.ranks, func(r *rank) bool {
		return r.isInRendezvous() || hasUnrecognisedChild[r.process.Parent]
	})
}

// missingNumbers returns, in ascending order, the ranks of a job that are not present.
func missingNumbers(worldSize int, present map[int]bool) []int {
	var missing []int
	for number := range min(worldSize, maxWorldSize) {
		if !present[number] {
			missing = append(missing, number)
		}
	}
	return missing
}
