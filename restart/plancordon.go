package restart

import (
	"slices"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/record"
)

// NodeCordon is the decision to cordon one node.
type NodeCordon struct {
	Node string
	// Findings holds the unhealthy findings about the node. It is never empty.
	Findings []probes.Finding
	// AvoidOnly forbids draining the node, even if the user has asked for drains.
	AvoidOnly bool
}

// PlanCordon returns the nodes to cordon for an incident, sorted by name, each with the evidence against it.
// These are the nodes with an unhealthy GPU, a failed check or a process that survived SIGKILL. If there is no
// such node, the incident's own node is cordoned.
func PlanCordon(incident record.Incident) []NodeCordon {
	var cordons []NodeCordon
	for _, node := range incident.BlamedNodes() {
		evidence := evidenceAgainst(node, incident)
		// A silent node is a reason to keep this job away from it, but not a reason to take it from other users.
		avoidOnly := incident.Cause == diagnose.NodeLost || showsOnlyLostNode(evidence)
		cordons = append(cordons, NodeCordon{Node: node, Findings: evidence, AvoidOnly: avoidOnly})
	}
	return cordons
}

func showsOnlyLostNode(evidence []probes.Finding) bool {
	isOtherFault := func(finding probes.Finding) bool { return !diagnose.IsLostNode(finding.Reason) }
	return !slices.ContainsFunc(evidence, isOtherFault)
}

// evidenceAgainst returns the incident's unhealthy findings about one node. If no check has failed there, the
// diagnosis of the job is the evidence.
func evidenceAgainst(node string, incident record.Incident) []probes.Finding {
	findings := slices.Clone(incident.Checks)
	for _, gpu := range incident.GPUs {
		for _, finding := range gpu.Findings {
			finding.Host = gpu.Host
			finding.Message = gpu.String() + ": " + finding.Message
			findings = append(findings, finding)
		}
	}
	findings = slices.DeleteFunc(findings, func(finding probes.Finding) bool {
		aboutAnotherNode := finding.Host != "" && finding.Host != node // Only a job of many nodes names hosts.
		return finding.Verdict != probes.Unhealthy || aboutAnotherNode
	})
	if len(findings) > 0 {
		return findings
	}
	return []probes.Finding{
		{Check: "job", Verdict: probes.Unhealthy, Reason: string(incident.Cause), Message: incident.Summary},
	}
}
