package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"stepwatch/probes/stacks"
)

// This file explains a hang from the dumps of PyTorch's flight recorder, by the rules for a live stall.

// Recording is what the flight recorder of one rank has held.
type Recording struct {
	// LastIssued and Pending are as Joined and Pending in PythonState.
	LastIssued map[string]int64
	Pending    []Operation
	// Last is the last collective that the rank has issued. It has no name if there was none.
	Last Operation
	// PendingFrames is the stack from which the first of Pending was issued, and LastFrames is that of Last.
	PendingFrames []stacks.Frame
	LastFrames    []stacks.Frame
	// WorldSize is the number of ranks that the process groups of the dump imply.
	WorldSize int
	// OnGPU means that the operations are NCCL's.
	OnGPU bool
}

// explainByRecordings first goes by the ranks whose dumps are there. If none of those is to blame, it suspects the
// ranks whose dumps are missing, since a rank that is dead or frozen writes none.
func (j *savedJob) explainByRecordings() Diagnosis {
	recordings := withUnmatchedCollectivesPending(withInferredMembers(j.Recordings))
	worldSize := 0
	for rank, recording := range recordings {
		worldSize = max(worldSize, recording.WorldSize, rank+1)
	}
	missing := missingNumbers(worldSize, setOf(slices.Collect(maps.Keys(recordings))))

	s := j.rules.newStall(j.sampleOfRecordings(recordings))
	d := s.diagnose()
	switch {
	case len(s.waiting) == 0 && len(j.ToolStacks) > 0:
		d = j.explainStacks(j.ToolStacks)
	case len(s.waiting) == 0:
		d = j.explainTimeout()
		if d.Cause == "" {
			d = Diagnosis{Cause: Unknown, Summary: "the flight recorders show no unfinished operation"}
		}
	case len(missing) > len(recordings) && len(d.Culprits) == 0:
		d.Summary = strings.Replace(d.Summary, "all ranks wait", "the ranks with a dump wait", 1)
		d.Notes = nil
	case len(missing) > 0 && s.mayWaitOnlyFor(missing):
		suspects, operation := s.awaitedAmong(missing)
		d.Cause = RankStuck
		d.Culprits = suspects
		d.Notes = nil
		const summary = "%s left no dump, and may have died or hung before %s, which all other members have joined"
		d.Summary = fmt.Sprintf(summary, FormatRanks(suspects), operation)
	}
	if len(missing) > 0 {
		d.Notes = append(d.Notes, fmt.Sprintf("no flight recorder dump from %s; the job has %d ranks",
			FormatRanks(missing), worldSize))
	}
	for _, rank := range firstN(d.Culprits, maxListed) {
		if recording := recordings[rank]; len(recording.Pending) == 0 && recording.Last.Name != "" {
			location := j.rules.classifyStack(recording.LastFrames).location()
			d.Notes = append(d.Notes, fmt.Sprintf("rank %d last issued %s%s", rank, recording.Last, at(location)))
		}
	}
	return d
}

// withInferredMembers is for the dumps of versions that do not list the members of a group. The default group then has
// all ranks up to the highest that has a dump, and any other group has the ranks that have used it.
func withInferredMembers(recordings map[int]Recording) map[int]Recording {
	usersOf := map[string][]int{}
	for rank, recording := range recordings {
		for group := range recording.LastIssued {
			usersOf[group] = append(usersOf[group], rank)
		}
	}
	highest := slices.Max(slices.Collect(maps.Keys(recordings)))
	membersOf := map[string]RankSet{defaultGroup: {{First: 0, Count: highest + 1, Stride: 1}}}
	fillMembers := func(op Operation) Operation {
		if len(op.Members) == 0 && op.Name != "" {
			if membersOf[op.Group] == nil {
				membersOf[op.Group] = RankSetOf(usersOf[op.Group])
			}
			op.Members = membersOf[op.Group]
		}
		return op
	}

	filled := map[int]Recording{}
	for rank, recording := range recordings {
		recording.Last = fillMembers(recording.Last)
		recording.Pending = slices.Clone(recording.Pending)
		for i, op := range recording.Pending {
			recording.Pending[i] = fillMembers(op)
		}
		filled[rank] = recording
	}
	return filled
}

// withUnmatchedCollectivesPending is for dumps that were written after the operations had timed out, which marks them
// as finished. A rank has then waited in its last collective if a member of that group has not issued the same one.
func withUnmatchedCollectivesPending(recordings map[int]Recording) map[int]Recording {
	for _, recording := range recordings {
		if len(recording.Pending) > 0 {
			return recordings
		}
	}
	isUnmatched := newUnmatchedTest(recordings)
	revised := maps.Clone(recordings)
	for rank, recording := range recordings {
		if isUnmatched(recording.Last) {
			recording.Pending = []Operation{recording.Last}
			recording.PendingFrames = recording.LastFrames
			revised[rank] = recording
		}
	}
	return revised
}

// newUnmatchedTest returns a test for a collective that a member with a dump has not issued. It remembers its results,
// since all members of a large group ask about the same collective.
func newUnmatchedTest(recordings map[int]Recording) func(Operation) bool {
	results := map[string]bool{}
	return func(op Operation) bool {
		isUnmatched, known := results[op.String()]
		if known {
			return isUnmatched
		}
		for member := range op.Members.All() {
			other, hasDump := recordings[member]
			hasSameNumber := other.Last.Group == op.Group && other.Last.Number == op.Number
			differs := hasSameNumber && other.Last.Name != op.Name
			isUnmatched = isUnmatched || hasDump && (other.LastIssued[op.Group] < op.Number || differs)
		}
		results[op.String()] = isUnmatched
		return isUnmatched
	}
}

// sampleOfRecordings makes a process of each rank that has a dump. A rank whose stacks are not known is taken to be
// where it has issued its first unfinished operation.
func (j *savedJob) sampleOfRecordings(recordings map[int]Recording) Sample {
	sample := Sample{PythonStates: map[int]PythonState{}}
	if !j.RanksAreGuessed { // A guessed rank would get the operations of another.
		sample.Processes = slices.Clone(j.ToolStacks)
	}
	indexOfRank := map[int]int{}
	for i, p := range sample.Processes {
		indexOfRank[p.Rank] = i
	}
	for _, rank := range slices.Sorted(maps.Keys(recordings)) {
		recording := recordings[rank]
		i, hasStacks := indexOfRank[rank]
		if !hasStacks {
			i = len(sample.Processes)
			threads := []stacks.Thread{{Frames: recording.PendingFrames}}
			sample.Processes = append(sample.Processes, stacks.Process{PID: -1 - i, Rank: rank, Threads: threads})
		}
		sample.Processes[i].CUDA = recording.OnGPU
		state := PythonState{Joined: recording.LastIssued, Pending: recording.Pending}
		state.waitsInPending = !hasStacks && len(recording.Pending) > 0
		sample.PythonStates[sample.Processes[i].PID] = state
	}
	return sample
}

// mayWaitOnlyFor reports whether the absent ranks are all that the others may be waiting for: no rank with a dump holds
// up an operation at the end of a chain of waits, and one of those operations needs an absent rank.
func (s *stall) mayWaitOnlyFor(absent []int) bool {
	waits := s.waits()
	if idle, _ := s.missingIdleRanks(waits); len(idle) > 0 {
		return false
	}
	roots := rootCauseWaits(waits)
	isHeldUpByRankWithDump := func(w wait) bool { return len(w.missing) > 0 || s.isLeftBehind(w) }
	suspects, _ := s.awaitedAmong(absent)
	return len(suspects) > 0 && !slices.ContainsFunc(roots, isHeldUpByRankWithDump)
}

// awaitedAmong returns the absent ranks that the operations at the ends of the chains need, and the first operation
// that needs one.
func (s *stall) awaitedAmong(absent []int) (awaited []int, first Operation) {
	isCandidate := setOf(absent)
	for _, w := range rootCauseWaits(s.waits()) {
		partners := slices.Collect(w.operation.Members.All())
		if w.operation.P2P {
			partners = []int{w.operation.Peer.Value}
		}
		partners = filter(partners, func(rank int) bool { return isCandidate[rank] })
		if len(awaited) == 0 {
			first = w.operation
		}
		awaited = append(awaited, partners...)
	}
	return sortedSet(awaited), first
}
