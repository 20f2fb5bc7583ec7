package incident

import (
	"slices"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// maxCollected bounds the processes for which --collect runs, since the kill waits for those commands.
const maxCollected = 8

// ProcessesToCollect returns the processes that --collect runs for. Those are the culprits, or one rank of each
// group if no culprit is alive.
func ProcessesToCollect(incident record.Incident) []stacks.Process {
	chosen := liveRanksAmong(incident.Processes, incident.Culprits)
	if len(chosen) == 0 {
		for _, group := range incident.Groups {
			chosen = append(chosen, liveRanksAmong(incident.Processes, group.Ranks[:1])...)
		}
	}
	return chosen[:min(len(chosen), maxCollected)]
}

func liveRanksAmong(processes []stacks.Process, ranks []int) []stacks.Process {
	const zombie = "Z"
	var found []stacks.Process
	for _, p := range processes {
		if p.Rank != launcher.NoRank && p.State != zombie && slices.Contains(ranks, p.Rank) {
			found = append(found, p)
		}
	}
	return found
}
