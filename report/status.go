package report

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"stepwatch/record"
)

func seconds(s float64) string { return Duration(time.Duration(s * float64(time.Second))) }

func stepText(step *int64) string {
	if step == nil {
		return "-"
	}
	return fmt.Sprint(*step)
}

func rateText(rate float64) string {
	switch {
	case rate <= 0:
		return "-"
	case rate < 0.5:
		return fmt.Sprintf("%.1f s/step", 1/rate)
	}
	return fmt.Sprintf("%.1f/s", rate)
}

// Status renders a run's status, with at most so many ranks. With colour, those that lag are red.
func Status(run *record.Run, s record.Status, most int, colour bool) string {
	var p page
	p.line("%s on %s", Quote(run.Command...), run.Host)
	switch s.State {
	case record.Ended:
		p.line("ended at %s with exit code %d, in attempt %d at step %s", s.Time.Local().Format(time.DateTime), *run.ExitCode, s.Attempt, stepText(s.Step))
	case record.Dead:
		p.line("dead: stepwatch (pid %d) was killed, or its node has gone; this is from %s", run.PID, s.Time.Local().Format(time.DateTime))
	default:
		facts := fmt.Sprintf("%s, attempt %d", s.State, s.Attempt)
		if s.Step != nil {
			facts += fmt.Sprintf(", step %d at %s", *s.Step, rateText(s.Rate))
		}
		if facts += ", quiet for " + seconds(s.QuietSeconds); s.ActionInSeconds != nil {
			facts += "; acting in " + seconds(*s.ActionInSeconds) + " unless it moves"
		}
		if age := time.Since(s.Time); age > 15*time.Second {
			facts += " (as of " + Duration(age) + " ago)"
		}
		p.line("%s", facts)
	}
	if len(run.Incidents) > 0 {
		last := run.Incidents[len(run.Incidents)-1]
		p.line("incidents: %d; the last was %s: %s", len(run.Incidents), last.Cause, last.Summary)
	}
	if len(s.Ranks) == 0 {
		return p.String()
	}

	var table strings.Builder
	columns := tabwriter.NewWriter(&table, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "RANK\tNODE\tSTEP\tRATE\tPHASE\tQUIET\tGPU")
	shown := s.Ranks[:min(len(s.Ranks), most)]
	for _, r := range shown {
		fmt.Fprintf(columns, "%d\t%s\t%s\t%s\t%s\t%s\t%s\n", r.Rank, OneLine(r.Node), stepText(r.Step), rateText(r.Rate),
			OneLine(cmp.Or(r.Phase, "-")), seconds(r.QuietSeconds), OneLine(cmp.Or(r.GPU, "-")))
	}
	_ = columns.Flush()
	p.WriteByte('\n')
	for i, line := range strings.Split(strings.TrimSuffix(table.String(), "\n"), "\n") {
		if colour && i == 0 {
			line = "\x1b[1m" + line + "\x1b[0m"
		} else if colour && shown[i-1].QuietSeconds > s.QuietSeconds+5 {
			line = "\x1b[31m" + line + "\x1b[0m"
		}
		p.WriteString(line + "\n")
	}
	if more := len(s.Ranks) - len(shown); more > 0 {
		p.line("and %d more, none of which lags further", more)
	}
	return p.String()
}
