package report

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/restart/cordon"
)

// Probe renders the result of a probe.
func Probe(r host.Report) string {
	var p page
	for _, g := range r.GPUs {
		p.line("%s: %s", g, g.Verdict)
		for _, finding := range g.Findings {
			p.row(finding.Check, "%s", finding.Message)
		}
	}
	for _, finding := range r.Findings {
		p.line("%s: %s", finding.Check, finding.Message)
	}
	for _, finding := range r.Checks {
		p.line("%s: %s: %s", finding.Check, finding.Verdict, finding.Message)
	}
	p.line("verdict: %s", r.Verdict)
	return p.String()
}

// health shows what is wrong with a node. What merely could not be read is told only if a link is suspect.
func (p *page) health(i record.Incident) {
	gpus, linksSuspect := i.GPUs, i.Cause == diagnose.CollectiveHang
	var counts []string
	for _, verdict := range []probes.Verdict{probes.Unhealthy, probes.Unknown, probes.Healthy} {
		if n := len(slices.DeleteFunc(slices.Clone(gpus), func(g gpu.GPU) bool { return g.Verdict != verdict })); n > 0 {
			counts = append(counts, fmt.Sprintf("%d %s", n, verdict))
		}
	}
	if len(counts) > 0 {
		p.row("GPUs", "%s", strings.Join(counts, ", "))
	}
	rows := map[probes.Verdict][][2]string{}
	for _, g := range gpus {
		for _, finding := range g.Findings {
			if finding.Verdict != probes.Healthy && finding.Verdict == g.Verdict || finding.Check == gpu.XidCheck {
				rows[finding.Verdict] = append(rows[finding.Verdict], [2]string{"", g.String() + ": " + finding.Message})
				linksSuspect = linksSuspect || finding.Check == gpu.PeerCheck || finding.Check == host.LogCheck
			}
		}
	}
	for _, finding := range i.Checks {
		text := on(finding.Host, finding.Message)
		if finding.Verdict == probes.Unhealthy && text != i.Summary || finding.Verdict == probes.Unknown && (linksSuspect || finding.Check == host.UserCheck) {
			rows[finding.Verdict] = append(rows[finding.Verdict], [2]string{finding.Check, text})
		}
	}
	all := slices.Concat(rows[probes.Unhealthy], rows[probes.Unknown], rows[probes.Healthy])
	for _, row := range all[:min(len(all), maxGroups)] {
		p.row(row[0], "%s", row[1])
	}
	if more := len(all) - maxGroups; more > 0 {
		p.row("", "and %d more findings", more)
	}
}

// Nodes renders the user's list of cordoned nodes.
func Nodes(entries []cordon.Entry) string {
	var p page
	for _, e := range entries {
		until := "it is cleared"
		if !e.Expires.IsZero() {
			until = e.Expires.Local().Format(time.DateTime)
		}
		p.line("%s: since %s, until %s", e.Node, e.Time.Local().Format(time.DateTime), until)
		p.row("reason", "%s", e.Reason)
		for _, finding := range e.Evidence {
			p.row(finding.Check, "%s", finding.Message)
		}
		if e.Run != "" {
			p.row("report", "stepwatch report %s", Quote(e.Run))
		}
	}
	if len(entries) == 0 {
		p.line("no node is cordoned")
	}
	return p.String()
}
