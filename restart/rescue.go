package restart

// This file chooses the ranks that may be asked for a rescue. Each rank then checks its own state.

import (
	"cmp"
	"fmt"
	"slices"

	"stepwatch/diagnose"
)

// RescueOffer is what is known of a rank that has offered a rescue.
type RescueOffer struct {
	Rank int
	// Node is the name of the rank's node.
	Node string
	// PID is the rank's process.
	PID int
	// Exited means that the process is gone. Its digests still show whether the ranks have held the same state.
	Exited bool
	// NodeFault describes a fault of the hardware that the rank's node has seen, or is empty.
	NodeFault string

	// The rank itself reports the remaining fields. Refusal says why it cannot save, or is empty.
	Refusal string
	// Digests has checksums of the rank's weights and optimizer state, after some of its first updates.
	Digests []uint32
	// World is the number of ranks in PyTorch's default process group, or 1 without such a group.
	World int
	// DDP means that DistributedDataParallel has run over all those ranks.
	DDP bool
	// SeesAborts means that the rank would know if NCCL had aborted one of its collectives.
	SeesAborts bool
}

// IsSameProcess reports whether both offers have come from one process.
func (o RescueOffer) IsSameProcess(other RescueOffer) bool {
	return o.Node == other.Node && o.PID == other.PID
}

// RescueContext describes why a job is about to be ended.
type RescueContext struct {
	// Diagnosis is zero if the job is healthy, or if its failure has yet to be explained.
	Diagnosis diagnose.Diagnosis
	// Node is the node of the first culprit.
	Node string
	// RankHasFailed means that a rank has crashed.
	RankHasFailed bool
	// MayBeRunning means that the ranks may still be making steps.
	MayBeRunning bool
}

// PlanRescue returns the ranks that may be asked, in order. If there is none, refusal says why.
func PlanRescue(rescue RescueContext, offers []RescueOffer) (candidates []RescueOffer, refusal string) {
	offers = slices.SortedFunc(slices.Values(offers), func(a, b RescueOffer) int { return a.Rank - b.Rank })
	if refusal := whyNoRankMaySave(rescue, offers); refusal != "" {
		return nil, refusal
	}
	var culprits []RescueOffer
	for _, offer := range offers {
		reason := whyRankMayNotSave(rescue, offer)
		switch {
		case offer.Exited:
		case reason != "":
			refusal = cmp.Or(refusal, fmt.Sprintf("rank %d: %s", offer.Rank, reason))
		case slices.Contains(rescue.Diagnosis.Culprits, offer.Rank):
			culprits = append(culprits, offer)
		default:
			candidates = append(candidates, offer)
		}
	}
	// A rank that waits for its loader's workers is blamed for them, but its own state is intact.
	if rescue.Diagnosis.Cause == diagnose.Dataloader {
		candidates = append(candidates, culprits...)
	}
	if len(candidates) > 0 {
		return candidates, ""
	}
	return nil, cmp.Or(refusal, "no healthy rank is left")
}

func whyNoRankMaySave(rescue RescueContext, offers []RescueOffer) string {
	if rescue.Diagnosis.Cause == diagnose.CollectiveMismatch {
		return "collectives that do not match may have corrupted the ranks' gradients"
	}
	hasNoDigest := func(offer RescueOffer) bool { return len(offer.Digests) == 0 }
	hasNoRefusal := func(offer RescueOffer) bool { return offer.Refusal == "" }
	compared := slices.DeleteFunc(slices.Clone(offers), hasNoDigest)
	if len(compared) == 0 {
		if len(offers) > 1 && slices.ContainsFunc(offers, hasNoRefusal) {
			return "the ranks have no PyTorch optimizer, so nothing shows that one of them holds the full state"
		}
		return ""
	}
	first := compared[0]
	for _, other := range compared[1:] {
		shared := min(len(first.Digests), len(other.Digests))
		if !slices.Equal(first.Digests[:shared], other.Digests[:shared]) {
			const format = "ranks %d and %d hold different weights or optimizer states, as with a sharded model"
			return fmt.Sprintf(format, first.Rank, other.Rank)
		}
	}
	if len(compared) == 1 && first.World > 1 && !first.DDP && first.Refusal == "" {
		return fmt.Sprintf("nothing shows that rank %d holds the full state; call on_rescue in every rank", first.Rank)
	}
	return ""
}

func whyRankMayNotSave(rescue RescueContext, offer RescueOffer) string {
	diagnosis := rescue.Diagnosis
	mayHaveAborted := rescue.RankHasFailed || diagnosis.TimedOut != nil ||
		diagnosis.Cause == diagnose.RankDied || diagnosis.Cause == diagnose.NodeLost
	switch {
	case offer.Refusal != "":
		return offer.Refusal
	case offer.NodeFault != "":
		return "its GPU may be faulty, since " + offer.NodeFault
	case diagnosis.Cause == diagnose.GPUFault && offer.Node == rescue.Node:
		return "its GPU may be faulty, since CUDA has reported a fault on its node"
	case diagnosis.Cause == diagnose.DeviceHang && sharesGPUWithCulprit(diagnosis, offer.Rank):
		return "its GPU may be faulty, since a kernel hangs there"
	case mayHaveAborted && !offer.SeesAborts:
		return "its version of PyTorch does not tell whether NCCL has aborted a collective"
	}
	return ""
}

// sharesGPUWithCulprit reports whether a rank is a culprit, or runs on the GPU of one.
func sharesGPUWithCulprit(diagnosis diagnose.Diagnosis, rank int) bool {
	if slices.Contains(diagnosis.Culprits, rank) {
		return true
	}
	i := slices.IndexFunc(diagnosis.Placements, func(p diagnose.Placement) bool { return p.Rank == rank })
	if i < 0 || diagnosis.Placements[i].Device == "" {
		return false
	}
	own := diagnosis.Placements[i]
	return slices.ContainsFunc(diagnosis.Placements, func(p diagnose.Placement) bool {
		return p.Host == own.Host && p.Device == own.Device && slices.Contains(diagnosis.Culprits, p.Rank)
	})
}
