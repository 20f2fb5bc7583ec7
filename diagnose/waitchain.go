package diagnose

import (
	"fmt"
	"maps"
	"slices"

	"stepwatch/probes/nccl"
)

// This file works out which ranks wait for which, from the operations that each rank has issued.

// unnamedOperation is the name of an operation of which only the number is known.
const unnamedOperation = "collective"

// inferPending stands in for PyTorch's flight recorder where that is missing or switched off. A rank that has issued
// more collectives than the slowest member of a communicator is taken to wait in the first of those collectives.
func inferPending(byPID map[int]*rank, communicators []nccl.Communicator) {
	countsByPID := map[int]map[string]int64{}
	for pid, r := range byPID {
		if r.hasPending() {
			return // The flight recorder works.
		}
		if count, known := r.lastIssued[defaultGroup]; known {
			countsByPID[pid] = map[string]int64{unnamedOperation: count}
		}
	}
	if len(communicators) == 0 {
		communicators = []nccl.Communicator{{ID: defaultGroup, Counts: countsByPID}}
	}
	for _, communicator := range communicators {
		inferPendingIn(communicator, byPID)
	}
}

func inferPendingIn(communicator nccl.Communicator, byPID map[int]*rank) {
	var numbers []int
	lowestCounts := map[string]int64{}
	for pid, counts := range communicator.Counts {
		if r := byPID[pid]; r != nil {
			numbers = append(numbers, r.number)
		}
		for name, count := range counts {
			if lowest, known := lowestCounts[name]; !known || count < lowest {
				lowestCounts[name] = count
			}
		}
	}
	members := RankSetOf(numbers)
	for pid, counts := range communicator.Counts {
		r := byPID[pid]
		if r == nil {
			continue
		}
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			// A bare count is used only for a rank that waits in CUDA, where the stack shows no collective.
			isUsable := name != unnamedOperation || r.main.kind == kindCUDA
			if isUsable && counts[name] > lowestCounts[name] {
				op := Operation{Group: communicator.ID, Members: members, Name: name, Number: lowestCounts[name] + 1}
				r.pending = append(r.pending, op)
			}
		}
	}
}

// waitChain is the result of following the waits of a job.
type waitChain struct {
	// culprits are the ranks that are waited for, and that wait for nobody.
	culprits []*rank
	// missedOperation names an operation that the culprits have not joined.
	missedOperation string
	// notes describe the links of the chain, if there is more than one link.
	notes []string
}

// followWaits follows the waits through all process groups. At least one rank must be waiting.
func (s *stall) followWaits() waitChain {
	var chain waitChain
	var links []string
	isCulprit := map[*rank]bool{}
	withPending := filter(s.waiting, (*rank).hasPending)
	for _, waiters := range groupBy(withPending, func(r *rank) string { return r.pending[0].String() }) {
		op := waiters[0].pending[0]
		missing := s.missingFrom(op)
		if len(missing) == 0 {
			continue
		}
		subject := RanksWithVerb(rankNumbers(waiters), "waits", "wait")
		links = append(links, fmt.Sprintf("%s in %s for %s", subject, op, FormatRanks(rankNumbers(missing))))
		for _, r := range missing {
			if !r.waitsForOthers() {
				isCulprit[r] = true
				chain.missedOperation = op.String()
			}
		}
	}
	if len(isCulprit) == 0 {
		// Without counts, every rank that does not wait is a suspect, and has missed what most ranks wait in.
		sets := groupBy(s.waiting, (*rank).waitsIn)
		largest := sets[len(sets)-1]
		return waitChain{culprits: s.notWaiting, missedOperation: largest[0].waitsIn()}
	}
	chain.culprits = filter(s.ranks, func(r *rank) bool { return isCulprit[r] })
	if len(links) > 1 {
		chain.notes = firstN(links, maxListed)
	}
	return chain
}

// missingFrom returns the live members of a collective's group that have not issued that collective. It returns
// nothing for a send or a receive.
func (s *stall) missingFrom(op Operation) []*rank {
	if op.P2P {
		return nil
	}
	key := fmt.Sprint(op, op.Members)
	if missing, known := s.missingCache[key]; known {
		return missing
	}
	var missing []*rank
	for number := range op.Members.All() {
		for _, r := range s.ranksNumbered(number) {
			if !r.hasIssued(op) {
				missing = append(missing, r)
			}
		}
	}
	s.missingCache[key] = missing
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

// ranksNumbered returns the live ranks with a number. There are several if that rank was started more than once.
func (s *stall) ranksNumbered(number int) []*rank {
	compare := func(r *rank, number int) int { return r.number - number }
	start, _ := slices.BinarySearchFunc(s.ranks, number, compare)
	end, _ := slices.BinarySearchFunc(s.ranks, number+1, compare)
	return s.ranks[start:end]
}
