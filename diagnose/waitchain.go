package diagnose

import (
	"fmt"
	"slices"
)

// This file works out which ranks wait for which, from the operations that each rank has issued.

// maxPendingListed is how many unfinished operations the hook lists at most, for each flight recorder.
const maxPendingListed = 64

// wait is a set of ranks that wait in the same operation, with the ranks that keep this operation from finishing.
type wait struct {
	operation Operation
	waiters   []*rank
	missing   []*rank
}

// String describes the wait, as in "ranks 0-1 wait in all_reduce #7 for rank 2".
func (w wait) String() string {
	subject := RanksWithVerb(rankNumbers(w.waiters), "waits", "wait")
	if w.operation.P2P { // The operation names its peer.
		return fmt.Sprintf("%s in %s", subject, w.operation)
	}
	return fmt.Sprintf("%s in %s for %s", subject, w.operation, FormatRanks(rankNumbers(w.missing)))
}

// describeMissedPart says what one of the missing ranks has failed to do, in words that follow its name.
func (w wait) describeMissedPart(missing *rank) string {
	if !w.operation.P2P {
		return "never joined " + w.operation.String()
	}
	waiter := w.waiters[0]
	isReceive := func(op Operation) bool { return op.P2P && !op.isSend() && op.Peer.Value == missing.number }
	if slices.ContainsFunc(waiter.pending, isReceive) {
		return fmt.Sprintf("never sent what rank %d waits to receive", waiter.number)
	}
	return fmt.Sprintf("never received what rank %d sends", waiter.number)
}

// hasKnownPartners reports whether it is known with which ranks the rank has the operation that it waits in.
func (r *rank) hasKnownPartners() bool {
	return r.hasPending() && (!r.pending[0].P2P || r.pending[0].Peer.Set)
}

// waits returns the waits of all ranks whose partners are known.
func (s *stall) waits() []wait {
	type key struct {
		// operation has the name, the number and the group of a collective.
		operation string
		// p2pRank is set for a send or a receive, which each rank makes by itself.
		p2pRank *rank
	}
	keyOf := func(r *rank) key {
		op := r.pending[0]
		if op.P2P {
			return key{p2pRank: r}
		}
		return key{operation: op.String()}
	}
	var waits []wait
	for _, waiters := range groupBy(filter(s.waiting, (*rank).hasKnownPartners), keyOf) {
		op := waiters[0].pending[0]
		w := wait{operation: op, waiters: waiters, missing: s.heldUpBy(waiters[0], op)}
		// The sends and receives of a batch are listed until all of them have ended, so any may be the unfinished one.
		for _, next := range waiters[0].pending[1:] {
			if !op.P2P || !next.P2P || next.Group != op.Group {
				break
			}
			w.missing = append(w.missing, s.missingFrom(waiters[0], next)...)
		}
		waits = append(waits, w)
	}
	return waits
}

// heldUpBy returns the ranks for which a rank waits in an operation. Those are the ranks that have not issued their
// part of the operation. If all have, they are the ranks whose part is queued behind another operation.
func (s *stall) heldUpBy(waiter *rank, op Operation) []*rank {
	if missing := s.missingFrom(waiter, op); len(missing) > 0 {
		return missing
	}
	return filter(s.partnersIn(op), func(partner *rank) bool {
		return slices.IndexFunc(partner.pending, counterpartOf(waiter, op)) > 0
	})
}

// partnersIn returns the live ranks that take part in an operation: the peer, or all members of the group.
func (s *stall) partnersIn(op Operation) []*rank {
	if op.P2P && op.Peer.Set {
		return s.ranksNumbered(op.Peer.Value)
	}
	if op.P2P {
		return nil
	}
	var members []*rank
	for number := range op.Members.All() {
		members = append(members, s.ranksNumbered(number)...)
	}
	return members
}

// counterpartOf returns a test for the operation with which another rank takes part in a rank's operation.
func counterpartOf(waiter *rank, op Operation) func(Operation) bool {
	return func(other Operation) bool {
		if other.P2P != op.P2P || other.Group != op.Group {
			return false
		}
		if op.P2P {
			return other.isSend() != op.isSend() && (!other.Peer.Set || other.Peer.Value == waiter.number)
		}
		return other.Number == op.Number && other.Name == op.Name
	}
}

// missingFrom returns the live partners that have not issued their part of a rank's operation.
func (s *stall) missingFrom(waiter *rank, op Operation) []*rank {
	if op.P2P {
		return filter(s.partnersIn(op), func(peer *rank) bool {
			return !slices.ContainsFunc(peer.pending, counterpartOf(waiter, op))
		})
	}
	key := fmt.Sprint(op, op.Members)
	missing, known := s.missingCache[key]
	if !known {
		missing = filter(s.partnersIn(op), func(member *rank) bool { return !member.hasIssued(op) })
		s.missingCache[key] = missing
	}
	return missing
}

// hasIssued reports whether the rank has issued a collective. Another operation with the same number does not count.
func (r *rank) hasIssued(op Operation) bool {
	for _, own := range r.pending {
		if !own.P2P && own.Group == op.Group && own.Number == op.Number {
			return own.Name == op.Name
		}
	}
	return r.lastIssued[op.Group] >= op.Number
}

// hasFinished reports whether the rank is known to have got through a collective.
func (r *rank) hasFinished(op Operation) bool {
	isPending := slices.ContainsFunc(r.pending, counterpartOf(r, op))
	// A rank that waits and lists nothing has no flight recorder. A full list may end before the collective.
	isLater := func(own Operation) bool { return !own.P2P && own.Group == op.Group && own.Number > op.Number }
	listIsWhole := len(r.pending) < maxPendingListed && (r.hasPending() || !r.waitsForOthers())
	return r.hasIssued(op) && !isPending && (listIsWhole || slices.ContainsFunc(r.pending, isLater))
}

// isLeftBehind reports whether the ranks of a wait are in a collective that all members of its group have issued, and
// that some have finished. In a reduce or a broadcast a member can finish before another has joined, so all members
// must be in sight.
func (s *stall) isLeftBehind(w wait) bool {
	if len(w.missing) > 0 || w.operation.P2P {
		return false
	}
	members := s.partnersIn(w.operation)
	hasFinished := func(member *rank) bool { return member.hasFinished(w.operation) }
	return len(members) >= len(slices.Collect(w.operation.Members.All())) && slices.ContainsFunc(members, hasFinished)
}

// rootCauseWaits returns the waits at the ends of the chains: those that wait for nobody, and those that wait for each
// other in a cycle. All other waits lead to one of these, or to a rank whose wait is not among the given ones.
func rootCauseWaits(waits []wait) []wait {
	waitOfRank := map[*rank]int{}
	for i, w := range waits {
		for _, r := range w.waiters {
			waitOfRank[r] = i
		}
	}
	// The last vertex of the graph stands for all the ranks that have no wait.
	elsewhere := len(waits)
	successors := make([][]int, len(waits)+1)
	for i, w := range waits {
		for _, r := range w.missing {
			next, hasWait := waitOfRank[r]
			if !hasWait {
				next = elsewhere
			}
			successors[i] = append(successors[i], next)
		}
	}
	var last []wait
	for i, isSink := range inSinkComponent(successors)[:elsewhere] {
		if isSink {
			last = append(last, waits[i])
		}
	}
	return last
}

// waitersOf returns the ranks of some waits, in ascending order.
func (s *stall) waitersOf(waits []wait) []*rank {
	isWaiter := map[*rank]bool{}
	for _, w := range waits {
		for _, r := range w.waiters {
			isWaiter[r] = true
		}
	}
	return filter(s.ranks, func(r *rank) bool { return isWaiter[r] })
}

// chainNotes describes the links of a chain of waits, if there is more than one link.
func chainNotes(waits []wait) []string {
	var links []string
	for _, w := range waits {
		if len(w.missing) > 0 {
			links = append(links, w.String())
		}
	}
	if len(links) < 2 {
		return nil
	}
	return firstN(links, maxListed)
}

// ranksNumbered returns the live ranks with a number. There are several if that rank was started more than once.
func (s *stall) ranksNumbered(number int) []*rank {
	compare := func(r *rank, number int) int { return r.number - number }
	start, _ := slices.BinarySearchFunc(s.ranks, number, compare)
	end, _ := slices.BinarySearchFunc(s.ranks, number+1, compare)
	return s.ranks[start:end]
}
