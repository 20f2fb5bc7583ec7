package diagnose

import (
	"fmt"
	"slices"
	"strings"
)

// everyRankMustCallNewGroup is the remedy for ranks that wait in new_group. PyTorch names each group by counting the
// calls of new_group, so ranks that skip a call look for each other under different names.
const everyRankMustCallNewGroup = "every rank must call new_group for every group, in the same order, " +
	"even for a group that it is not in; no single culprit"

// explainRendezvous applies if all live ranks wait, and some of them wait in a rendezvous that cannot finish.
func (s *stall) explainRendezvous() Diagnosis {
	inRendezvous := filter(s.waiting, (*rank).isInRendezvous)
	if len(inRendezvous) == 0 || len(s.notWaiting) > 0 {
		return Diagnosis{}
	}
	worldSize := s.sample.WorldSize
	present := map[int]bool{}
	var duplicates []int
	for _, r := range s.ranks {
		number := r.number
		if r.rendezvous != nil { // The arguments of init_process_group override the environment.
			number = r.rendezvous.Rank
			worldSize = max(worldSize, r.rendezvous.World)
		}
		if present[number] {
			duplicates = append(duplicates, number)
		}
		present[number] = true
	}
	duplicates = sortedSet(duplicates)
	missing := missingNumbers(worldSize, present)

	var problems []string
	if len(duplicates) > 0 {
		problems = append(problems, RanksWithVerb(duplicates, "has", "have")+" been started more than once")
	}
	if len(missing) > 0 {
		problem := fmt.Sprintf("%s of %d missing on %s", FormatRanks(missing), worldSize, s.coveredNodes())
		problems = append(problems, problem)
	}
	if len(problems) == 0 {
		if len(inRendezvous) < len(s.ranks) {
			return Diagnosis{}
		}
		problems = []string{"all ranks are running, so check the rendezvous address and port; no single culprit"}
		if slices.ContainsFunc(inRendezvous, (*rank).isInNewGroup) {
			problems = []string{everyRankMustCallNewGroup}
		}
	}
	culprits := slices.Concat(duplicates, missing)
	slices.Sort(culprits)
	first := inRendezvous[0]
	return Diagnosis{
		Cause:    Rendezvous,
		Culprits: culprits,
		Summary:  first.waitsIn() + at(first.main.location()) + " cannot finish: " + strings.Join(problems, ", and "),
	}
}
