package report

// This file finds the nodes that keep turning up as the culprit's.

import (
	"cmp"
	"slices"

	"stepwatch/diagnose"
	"stepwatch/record"
)

// minBlamingRuns is the number of runs in which a node must be to blame before that is worth telling. The restarts of
// one run stay on the same nodes, so a bug in the script would blame one node many times.
const minBlamingRuns = 2

// RepeatCulprit is a node on which the culprit was in several runs.
type RepeatCulprit struct {
	Node string `json:"node"`
	// BlamingRuns counts the runs in which the node was to blame, and Runs all runs that have used the node.
	BlamingRuns int `json:"blaming_runs"`
	Runs        int `json:"runs"`
	// Causes counts the incidents in which the node was to blame, by cause.
	Causes map[diagnose.Cause]int `json:"causes"`
	// runIndexes has the place of each blaming run in the list of runs.
	runIndexes []int
}

// RepeatCulprits returns the nodes that were to blame in more than one of some runs, the most often blamed first. An
// incident whose culprits are spread over several nodes blames none of those nodes.
func RepeatCulprits(runs []*record.Run) []RepeatCulprit {
	byNode := map[string]*RepeatCulprit{}
	runsOnNode := map[string]int{}
	for index, run := range runs {
		for _, node := range run.Nodes {
			runsOnNode[node]++
		}
		for _, incident := range run.Incidents {
			nodes := culpritNodes(incident)
			// A job whose restart was requested may have been healthy.
			if len(nodes) != 1 || diagnose.Trigger(incident.Trigger) == diagnose.TriggerRequested {
				continue
			}
			node := nodes[0]
			if byNode[node] == nil {
				byNode[node] = &RepeatCulprit{Node: node, Causes: map[diagnose.Cause]int{}}
			}
			byNode[node].Causes[incident.Cause]++
			byNode[node].runIndexes = slices.Compact(append(byNode[node].runIndexes, index))
		}
	}

	culprits := []RepeatCulprit{}
	for node, culprit := range byNode {
		culprit.BlamingRuns = len(culprit.runIndexes)
		culprit.Runs = runsOnNode[node]
		if culprit.BlamingRuns >= minBlamingRuns {
			culprits = append(culprits, *culprit)
		}
	}
	slices.SortFunc(culprits, func(a, b RepeatCulprit) int {
		return cmp.Or(cmp.Compare(b.BlamingRuns, a.BlamingRuns), cmp.Compare(a.Node, b.Node))
	})
	return culprits
}

// culpritNodes returns the sorted names of the nodes that an incident blames. It is empty if the incident blames
// neither a rank nor a node, in which case the incident's Host is merely the leader's.
func culpritNodes(incident record.Incident) []string {
	isNodeAtFault := incident.Cause == diagnose.GPUFault || incident.Cause == diagnose.NodeLost
	switch {
	case incident.Host == "":
		return []string{}
	case isNodeAtFault, incident.Action == record.ActionCordon:
		return incident.BlamedNodes()
	case len(incident.Culprits) == 0:
		return []string{}
	}
	nodes := []string{incident.Host}
	for _, group := range incident.Groups {
		if areCulprits(group.Ranks, incident) {
			nodes = append(nodes, group.Hosts...)
		}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// areCulprits reports whether there are some ranks, and an incident blames them all.
func areCulprits(ranks []int, incident record.Incident) bool {
	return len(ranks) > 0 && !slices.ContainsFunc(ranks, func(rank int) bool {
		_, isCulprit := slices.BinarySearch(incident.Culprits, rank)
		return !isCulprit
	})
}
