package flightrecorder

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/internal/lazy"
	"stepwatch/internal/optional"
	"stepwatch/launcher"
)

const (
	// defaultGroup is PyTorch's name for the process group of all ranks.
	defaultGroup = "0"
	// batchEnd is the name of the entry that follows the operations of a batch, as from batch_isend_irecv.
	batchEnd = "nccl:coalesced"
	// maxPending is how many unfinished operations are kept. The live hook lists as many.
	maxPending = 64
	// maxRank keeps a damaged list of ranks from standing for a huge job.
	maxRank = 1 << 20
)

// members is a process group's ranks, in the group's own order and as a set.
type members struct {
	list []int
	set  diagnose.RankSet
}

// membersOf parses a list of ranks. All ranks of a large job have the same long lists.
var membersOf = lazy.Memo(func(ranksJSON string) members {
	var list []int
	err := json.Unmarshal([]byte(ranksJSON), &list)
	if err != nil || slices.ContainsFunc(list, func(rank int) bool { return rank < 0 || rank >= maxRank }) {
		return members{}
	}
	return members{list: list, set: diagnose.RankSetOf(list)}
})

// Rank returns the rank that has written the dump, if only one rank is a member of all the groups that the dump lists.
// Otherwise it returns launcher.NoRank.
func (d Dump) Rank() int {
	var candidates []int
	for _, ranks := range d.ranksOfGroup {
		list := membersOf(ranks).list
		if len(list) > 0 && (candidates == nil || len(list) < len(candidates)) {
			candidates = slices.Clone(list)
		}
	}
	const maxCandidates = 64
	if len(candidates) > maxCandidates {
		return launcher.NoRank
	}
	for _, ranks := range d.ranksOfGroup {
		if list := membersOf(ranks).list; len(list) > 0 {
			candidates = slices.DeleteFunc(candidates, func(rank int) bool { return !slices.Contains(list, rank) })
		}
	}
	if len(candidates) != 1 {
		return launcher.NoRank
	}
	return candidates[0]
}

// Recording works out what the rank has issued, and what it was waiting for.
func (d Dump) Recording() diagnose.Recording {
	recording := diagnose.Recording{LastIssued: map[string]int64{}}
	for _, ranks := range d.ranksOfGroup {
		if list := membersOf(ranks).list; len(list) > 0 {
			recording.WorldSize = max(recording.WorldSize, slices.Max(list)+1)
		}
	}
	var last *entry
	for i := range d.entries {
		e := &d.entries[i]
		e.group = cmp.Or(e.group, e.groupID, defaultGroup)
		e.isP2P = e.isP2P || strings.Contains(e.name, ":send") || strings.Contains(e.name, ":recv")
		recording.OnGPU = recording.OnGPU || !strings.HasPrefix(e.name, "gloo:")
		recording.LastIssued[e.group] = max(recording.LastIssued[e.group], e.collectiveNumber)
		if !e.isP2P {
			last = e
		}
	}
	if last != nil {
		recording.Last = d.operationOf(*last)
		recording.LastFrames = last.details().frames
	}
	unfinished := d.unfinished()
	for _, e := range unfinished[:min(len(unfinished), maxPending)] {
		recording.Pending = append(recording.Pending, d.operationOf(e))
	}
	if len(unfinished) > 0 {
		recording.PendingFrames = unfinished[0].details().frames
	}
	return recording
}

// batch is what the operations of one batch have in common with each other and with the batch's end.
type batch struct {
	group            string
	collectiveNumber int64
	p2pNumber        int64
}

func (e entry) batch() batch { return batch{e.group, e.collectiveNumber, e.p2pNumber} }

// unfinished returns the operations that have not finished, the oldest first.
func (d Dump) unfinished() []entry {
	// The operations of a batch never retire. Only the entry that ends the batch does.
	ends := map[batch]entry{}
	hasTransfers := map[batch]bool{}
	// A group runs its collectives in order, so all before the last completed one have finished too.
	lastCompleted := map[string]int64{}
	for _, e := range d.entries {
		switch {
		case e.name == batchEnd:
			ends[e.batch()] = e
		case e.isP2P:
			hasTransfers[e.batch()] = true
		case e.completed:
			lastCompleted[e.group] = max(lastCompleted[e.group], e.collectiveNumber)
		}
	}

	var unfinished []entry
	for _, e := range d.entries {
		statusEntry, isInBatch := ends[e.batch()]
		if !isInBatch {
			statusEntry = e
		}
		// gloo has no states, and never retires a send or a receive. NCCL's watchdog retires what has timed out.
		isOfGloo := strings.HasPrefix(e.name, "gloo:")
		hasTimedOut := !isOfGloo && statusEntry.retired && d.isBeyondLastCompleted(statusEntry)
		switch {
		case statusEntry.completed, statusEntry.retired && !hasTimedOut, isOfGloo && e.isP2P:
		case !e.isP2P && e.collectiveNumber < lastCompleted[e.group]:
		case e.name == batchEnd && hasTransfers[e.batch()]: // The sends and receives themselves say more.
		default:
			unfinished = append(unfinished, e)
		}
	}
	return unfinished
}

// isBeyondLastCompleted reports whether a collective comes after the last that its group has counted as completed.
func (d Dump) isBeyondLastCompleted(e entry) bool {
	status, known := d.status[e.groupID]
	return known && !e.isP2P && e.collectiveNumber > status.lastCompleted && e.collectiveNumber <= status.lastEnqueued
}

// peerInName captures the peer's rank within its group, from "send 0->1" or "recv 1<-0".
var peerInName = lazy.Compile(`\d+(?:->|<-)(\d+)`)

func (d Dump) operationOf(e entry) diagnose.Operation {
	_, call, _ := strings.Cut(e.name, ":")
	name, _, _ := strings.Cut(cmp.Or(call, e.name), " ")
	group := membersOf(d.ranksOfGroup[e.group])
	operation := diagnose.Operation{
		Group:   e.group,
		Members: group.set,
		Name:    strings.Clone(name),
		Number:  e.collectiveNumber,
		P2P:     e.isP2P,
		Sizes:   describeTensors(e.details()),
	}
	if !e.isP2P {
		return operation
	}
	operation.Number = e.p2pNumber
	if match := peerInName().FindStringSubmatch(call); match != nil {
		peer, err := strconv.Atoi(match[1])
		switch {
		case err == nil && e.group == defaultGroup:
			operation.Peer = optional.Value[int]{Value: peer, Set: true}
		case err == nil && peer < len(group.list):
			operation.Peer = optional.Value[int]{Value: group.list[peer], Set: true}
		}
	}
	return operation
}

// describeTensors describes an operation's inputs, as in "float[4, 16], long[4]".
func describeTensors(details entryDetails) string {
	const maxTensors = 4
	var tensors []string
	for i, sizes := range details.inputSizes[:min(len(details.inputSizes), maxTensors)] {
		var dtype string
		if i < len(details.inputDtypes) {
			dtype = strings.ToLower(details.inputDtypes[i])
		}
		tensors = append(tensors, dtype+strings.ReplaceAll(fmt.Sprint(sizes), " ", ", "))
	}
	return strings.Join(tensors, ", ")
}
