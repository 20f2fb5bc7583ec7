package host

import (
	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// UserCheck is the Check of a finding that comes from a --check command.
const UserCheck = "check"

// Report is the health of a node.
type Report struct {
	// The GPUs' report is embedded because the released JSON has its keys beside "checks".
	gpu.Report
	// Checks holds the findings about everything but the GPUs.
	Checks []probes.Finding `json:"checks"`
}

// SetVerdicts sets the verdicts from the findings. A built-in check whose verdict is unknown does not count, because
// otherwise no node would be healthy for an ordinary user.
func (r *Report) SetVerdicts() {
	r.Report.SetVerdicts()
	for _, finding := range r.Checks {
		if finding.Verdict == probes.Unhealthy || finding.Check == UserCheck {
			r.Verdict = probes.WorstVerdict(r.Verdict, finding.Verdict)
		}
	}
}

// Fault returns the first unhealthy part, if there is one.
func (r Report) Fault() probes.Fault {
	for _, g := range r.GPUs {
		if finding := probes.WorstFinding(g.Findings); finding.Verdict == probes.Unhealthy {
			return probes.Fault{Host: g.Host, GPU: g.Label(), Reason: finding.Reason, Message: finding.Message}
		}
	}
	for _, finding := range r.Checks {
		if finding.Verdict == probes.Unhealthy {
			return probes.Fault{Host: finding.Host, Reason: finding.Reason, Message: finding.Message}
		}
	}
	return probes.Fault{}
}
