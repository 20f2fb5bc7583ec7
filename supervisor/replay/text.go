package replay

import (
	"fmt"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/report"
)

// Text returns a result as "stepwatch analyze" prints it. name is that of the evidence file.
func (r Result) Text(name string) string {
	var text strings.Builder
	line := func(format string, args ...any) { text.WriteString(report.Plain(fmt.Sprintf(format, args...)) + "\n") }
	line("%s: %s", name, r.Outcome)
	if r.Same {
		line("  The run came to the same outcome.")
	} else {
		line("  The run came to ANOTHER outcome: %s", r.Recorded)
	}
	for _, note := range r.Notes {
		line("  Note: %s.", note)
	}
	for _, summary := range r.summariseLooks() {
		line("  %s", summary)
	}
	if r.Incident != nil {
		line("%s", report.Headline(*r.Incident))
		text.WriteString(report.Incident(*r.Incident, ""))
	} else if len(r.Looks) > 0 && r.QuietSeconds > 0 {
		line("  %s", r.describeMargin())
	}
	return text.String()
}

// describeMargin says how close a job without an incident has come to being ended.
func (r Result) describeMargin() string {
	quiet := fmt.Sprintf("The job made no progress for %.1f s", r.QuietSeconds)
	switch {
	case r.AfterIncident:
		return quiet + ", and had passed a deadline: this is the rest of an incident's quiet period."
	case r.ClosestSeconds == nil:
		return quiet + "."
	}
	return quiet + fmt.Sprintf(", and came within %.1f s of the trigger %s.", *r.ClosestSeconds, r.ClosestTrigger)
}

// summariseLooks returns one line for each group of consecutive looks that are alike. The line describes the group's
// first look.
func (r Result) summariseLooks() []string {
	var lines []string
	for start := 0; start < len(r.Looks); {
		first := r.Looks[start]
		end := start + 1
		for end < len(r.Looks) && areAlike(first, r.Looks[end]) {
			end++
		}
		when := fmt.Sprintf("1 look at %.1f s", first.Seconds)
		if end-start > 1 {
			when = fmt.Sprintf("%d looks from %.1f to %.1f s", end-start, first.Seconds, r.Looks[end-1].Seconds)
		}
		lines = append(lines, when+": "+first.describe())
		start = end
	}
	return lines
}

// areAlike reports whether two looks have the same activity. Idle looks must also have the same cause, and looks with
// an unknown activity the same reason.
func areAlike(a, b Look) bool {
	switch {
	case a.Activity != b.Activity:
		return false
	case a.Activity == diagnose.Idle:
		return a.Cause == b.Cause
	case a.Activity == diagnose.ActivityUnknown:
		return a.Reason == b.Reason
	}
	return true
}

func (l Look) describe() string {
	switch {
	case l.Activity == diagnose.Idle:
		return fmt.Sprintf("idle; the cause would be %s", l.Cause)
	case l.Reason != "":
		return fmt.Sprintf("%s: %s", l.Activity, l.Reason)
	case l.Activity == diagnose.ActivityUnknown:
		return "no earlier sample to compare with"
	}
	return l.Activity.String()
}
