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
	// Warning is that of the first standby which has one.
	Warning string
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
		if !report.Applies || l.runsOnlyLauncher(m) {
			continue
		}
		prefix := ""
		if l.membership.ManyNodes() {
			prefix = m.nodeName() + ": "
		}
		merged.Applies = true
		merged.Warm = merged.Warm || report.Warm
		merged.Stage = min(merged.Stage, report.Standby.Stage)
		keepFirst := func(merged *string, text string) {
			if *merged == "" && text != "" {
				*merged = prefix + text
			}
		}
		keepFirst(&merged.WhyCold, report.WhyCold)
		keepFirst(&merged.WhyAbsent, report.Standby.WhyAbsent)
		keepFirst(&merged.Summary, report.Standby.Summary)
		keepFirst(&merged.Warning, report.Standby.Warning)
		if len(report.Notes) > 0 {
			keepFirst(&merged.ProcessNote, report.Notes[0])
		}
		notes := slices.Concat(report.Standby.Notes, report.Notes)
		for _, note := range notes {
			if len(seen) < maxNotes && !slices.Contains(seen, note) {
				seen = append(seen, note)
				merged.Notes = append(merged.Notes, prefix+note)
			}
		}
	}
	return merged
}
