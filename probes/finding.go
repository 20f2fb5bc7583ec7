// Package probes holds the words that all checks of a node share.
package probes

// Verdict is the outcome of a check. Unknown never cordons a node.
type Verdict string

// The three verdicts.
const (
	Healthy   Verdict = "healthy"
	Unhealthy Verdict = "unhealthy"
	Unknown   Verdict = "unknown"
)

// Finding is the result of one check: a short reason for programs beside a message for people.
type Finding struct {
	Host    string  `json:"host,omitempty"` // in a job of many nodes
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Reason  string  `json:"reason"`
	Message string  `json:"message"`
}

// Worst sums up verdicts. One unhealthy part makes the whole unhealthy, and the whole is healthy only
// if there are parts and all of them are.
func Worst(verdicts ...Verdict) Verdict {
	worst := Healthy
	for _, verdict := range verdicts {
		if verdict == Unhealthy {
			return Unhealthy
		}
		if verdict != Healthy {
			worst = Unknown
		}
	}
	if len(verdicts) == 0 {
		return Unknown
	}
	return worst
}

// Deciding returns the first of the findings that carry their worst verdict.
func Deciding(findings []Finding) (deciding Finding) {
	for i, finding := range findings {
		if i == 0 || Worst(deciding.Verdict, finding.Verdict) != deciding.Verdict {
			deciding = finding
		}
	}
	return deciding
}
