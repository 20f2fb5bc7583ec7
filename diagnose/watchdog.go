package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// This file reads the numbers in the lines of PyTorch's NCCL watchdog, and compares them between the ranks.

var (
	// watchdogWork captures the number, the name and the size of the operation that has timed out.
	watchdogWork = lazy.Compile(`WorkNCCL\((?:SeqNum=(\d+), )?OpType=(\w+)(?:, NumelIn=(\d+))?`)
	// watchdogGroup captures the number that one rank has for a process group, and the name that all ranks have for it.
	watchdogGroup = lazy.Compile(`\[PG (?:ID )?(\d+)(?: PG GUID ([^( ]+))?`)
	// watchdogStatus is printed by the ranks that time out, and by all other ranks once they learn of the timeout.
	watchdogStatus = lazy.Compile(`(?i)last enqueued (?:NCCL )?work: (-?\d+), last completed (?:NCCL )?work: (-?\d+)`)
	// lateRanks captures the ranks that gloo's monitored barrier has waited for.
	lateRanks = lazy.Compile(`Ranks? ([\d, ]+) failed to pass monitoredBarrier`)
	// lateRoot captures, within their group, a rank that sets up a communicator and the rank that it has waited for.
	lateRoot = lazy.Compile(`\[(\d+)\] is setting up NCCL communicator and retrieving ncclUniqueId from \[(\d+)\]`)
)

// watchdogWait is the first operation that one rank could not finish.
type watchdogWait struct {
	rank int
	// group is empty if no line has named it. number is 0, and name or size is empty, if the lines lack it.
	group  string
	number int64
	name   string
	// size counts the elements of an operation that must have the same size on all ranks.
	size string
}

func (w watchdogWait) String() string {
	text := cmp.Or(w.name, unnamedOperation)
	if w.number > 0 {
		text += fmt.Sprintf(" #%d", w.number)
	}
	if w.group != "" && w.group != defaultGroup {
		text += " of group " + w.group
	}
	return text
}

// isComparable reports whether the wait is in a collective. A collective has the same sequence number on all ranks, and
// a send or a receive has not. Old versions of PyTorch print no numbers, which then count as equal.
func (w watchdogWait) isComparable() bool {
	return w.rank != launcher.NoRank && !slices.Contains([]string{"send", "recv", "coalesced"}, w.name)
}

// idleStatus is the status of a rank that has finished all that it has issued in a group.
type idleStatus struct {
	group      string
	lastIssued int64
}

// watchdogLines is what the lines of all ranks say.
type watchdogLines struct {
	// waits is sorted by rank, and has each rank once.
	waits []watchdogWait
	idle  map[int][]idleStatus
	// namedLate are the ranks that a message itself names as missing.
	namedLate []int
}

func (r *Rules) readWatchdogLines(lines []ErrorLine) watchdogLines {
	result := watchdogLines{idle: map[int][]idleStatus{}}
	waits := map[int]watchdogWait{}
	for _, line := range lines {
		if r.isTimeout(line) {
			result.namedLate = append(result.namedLate, ranksNamedLate(line)...)
		}
		wait := watchdogWait{rank: line.Rank}
		if match := watchdogGroup().FindStringSubmatch(line.Text); match != nil {
			wait.group = cmp.Or(match[2], match[1])
		}
		work := watchdogWork().FindStringSubmatch(line.Text)
		status := watchdogStatus().FindStringSubmatch(line.Text)
		switch {
		case work != nil:
			wait.number = wholeNumber(work[1])
			wait.name = strings.Trim(strings.ToLower(work[2]), "_")
			if !r.patterns.unevenCollective.Matches(wait.name) {
				wait.size = work[3]
			}
		case status == nil:
			continue
		case status[1] == status[2]:
			idle := idleStatus{group: wait.group, lastIssued: max(wholeNumber(status[1]), 0)}
			result.idle[line.Rank] = append(result.idle[line.Rank], idle)
			continue
		default:
			wait.number = max(wholeNumber(status[2]), 0) + 1
		}
		waits[line.Rank] = waits[line.Rank].mergedWith(wait)
	}
	for _, rank := range slices.Sorted(maps.Keys(waits)) {
		result.waits = append(result.waits, waits[rank])
		delete(result.idle, rank)
	}
	delete(result.idle, launcher.NoRank)
	result.namedLate = sortedSet(result.namedLate)
	return result
}

// ranksNamedLate returns the ranks that the report of a timeout itself names as missing.
func ranksNamedLate(line ErrorLine) []int {
	if match := lateRanks().FindStringSubmatch(line.Text); match != nil {
		return launcher.ParseRankList(match[1])
	}
	// If the waiting rank has its global number within the group, the group begins with global rank 0.
	match := lateRoot().FindStringSubmatch(line.Text)
	if match != nil && (line.Rank == launcher.NoRank || int64(line.Rank) == wholeNumber(match[1])) {
		return []int{int(wholeNumber(match[2]))}
	}
	return nil
}

// mergedWith adds what a later line of the same rank says. One line has the operation, and another the group.
func (w watchdogWait) mergedWith(later watchdogWait) watchdogWait {
	laterSaysMore := w.name == "" && (later.name != "" || w.number == 0)
	isSameOperation := later.number == w.number
	switch {
	case laterSaysMore && isSameOperation:
		later.group = cmp.Or(later.group, w.group)
		return later
	case laterSaysMore:
		return later
	case isSameOperation || later.name == "":
		w.group = cmp.Or(w.group, later.group)
	}
	return w
}

// wholeNumber returns 0 for a text that is no number.
func wholeNumber(text string) int64 {
	number, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0
	}
	return number
}

func ranksOfWaits(waits []watchdogWait) []int {
	var ranks []int
	for _, wait := range waits {
		ranks = append(ranks, wait.rank)
	}
	return sortedSet(ranks)
}

func (l watchdogLines) waitingRanks() []int { return ranksOfWaits(l.waits) }

// describeWaits names the operation in which most ranks have waited, or returns "".
func (l watchdogLines) describeWaits() string {
	named := filter(l.waits, func(w watchdogWait) bool { return w.name != "" })
	sets := groupBy(named, func(w watchdogWait) string { return fmt.Sprint(w.name, w.number) })
	switch len(sets) {
	case 0:
		return ""
	case 1:
		return sets[0][0].String()
	}
	return sets[len(sets)-1][0].String() + " or in other operations"
}

// byGroup returns the comparable waits of each process group, with the largest group first. A wait whose group is
// unknown belongs to the only group that the log names, if there is only one.
func (l watchdogLines) byGroup() [][]watchdogWait {
	waits := filter(l.waits, watchdogWait.isComparable)
	groupOf := func(w watchdogWait) string { return w.group }
	if len(groupBy(filter(waits, func(w watchdogWait) bool { return w.group != "" }), groupOf)) <= 1 && len(waits) > 0 {
		return [][]watchdogWait{waits}
	}
	groups := groupBy(waits, groupOf)
	slices.Reverse(groups)
	return groups
}

func byWaitNumber(a, b watchdogWait) int { return cmp.Compare(a.number, b.number) }

// explainMismatch applies if ranks have issued different operations under one number.
func (l watchdogLines) explainMismatch() Diagnosis {
	for _, waits := range l.byGroup() {
		first := slices.MinFunc(waits, byWaitNumber).number
		named := filter(waits, func(w watchdogWait) bool { return w.number == first && w.name != "" })
		sets := groupBy(named, func(w watchdogWait) string { return w.name + " " + w.size })
		if len(sets) > 1 {
			return explainDifferentOperations(sets)
		}
	}
	return Diagnosis{}
}

// explainDifferentOperations blames the ranks outside the largest set. sets groups the waits by their operation, with
// the smallest set first.
func explainDifferentOperations(sets [][]watchdogWait) Diagnosis {
	var parts []string
	for _, set := range firstN(sets, maxListed) {
		part := FormatRanks(ranksOfWaits(set)) + " timed out in " + set[0].String()
		if set[0].size != "" {
			part += " of size " + set[0].size
		}
		parts = append(parts, part)
	}
	d := Diagnosis{Cause: CollectiveMismatch, Culprits: []int{}, Summary: strings.Join(parts, ", but ")}
	if last := len(sets) - 1; len(sets[last]) > len(sets[last-1]) {
		d.Culprits = ranksOfWaits(slices.Concat(sets[:last]...))
	} else {
		d.Summary += "; no single culprit"
	}
	return d
}

// explainMissing applies if the status of a rank shows that it has not issued the operation in which others have
// waited.
func (l watchdogLines) explainMissing() Diagnosis {
	for _, waits := range l.byGroup() {
		first := slices.MinFunc(waits, byWaitNumber)
		hasNotJoined := func(status idleStatus) bool {
			sameGroup := status.group == first.group || first.group == "" && status.lastIssued == first.number-1
			return sameGroup && status.lastIssued < first.number
		}
		missing := filter(slices.Sorted(maps.Keys(l.idle)), func(rank int) bool {
			return slices.ContainsFunc(l.idle[rank], hasNotJoined)
		})
		if len(missing) > 0 {
			summary := fmt.Sprintf("%s never joined %s, in which %s timed out",
				FormatRanks(missing), first, FormatRanks(ranksOfWaits(waits)))
			return Diagnosis{Cause: RankStuck, Culprits: missing, Summary: summary}
		}
	}
	return Diagnosis{}
}

// explainBehind applies if a few ranks have timed out in an earlier operation than the others of their group.
func (l watchdogLines) explainBehind() Diagnosis {
	for _, waits := range l.byGroup() {
		first := slices.MinFunc(waits, byWaitNumber)
		behind := filter(waits, func(w watchdogWait) bool { return w.number == first.number })
		ahead := filter(waits, func(w watchdogWait) bool { return w.number > first.number })
		if len(behind) <= len(ahead) {
			culprits := ranksOfWaits(behind)
			summary := fmt.Sprintf("%s behind, and timed out in %s; %s had reached %s",
				RanksWithVerb(culprits, "was", "were"), first, FormatRanks(ranksOfWaits(ahead)),
				slices.MinFunc(ahead, byWaitNumber))
			return Diagnosis{Cause: RankStuck, Culprits: culprits, Summary: summary}
		}
	}
	return Diagnosis{}
}

// explainAhead applies if a few ranks have gone on to a later operation than most of their group.
func (l watchdogLines) explainAhead() Diagnosis {
	for _, waits := range l.byGroup() {
		if sets := groupBy(waits, func(w watchdogWait) int64 { return w.number }); len(sets) > 1 {
			return explainDifferentOperations(sets)
		}
	}
	return Diagnosis{}
}
