package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"stepwatch/record"
)

// Metrics renders a status in Prometheus's text format. Every sample has the job's name in the label job_id.
func Metrics(status record.Status, job string) string {
	w := metricsWriter{job: job}
	up := 1
	if status.State == record.Ended {
		up = 0
	}
	w.gauge("up", "1 while the run lasts.", up)
	w.gauge("updated_timestamp_seconds", "When these values were taken.", status.Time.Unix())
	w.gauge("attempt", "The number of the current attempt.", status.Attempt)
	w.gauge("quiet_seconds", "The time since the job's last progress.", status.QuietSeconds)
	if status.Step != nil {
		w.gauge("step", "The job's last step.", *status.Step)
		w.gauge("steps_per_second", "The job's recent rate.", status.Rate)
	}
	if status.ActionInSeconds != nil {
		const help = "The time until a job that stays as it is would be ended."
		w.gauge("action_in_seconds", help, *status.ActionInSeconds)
	}

	w.beginMetric("incidents_total", "counter", "Stalls and crashes, by cause.")
	for _, cause := range slices.Sorted(maps.Keys(status.Incidents)) {
		w.sample(status.Incidents[cause], "cause", cause)
	}
	w.beginMetric("rank_quiet_seconds", "gauge", "The time since a rank's last progress.")
	for _, rank := range status.Ranks {
		w.sample(rank.QuietSeconds, "rank", fmt.Sprint(rank.Rank), "node", rank.Node)
	}
	w.beginMetric("rank_step", "gauge", "A rank's last step.")
	for _, rank := range status.Ranks {
		if rank.Step != nil {
			w.sample(*rank.Step, "rank", fmt.Sprint(rank.Rank), "node", rank.Node)
		}
	}
	return w.text.String()
}

// metricsWriter builds a text in Prometheus's format.
type metricsWriter struct {
	text strings.Builder
	job  string
	// metric is the full name of the metric whose samples are being written.
	metric string
}

// beginMetric writes the header of a metric. The samples that follow belong to that metric.
func (w *metricsWriter) beginMetric(name, metricType, help string) {
	w.metric = "stepwatch_" + name
	fmt.Fprintf(&w.text, "# HELP %s %s\n# TYPE %s %s\n", w.metric, help, w.metric, metricType)
}

// sample writes one value. In labels, the name of each label is followed by the label's value.
func (w *metricsWriter) sample(value any, labels ...string) {
	fmt.Fprintf(&w.text, `%s{job_id="%s"`, w.metric, escapeLabel(w.job))
	for label := range slices.Chunk(labels, 2) {
		fmt.Fprintf(&w.text, `,%s="%s"`, label[0], escapeLabel(label[1]))
	}
	fmt.Fprintf(&w.text, "} %v\n", value)
}

// gauge writes a metric that has a single sample.
func (w *metricsWriter) gauge(name, help string, value any) {
	w.beginMetric(name, "gauge", help)
	w.sample(value)
}

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

func escapeLabel(value string) string { return labelEscaper.Replace(OneLine(value)) }
