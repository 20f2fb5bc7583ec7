package supervisor

import (
	"encoding/json"
	"slices"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

const maxCollected = 8

// toCollect returns the processes that --collect is for: each culprit, or one rank of each group if no
// culprit is alive.
func toCollect(incident record.Incident) (chosen []stacks.Process) {
	choose := func(wanted func(rank int) bool) {
		for _, p := range incident.Processes {
			if p.Rank != launcher.NoRank && p.State != "Z" && wanted(p.Rank) && len(chosen) < maxCollected {
				chosen = append(chosen, p)
			}
		}
	}
	if choose(func(rank int) bool { return slices.Contains(incident.Culprits, rank) }); len(chosen) == 0 {
		for _, g := range incident.Groups {
			choose(func(rank int) bool { return rank == g.Ranks[0] })
		}
	}
	return chosen
}

func (s *supervisor) collect(a *attempt, incident record.Incident) []record.Collected {
	if s.config.Node.Collect == "" {
		return nil
	}
	return a.job.Collect(a.ctx, incident.Cause, toCollect(incident), func(processes []stacks.Process) []byte {
		own := incident
		own.Processes = processes
		document, _ := json.Marshal(own)
		return document
	})
}
