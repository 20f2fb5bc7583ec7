package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/probes/stacks"
)

// explainAllWaiting applies if every live rank waits for others. Ranks that all wait in the same call hang in a
// collective. Otherwise their collectives do not match.
func (s *stall) explainAllWaiting() Diagnosis {
	if len(s.notWaiting) > 0 {
		return Diagnosis{}
	}
	type call struct {
		operation  string
		callSiteID int
	}
	sets := groupBy(s.ranks, func(r *rank) call { return call{r.waitsInNumbered(), r.callSiteID} })
	if len(sets) == 1 {
		return s.explainCollectiveHang()
	}
	return s.explainCollectiveMismatch(sets)
}

func (s *stall) explainCollectiveHang() Diagnosis {
	operation := s.ranks[0].waitsInNumbered()
	d := Diagnosis{Cause: CollectiveHang, Notes: s.communicatorNotes(), WaitsForUnseenRanks: !s.seesAllRanks()}
	if d.WaitsForUnseenRanks {
		d.Summary = fmt.Sprintf("the ranks on %s wait in %s, perhaps for one on another", s.coveredNodes(), operation)
		return d
	}
	d.Summary = fmt.Sprintf("all ranks wait in %s; no single culprit", operation)
	d.Notes = append(d.Notes, "if this comes back, check the links between the GPUs, the IOMMU and PCIe ACS")
	return d
}

// explainCollectiveMismatch takes the ranks by the call in which they wait, with the smallest set first. It blames
// the ranks outside the largest set, if one set is the largest.
func (s *stall) explainCollectiveMismatch(sets [][]*rank) Diagnosis {
	d := Diagnosis{Cause: CollectiveMismatch, Notes: s.communicatorNotes(), WaitsForUnseenRanks: !s.seesAllRanks()}
	onlyCallSitesDiffer := len(groupBy(s.ranks, (*rank).waitsInNumbered)) == 1
	var parts []string
	for _, set := range firstN(sets, maxListed) {
		part := FormatRanks(rankNumbers(set)) + " in " + set[0].waitsInNumbered()
		if onlyCallSitesDiffer {
			part += " from " + distinguishingFrame(set[0], sets)
		}
		parts = append(parts, part)
	}
	d.Summary = strings.Join(parts, ", but ")

	largest := sets[len(sets)-1]
	secondLargest := sets[len(sets)-2]
	if len(largest) > len(secondLargest) {
		inLargest := setOf(largest)
		d.Culprits = rankNumbers(filter(s.ranks, func(r *rank) bool { return !inLargest[r] }))
	} else {
		d.Summary += "; no single culprit"
	}
	if !d.WaitsForUnseenRanks && s.isDeadlocked() {
		d.Proof = d.Summary
	}
	return d
}

// distinguishingFrame names the innermost stable frame of a rank that not every set of ranks has.
func distinguishingFrame(r *rank, sets [][]*rank) string {
	for _, frame := range r.main.stableFrames() {
		isSame := func(other stacks.Frame) bool { return other.Function == frame.Function && other.Line == frame.Line }
		hasFrame := func(set []*rank) bool { return slices.ContainsFunc(set[0].main.thread.Frames, isSame) }
		if frame.Function != "" && !every(sets, hasFrame) {
			return frame.String()
		}
	}
	return r.main.location()
}

// isDeadlocked reports whether no rank's collective can ever finish. Different call sites prove nothing. Neither does
// a communicator that is being set up, a send or a receive, or data that still moves.
func (s *stall) isDeadlocked() bool {
	if !every(s.ranks, func(r *rank) bool { return r.isInCollective() && !r.main.isTransferringData() }) {
		return false
	}
	if every(s.ranks, (*rank).hasPending) {
		// If every pending operation needs another rank to issue it, no rank can go on to do so.
		lacksAMember := func(op Operation) bool { return len(s.missingFrom(op)) > 0 }
		return every(s.ranks, func(r *rank) bool { return every(r.pending, lacksAMember) })
	}
	// Without counts, it takes ranks that are all in blocking MPI collectives, and not all in the same one. The ranks
	// in a common collective could still finish among themselves, but would then be seen to transfer data.
	blocksInMPI := func(r *rank) bool { return r.main.wholeGroup && strings.HasPrefix(r.main.operation, "MPI_") }
	return every(s.ranks, blocksInMPI) && len(groupBy(s.ranks, func(r *rank) string { return r.main.operation })) > 1
}

// communicatorNotes warns of a known way to deadlock NCCL, if the first rank has several communicators. Each
// communicator has one service thread.
func (s *stall) communicatorNotes() []string {
	first := s.ranks[0]
	isService := func(frame stacks.Frame) bool { return frame.Function == "ncclProxyService" }
	count := 0
	for _, thread := range first.process.Threads {
		if slices.ContainsFunc(thread.Frames, isService) {
			count++
		}
	}
	if count < 2 {
		return nil
	}
	return []string{fmt.Sprintf(
		"rank %d has %d NCCL communicators; using them in different orders on different ranks deadlocks",
		first.number, count)}
}
