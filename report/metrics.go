package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"stepwatch/record"
)

var labelEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// Metrics renders a status in Prometheus's text format.
func Metrics(s record.Status, job string) string {
	var text strings.Builder
	var name string
	family := func(suffix, kind, help string) {
		name = "stepwatch_" + suffix
		fmt.Fprintf(&text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)
	}
	sample := func(value any, labels ...string) {
		fmt.Fprintf(&text, `%s{job_id="%s"`, name, labelEscapes.Replace(OneLine(job)))
		for pair := range slices.Chunk(labels, 2) {
			fmt.Fprintf(&text, `,%s="%s"`, pair[0], labelEscapes.Replace(OneLine(pair[1])))
		}
		fmt.Fprintf(&text, "} %v\n", value)
	}
	gauge := func(suffix, help string, value any) {
		family(suffix, "gauge", help)
		sample(value)
	}

	gauge("up", "1 while the run lasts.", map[bool]int{true: 1}[s.State != record.Ended])
	gauge("updated_timestamp_seconds", "When these values were taken.", s.Time.Unix())
	gauge("attempt", "The number of the current attempt.", s.Attempt)
	gauge("quiet_seconds", "The time since the job's last progress.", s.QuietSeconds)
	if s.Step != nil {
		gauge("step", "The job's last step.", *s.Step)
		gauge("steps_per_second", "The job's recent rate.", s.Rate)
	}
	if s.ActionInSeconds != nil {
		gauge("action_in_seconds", "The time until a job that stays as it is would be ended.", *s.ActionInSeconds)
	}
	family("incidents_total", "counter", "Stalls and crashes, by cause.")
	for _, cause := range slices.Sorted(maps.Keys(s.Incidents)) {
		sample(s.Incidents[cause], "cause", cause)
	}
	family("rank_quiet_seconds", "gauge", "The time since a rank's last progress.")
	for _, r := range s.Ranks {
		sample(r.QuietSeconds, "rank", fmt.Sprint(r.Rank), "node", r.Node)
	}
	family("rank_step", "gauge", "A rank's last step.")
	for _, r := range s.Ranks {
		if r.Step != nil {
			sample(*r.Step, "rank", fmt.Sprint(r.Rank), "node", r.Node)
		}
	}
	return text.String()
}
