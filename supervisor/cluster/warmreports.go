package cluster

import (
	"slices"

	"stepwatch/supervisor/standby"
)

// WarmUpdate is what the nodes have reported about warm restarts. In a job of many nodes, each text names its node.
type WarmUpdate struct {
	// Warm means that the command has started warm on at least one node.
	Warm bool
	// Stage is that of the standby which is furthest behind. Applies is false if no node has reported a stage.
	Applies bool
	Stage   standby.Stage
	// WhyCold and WhyAbsent are the reasons of the first node that has started cold, or that has no standby.
	WhyCold, WhyAbsent string
	// Summary tells what the first node's standby holds. Notes has each note of any node once.
	Summary string
	Notes   []string
	// ProcessNote is the first note of a warm process that could not use the standby as it is.
	ProcessNote string
}

// mergeWarmReports combines the reports of all members. The caller must hold l.mu.
func (l *Leader) mergeWarmReports(members []*member) WarmUpdate {
	const maxNotes = 40
	merged := WarmUpdate{Stage: standby.Ready}
	var seen []string
	for _, m := range members {
		report := m.reports.status.Progress.Warm
		if !report.Applies || !m.isAgent() && l.membership.HasInnerAgents() {
			continue
		}
		prefix := ""
		if l.membership.ManyNodes() {
			prefix = m.nodeName() + ": "
		}
		merged.Applies = true
		merged.Warm = merged.Warm || report.Warm
		merged.Stage = min(merged.Stage, report.Standby.Stage)
		if merged.WhyCold == "" && report.WhyCold != "" {
			merged.WhyCold = prefix + report.WhyCold
		}
		if merged.WhyAbsent == "" && report.Standby.WhyAbsent != "" {
			merged.WhyAbsent = prefix + report.Standby.WhyAbsent
		}
		if merged.ProcessNote == "" && len(report.Notes) > 0 {
			merged.ProcessNote = prefix + report.Notes[0]
		}
		notes := slices.Concat(report.Standby.Notes, report.Notes)
		if report.Standby.Summary != "" && merged.Summary == "" {
			merged.Summary = prefix + report.Standby.Summary
		}
		for _, note := range notes {
			if len(seen) < maxNotes && !slices.Contains(seen, note) {
				seen = append(seen, note)
				merged.Notes = append(merged.Notes, prefix+note)
			}
		}
	}
	return merged
}
