// Package host checks what a node has besides its GPUs: the kernel's log, the IOMMU and PCIe switches,
// InfiniBand ports and memory. What an ordinary user cannot read is unknown, and says so.
package host

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// UserCheck is the Check of a finding that comes from a --check command.
const UserCheck = "check"

// Report is the health of a node.
type Report struct {
	gpu.Report
	// Checks are about all but the GPUs.
	Checks []probes.Finding `json:"checks"`
}

// Sum sets the verdicts from the findings. A check of ours that is unknown does not count, or no node
// would be healthy to an ordinary user.
func (r *Report) Sum() {
	r.Report.Sum()
	for _, finding := range r.Checks {
		if finding.Verdict == probes.Unhealthy || finding.Check == UserCheck {
			r.Verdict = probes.Worst(r.Verdict, finding.Verdict)
		}
	}
}

// Fault returns the first unhealthy part, if there is one.
func (r Report) Fault() probes.Fault {
	for _, g := range r.GPUs {
		if finding := probes.Deciding(g.Findings); finding.Verdict == probes.Unhealthy {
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

// Tree is the root below which /sys and /proc are found. Its zero value is the machine's own.
type Tree string

func (t Tree) path(parts ...string) string {
	return filepath.Join(string(t)+"/", filepath.Join(parts...))
}

func readText(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(string(data))
}

func finding(check string, verdict probes.Verdict, reason, format string, args ...any) probes.Finding {
	return probes.Finding{Check: check, Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}
