package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/probes/stacks"
)

// This file explains ranks that wait only for each other.

// explainAllWaiting applies if every live rank waits for others.
func (s *stall) explainAllWaiting() Diagnosis {
	if len(s.notWaiting) > 0 {
		return Diagnosis{}
	}
	var d Diagnosis
	if every(s.ranks, (*rank).hasKnownPartners) {
		waits := s.waits()
		d = s.explainRootCauses(rootCauseWaits(waits), waits)
	} else {
		d = s.explainByCalls(s.ranks)
	}
	d.WaitsForUnseenRanks = !s.seesAllRanks() && d.Cause != DeviceHang
	if d.Cause == CollectiveMismatch && !d.WaitsForUnseenRanks && s.isDeadlocked() {
		d.Proof = d.Summary
	}
	return d
}

// explainRootCauses explains the waits at the ends of all chains. The other waiting ranks are their victims.
func (s *stall) explainRootCauses(roots, all []wait) Diagnosis {
	var d Diagnosis
	leftBehind := filter(roots, s.isLeftBehind)
	cycle := filter(roots, func(w wait) bool { return len(w.missing) > 0 })
	switch {
	case len(leftBehind) > 0:
		d = s.explainLeftBehind(leftBehind)
	case len(cycle) > 0:
		d = s.explainCollectiveMismatch(setsByCall(s.waitersOf(cycle)))
	default:
		// Each of these collectives has all its members, so the collectives of two groups say nothing about each other.
		d = s.explainCollectiveHang(s.waitersOf(roots))
		for _, w := range roots {
			if sets := setsByCall(w.waiters); len(sets) > 1 {
				d = s.explainCollectiveMismatch(sets)
			}
		}
	}
	if len(roots) < len(all) {
		d.Notes = append(d.Notes, chainNotes(all)...)
	}
	return d
}

// explainByCalls is for ranks of which only the stacks are known. Ranks that all wait in the same call hang in a
// collective. Otherwise their collectives do not match.
func (s *stall) explainByCalls(ranks []*rank) Diagnosis {
	if sets := setsByCall(ranks); len(sets) > 1 {
		return s.explainCollectiveMismatch(sets)
	}
	return s.explainCollectiveHang(ranks)
}

// awaitedCall is equal for ranks that wait in the same call.
type awaitedCall struct {
	operation  string
	sizes      string
	callSiteID int
}

func (r *rank) awaitedCall() awaitedCall {
	return awaitedCall{r.waitsInNumbered(), r.sizesThatMustMatch(), r.callSiteID}
}

// setsByCall sorts ranks by the call in which they wait, with the smallest set first.
func setsByCall(ranks []*rank) [][]*rank {
	return groupBy(ranks, (*rank).awaitedCall)
}

// sizesThatMustMatch describes the tensors of the rank's collective, unless they may differ from rank to rank.
func (r *rank) sizesThatMustMatch() string {
	if !r.hasPending() || r.pending[0].P2P || r.main.rules.patterns.unevenCollective.Matches(r.pending[0].Name) {
		return ""
	}
	return r.pending[0].Sizes
}

// explainLeftBehind blames the ranks that are still in a collective which their peers have finished. All members have
// issued that collective, so a blamed rank that uses CUDA is waiting for its own GPU.
func (s *stall) explainLeftBehind(waits []wait) Diagnosis {
	culprits := s.waitersOf(waits)
	first := culprits[0]
	d := Diagnosis{Cause: CollectiveHang, Culprits: rankNumbers(culprits)}
	subject := RanksWithVerb(d.Culprits, "is", "are")
	if len(waits) == 1 {
		d.Summary = fmt.Sprintf("%s still in %s, which the other ranks have finished", subject, first.pending[0])
	} else {
		d.Summary = subject + " still in collectives that the other ranks have finished"
	}
	d.Summary += describePlace(d.Culprits, first.shownLocation())
	if first.process.CUDA {
		d.Cause = DeviceHang
		d.Device = s.deviceOf(culprits)
	}
	return d
}

// explainCollectiveHang is for ranks that wait in collectives which all members have joined.
func (s *stall) explainCollectiveHang(ranks []*rank) Diagnosis {
	operation := ranks[0].waitsInNumbered()
	if len(groupBy(ranks, (*rank).waitsInNumbered)) > 1 {
		operation += " and other operations that all their members have joined"
	}
	d := Diagnosis{Cause: CollectiveHang, Notes: s.communicatorNotes()}
	if !s.seesAllRanks() {
		const summary = "the ranks on %s wait in %s, perhaps for a rank on another node"
		d.Summary = fmt.Sprintf(summary, s.coveredNodes(), operation)
		return d
	}
	subject := "all ranks wait"
	if len(ranks) < len(s.ranks) {
		subject = RanksWithVerb(rankNumbers(ranks), "waits", "wait")
	}
	d.Summary = fmt.Sprintf("%s in %s%s; no single culprit", subject, operation, at(ranks[0].shownLocation()))
	d.Notes = append(d.Notes, "if this happens again, check the links between the GPUs, the IOMMU and PCIe ACS")
	return d
}

// explainCollectiveMismatch is for ranks that wait for each other. sets groups those ranks by the call in which they
// wait, with the smallest set first. It blames the ranks outside the largest set, if one set is the largest.
func (s *stall) explainCollectiveMismatch(sets [][]*rank) Diagnosis {
	if len(sets) == 1 { // A rank that sends to itself is a cycle of one.
		return s.explainCollectiveHang(sets[0])
	}
	d := Diagnosis{Cause: CollectiveMismatch, Notes: s.communicatorNotes()}
	var parts []string
	for _, set := range firstN(sets, maxListed) {
		parts = append(parts, describeCall(set, sets))
		d.Notes = append(d.Notes, set[0].otherOperationNotes()...)
	}
	d.Summary = strings.Join(parts, ", but ")

	ranks := slices.Concat(sets...)
	if slices.ContainsFunc(ranks, (*rank).isInNewGroup) {
		d.Summary += "; " + everyRankMustCallNewGroup
		return d
	}
	d.Culprits = rankNumbers(outsideLargestSet(ranks))
	if len(d.Culprits) == 0 {
		d.Summary += "; no single culprit"
	}
	return d
}

// outsideLargestSet returns the ranks whose call differs from that of the largest set of ranks, or nil if two sets are
// the largest. Sends or receives at the same call site count as one call, although each has a peer of its own.
func outsideLargestSet(ranks []*rank) []*rank {
	sets := groupBy(ranks, func(r *rank) awaitedCall {
		call := r.awaitedCall()
		if r.isInCollective() && r.hasPending() && r.pending[0].P2P {
			call.operation = r.pending[0].Name
		}
		return call
	})
	last := len(sets) - 1
	if last == 0 || len(sets[last]) == len(sets[last-1]) {
		return nil
	}
	return slices.SortedFunc(slices.Values(slices.Concat(sets[:last]...)), byNumber)
}

// describeCall says in which call one set of ranks waits, with whatever tells that call from those of the other sets.
func describeCall(set []*rank, sets [][]*rank) string {
	r := set[0]
	text := FormatRanks(rankNumbers(set)) + " in " + r.waitsInNumbered()
	alike := filter(sets, func(other []*rank) bool { return other[0].waitsInNumbered() == r.waitsInNumbered() })
	if len(groupBy(alike, func(other []*rank) string { return other[0].sizesThatMustMatch() })) > 1 {
		text += " of " + r.sizesThatMustMatch()
	}
	if len(groupBy(alike, func(other []*rank) string { return other[0].shownLocation() })) < len(alike) {
		return text + at(distinguishingFrame(r, alike))
	}
	return text + at(r.shownLocation())
}

// at continues a summary with the location of a call, if that location is known.
func at(location string) string {
	if location == "" {
		return ""
	}
	return " at " + location
}

// distinguishingFrame names the innermost stable frame of a rank that not every set of ranks has.
func distinguishingFrame(r *rank, sets [][]*rank) string {
	for _, frame := range r.shown.stableFrames() {
		isSame := func(other stacks.Frame) bool { return other.Function == frame.Function && other.Line == frame.Line }
		hasFrame := func(set []*rank) bool { return slices.ContainsFunc(set[0].shown.thread.Frames, isSame) }
		if frame.Function != "" && !every(sets, hasFrame) {
			return frame.String()
		}
	}
	return r.shownLocation()
}

// otherOperationNotes describes the operations that further threads of a rank have issued in the group in which the
// rank waits. Two threads that share a group issue their operations in another order on each rank.
func (r *rank) otherOperationNotes() []string {
	var notes []string
	for _, thread := range r.process.Threads {
		i := slices.IndexFunc(r.pending, func(op Operation) bool {
			return op.Thread == thread.ID && op.Thread != r.pending[0].Thread && op.Group == r.pending[0].Group
		})
		class := r.main.rules.classifyThread(thread)
		if i < 0 || class.kind != kindCollective {
			continue
		}
		name := "another thread"
		if thread.ID == r.main.thread.ID {
			name = "the main thread"
		}
		notes = append(notes, fmt.Sprintf("%s of rank %d waits in %s%s; give each thread a process group of its own",
			name, r.number, r.pending[i], at(class.location())))
	}
	return notes
}

// isDeadlocked reports whether no rank's operation can ever finish. Different call sites prove nothing. Neither does a
// communicator that is being set up, a send or a receive whose peer is unknown, or data that still moves.
func (s *stall) isDeadlocked() bool {
	isBlocked := func(r *rank) bool {
		return r.isInCollective() && !r.waitsThroughThread && !r.main.isTransferringData()
	}
	if !every(s.ranks, isBlocked) {
		return false
	}
	if every(s.ranks, (*rank).hasPending) {
		// If every pending operation needs another rank to issue it, no rank can go on to do so.
		return every(s.ranks, func(r *rank) bool {
			return every(r.pending, func(op Operation) bool { return s.canNeverFinish(r, op) })
		})
	}
	// Without counts, a proof needs all ranks to be in blocking MPI collectives, and not all in the same one. The ranks
	// in a common collective could still finish among themselves, but would then be seen to transfer data.
	blocksInMPI := func(r *rank) bool { return r.main.wholeGroup && strings.HasPrefix(r.main.operation, "MPI_") }
	return every(s.ranks, blocksInMPI) && len(groupBy(s.ranks, func(r *rank) string { return r.main.operation })) > 1
}

// canNeverFinish reports whether an operation needs a rank that has not issued its part, and that cannot do so.
func (s *stall) canNeverFinish(waiter *rank, op Operation) bool {
	missing := s.missingFrom(waiter, op)
	if op.P2P { // Programs often send and receive on threads of their own.
		maySend := func(thread stacks.Thread) bool { return s.rules.runsJobCode(thread) || isTimer(thread) }
		hasUserThread := func(r *rank) bool { return slices.ContainsFunc(otherThreads(r.process), maySend) }
		return len(missing) > 0 && op.Thread != 0 && !slices.ContainsFunc(missing, hasUserThread)
	}
	return len(missing) > 0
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
		"rank %d has %d NCCL communicators; NCCL deadlocks unless all ranks use them in the same order",
		first.number, count)}
}
