package diagnose

import (
	"fmt"
	"slices"

	"stepwatch/probes"
)

// This file revises a diagnosis by facts that the rules for stalls and crashes have not had.

// WithFault makes a fault of the hardware the cause, and keeps the earlier cause as a note. A lost node stays the
// cause. If the fault is only that a node does not answer, the cause is that lost node.
func (d Diagnosis) WithFault(fault probes.Fault) Diagnosis {
	if d.Cause == NodeLost {
		return d
	}
	if d.Cause != "" && d.Summary != fault.String() {
		d.Notes = append(slices.Clone(d.Notes), d.asSymptomNote())
	}
	d.NoRetryReason = ""
	if IsLostNode(fault.Reason) {
		return d.blameLostNodes([]string{fault.Host})
	}
	d.Cause = GPUFault
	d.Summary = fault.String()
	return d
}

// asSymptomNote returns the note that keeps this diagnosis in view once a deeper cause has replaced it.
func (d Diagnosis) asSymptomNote() string {
	return fmt.Sprintf("the first symptom was %s: %s", d.Cause, d.Summary)
}

// WithSilentRanks blames the ranks that have stopped making progress while the others advance, and drops the groups
// of the others. A more specific cause stays if it blames exactly the same ranks.
func (d Diagnosis) WithSilentRanks(silent []int) Diagnosis {
	if !slices.Equal(d.Culprits, silent) || d.Cause == RankStuck {
		d.Cause = RankStuck
		d.Culprits = silent
		d.Summary = RanksWithVerb(silent, "is", "are") + " idle while the others advance"
		d.Notes = nil
		d.Summary += describePlace(silent, d.LocationOf(silent[0]))
	}
	isSilent := setOf(silent)
	d.Groups = slices.DeleteFunc(slices.Clone(d.Groups), func(group Group) bool {
		return !slices.ContainsFunc(group.Ranks, func(number int) bool { return isSilent[number] })
	})
	return d
}

// WithLostNodes adapts the diagnosis of a crash to nodes that had stopped answering before that crash.
func (d Diagnosis) WithLostNodes(nodes []string) Diagnosis {
	d.Notes = append(slices.Clone(d.Notes), "the job then failed: "+d.Summary)
	return d.blameLostNodes(nodes)
}

func (d Diagnosis) blameLostNodes(nodes []string) Diagnosis {
	d.Cause = NodeLost
	d.Summary = "no answer from " + FormatNodes(nodes)
	d.Node = nodes[0]
	d.Culprits = []int{}
	return d
}
