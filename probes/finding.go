// Package probes defines the results that all checks of a node share: a Finding with its Verdict, and a Fault.
//
// The packages below it read the node and the job, and never act on what they find. Begin with health, which runs the
// checks of gpu and host through a run. stacks reads the job's threads, sockets lists its connections, nccl reads what
// NCCL does, and coredump names the running GPU kernels. inspect runs the readings that can hang in child processes.
package probes

// Verdict is the outcome of a health check.
type Verdict string

const (
	// Healthy means that the check has passed.
	Healthy Verdict = "healthy"
	// Unhealthy means that the check has found a fault.
	Unhealthy Verdict = "unhealthy"
	// Unknown means that the check could not run, or that its result proves nothing. It never cordons a node.
	Unknown Verdict = "unknown"
)

// Finding is one result of a health check.
type Finding struct {
	// Host is the node that was checked. It is set only in a job of many nodes.
	Host string `json:"host,omitempty"`
	// Check names the check, such as "nvml" or "ib".
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	// Reason is a short and stable name for programs, such as "gpu-lost".
	Reason string `json:"reason"`
	// Message explains the result to people.
	Message string `json:"message"`
}

// WorstVerdict combines the verdicts of the parts of a whole. One unhealthy part makes the whole unhealthy. The whole
// is healthy only if it has parts, and all of them are healthy.
func WorstVerdict(verdicts ...Verdict) Verdict {
	if len(verdicts) == 0 {
		return Unknown
	}
	worst := Healthy
	for _, verdict := range verdicts {
		if verdict == Unhealthy {
			return Unhealthy
		}
		if verdict != Healthy {
			worst = Unknown
		}
	}
	return worst
}

// WorstFinding returns the first of the findings with the worst verdict, or the zero Finding if there are none.
func WorstFinding(findings []Finding) Finding {
	var worst Finding
	for i, finding := range findings {
		if i == 0 || WorstVerdict(worst.Verdict, finding.Verdict) != worst.Verdict {
			worst = finding
		}
	}
	return worst
}
