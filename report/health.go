package report

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/record"
)

// Probe renders the output of "stepwatch probe": all findings about one node.
func Probe(health host.Report) string {
	var w textWriter
	for _, device := range health.GPUs {
		w.line("%s: %s", device, device.Verdict)
		for _, finding := range device.Findings {
			w.row(finding.Check, "%s", finding.Message)
		}
	}
	for _, finding := range health.Findings {
		w.line("%s: %s", finding.Check, finding.Message)
	}
	for _, finding := range health.Checks {
		w.line("%s: %s: %s", finding.Check, finding.Verdict, finding.Message)
	}
	w.line("verdict: %s", health.Verdict)
	return w.String()
}

var verdictsWorstFirst = []probes.Verdict{probes.Unhealthy, probes.Unknown, probes.Healthy}

// writeHealth writes what the health checks of an incident have found wrong, the worst findings first.
func writeHealth(w *textWriter, incident record.Incident) {
	if counts := countVerdicts(incident.GPUs); counts != "" {
		w.row("GPUs", "%s", counts)
	}
	byVerdict := findingRows(incident)
	var rows []findingRow
	for _, verdict := range verdictsWorstFirst {
		rows = append(rows, byVerdict[verdict]...)
	}
	for _, row := range firstN(rows, maxListLength) {
		w.row(row.label, "%s", row.text)
	}
	if hidden := len(rows) - maxListLength; hidden > 0 {
		w.row("", "and %d more findings", hidden)
	}
}

// countVerdicts returns a text such as "1 unhealthy, 7 healthy".
func countVerdicts(devices []gpu.GPU) string {
	counts := map[probes.Verdict]int{}
	for _, device := range devices {
		counts[device.Verdict]++
	}
	var parts []string
	for _, verdict := range verdictsWorstFirst {
		if counts[verdict] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", counts[verdict], verdict))
		}
	}
	return strings.Join(parts, ", ")
}

// findingRow is the line that shows one finding.
type findingRow struct {
	label string
	text  string
}

// findingRows selects the findings that are worth showing with an incident, and groups their rows by verdict.
//
// A check of the host whose verdict is unknown has usually just failed to read something. Such a finding is shown
// only if the links between GPUs or nodes are suspect, or if the check is the user's own.
func findingRows(incident record.Incident) map[probes.Verdict][]findingRow {
	rows := map[probes.Verdict][]findingRow{}
	linksSuspect := incident.Cause == diagnose.CollectiveHang
	for _, device := range incident.GPUs {
		for _, finding := range device.Findings {
			explainsVerdict := finding.Verdict != probes.Healthy && finding.Verdict == device.Verdict
			if !explainsVerdict && finding.Check != gpu.XidCheck {
				continue
			}
			row := findingRow{text: device.String() + ": " + finding.Message}
			rows[finding.Verdict] = append(rows[finding.Verdict], row)
			if slices.Contains([]string{gpu.CopyCheck, host.LogCheck}, finding.Check) {
				linksSuspect = true
			}
		}
	}
	for _, finding := range incident.Checks {
		row := findingRow{label: finding.Check, text: withHost(finding.Host, finding.Message)}
		newFault := finding.Verdict == probes.Unhealthy && row.text != incident.Summary
		relevantUnknown := finding.Verdict == probes.Unknown && (linksSuspect || finding.Check == host.UserCheck)
		if newFault || relevantUnknown {
			rows[finding.Verdict] = append(rows[finding.Verdict], row)
		}
	}
	return rows
}
