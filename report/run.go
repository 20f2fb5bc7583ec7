package report

import (
	"fmt"
	"time"

	"stepwatch/record"
)

// lastLines is how much of the job's output is shown with a crash.
const lastLines = 15

// Run tells what happened in a run.
func Run(r *record.Run) string {
	var p page
	p.line("run %s", r.Dir)
	p.row("command", "%s", Quote(r.Command...))
	p.row("started", "%s on %s", r.Started.Local().Format(time.DateTime), r.Host)
	if r.ExitCode != nil {
		p.row("ended", "after %s, with exit code %d", Duration(r.Ended.Sub(r.Started)), *r.ExitCode)
	} else {
		p.row("ended", "not yet, or stepwatch (pid %d) was killed", r.PID)
	}
	if len(r.Incidents) > 0 {
		p.row("lost", "%s to hangs and restarts", lost(r))
	}
	for _, damage := range r.Damage {
		p.row("damaged", "%s", damage)
	}
	for _, notice := range r.Notices {
		if notice.Attempt == 0 {
			p.row(notice.Time.Local().Format(time.TimeOnly), "%s", notice.Message)
		}
	}
	shown := 0
	for ; shown < len(r.Incidents) && r.Incidents[shown].Attempt == 0; shown++ {
		p.incident(r.Incidents[shown])
	}
	for _, attempt := range r.Attempts {
		p.line("")
		p.line("attempt %d: %s", attempt.Number, describe(attempt))
		for _, notice := range r.Notices {
			if notice.Attempt == attempt.Number {
				p.row(notice.Time.Local().Format(time.TimeOnly), "%s", notice.Message)
			}
		}
		for ; shown < len(r.Incidents) && r.Incidents[shown].Attempt <= attempt.Number; shown++ {
			p.incident(r.Incidents[shown])
		}
	}
	for _, incident := range r.Incidents[shown:] {
		p.incident(incident)
	}
	return p.String()
}

func describe(a record.Attempt) string {
	text := "started at " + a.Started.Local().Format(time.TimeOnly)
	if !a.FirstStep.IsZero() {
		text += ", first step after " + Duration(a.FirstStep.Sub(a.Started))
	}
	if a.LastStep != nil {
		text += fmt.Sprintf(", last step %d", *a.LastStep)
	}
	if a.ExitCode != nil {
		text += fmt.Sprintf(", exit code %d after %s", *a.ExitCode, Duration(a.Ended.Sub(a.Started)))
	}
	return text
}

func (p *page) incident(i record.Incident) {
	p.line("")
	p.line("%s %s", i.Time.Local().Format(time.TimeOnly), Headline(i))
	p.WriteString(Incident(i, ""))
	if len(i.Groups) > 0 {
		p.line("stacks, innermost call first:")
		p.WriteString(Groups(i.Groups))
	} else if len(i.Output) > 0 {
		p.line("last output:")
		for _, line := range i.Output[max(len(i.Output)-lastLines, 0):] {
			p.line("  %s", line)
		}
	}
}
