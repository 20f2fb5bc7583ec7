package report

import "stepwatch/restart/cordon"

// Nodes renders the output of "stepwatch nodes": the user's list of cordoned nodes.
func Nodes(entries []cordon.Entry) string {
	var w textWriter
	for _, entry := range entries {
		until := "it is cleared"
		if !entry.Expires.IsZero() {
			until = formatDateTime(entry.Expires)
		}
		w.line("%s: since %s, until %s", entry.Node, formatDateTime(entry.Time), until)
		w.row("reason", "%s", entry.Reason)
		for _, finding := range entry.Evidence {
			w.row(finding.Check, "%s", finding.Message)
		}
		if entry.Run != "" {
			w.row("report", "stepwatch report %s", Quote(entry.Run))
		}
	}
	if len(entries) == 0 {
		w.line("no node is cordoned")
	}
	return w.String()
}
