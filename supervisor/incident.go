package supervisor

import (
	"fmt"
	"strings"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/report"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/record"
)

// describe puts what the machine has noticed into an incident.
func describe(incident record.Incident, trouble machine.Trouble) record.Incident {
	incident.Trigger, incident.Ranks = string(trouble.Trigger), trouble.Ranks
	if trouble.Stepped {
		incident.Step = &trouble.Step
	}
	if trouble.Trigger == machine.Crashed {
		incident.ExitCode = &trouble.Code
	} else {
		incident.QuietSeconds = trouble.Quiet.Seconds()
	}
	if trouble.Trigger == machine.SilentRank {
		incident.Diagnosis = incident.OfSilent(trouble.Ranks)
	}
	if trouble.Trigger != machine.Busy {
		incident.Work = ""
	}
	return incident
}

func inOneLine(incident record.Incident) string {
	return fmt.Sprintf("%s: %s: %s", report.Headline(incident), incident.Cause, incident.Summary)
}

func (s *supervisor) print(headline, body string) {
	s.log.Warn(strings.TrimSuffix(report.Plain(headline)+"\n"+body, "\n"))
}

func (s *supervisor) warnOfStall(warning machine.Warn) {
	incident := describe(s.seen, warning.Trouble)
	headline := "warning: " + report.Headline(incident)
	switch {
	case warning.Left > 0:
		headline += "; acting in " + report.Duration(warning.Left) + " unless the job moves"
	case incident.HeldUp:
		headline += "; waiting"
	}
	s.print(headline, report.Incident(incident, ""))
	s.note(record.Event{Kind: record.Warned, Message: inOneLine(incident)})
}

// snapshot opens an incident with the last look, and shows its stacks before anything is killed.
func (s *supervisor) snapshot(trouble machine.Trouble) {
	incident := describe(s.seen, trouble)
	incident.Output = s.job.Output()
	s.incident = &incident
	s.note(record.Event{Kind: record.Stalled, Message: inOneLine(incident)})
	if len(incident.Groups) > 0 {
		s.print("stacks, innermost call first", report.Groups(incident.Groups))
	}
}

// open returns the incident that is open. A crash leaves nothing to snapshot, so its incident opens late.
func (s *supervisor) open() *record.Incident {
	if s.incident == nil {
		s.incident = new(record.NewIncident(s.remains.Diagnosis, nil))
		s.incident.Attempt, s.incident.Host, s.incident.Output = s.number, s.host, s.job.Output()
	}
	return s.incident
}

func (s *supervisor) probe() {
	s.later(func(a *attempt) func() {
		result := a.job.Probe(s.ctx)
		return func() {
			s.open().GPUs = result.GPUs
			s.handle(machine.Probed{Of: a.of(), GPUs: result.Verdict})
		}
	})
}

func (s *supervisor) conclude(c machine.Conclude) {
	incident := *s.open()
	s.incident = nil
	if c.Trigger == machine.Crashed {
		incident = describe(incident, c.Trouble)
	}
	incident.Action, incident.Reason, incident.Survivors = c.Action, c.Reason, s.remains.Survivors
	s.remains.Survivors = nil
	for _, g := range incident.GPUs {
		if g.Verdict == probes.Unhealthy && incident.Cause != diagnose.GPUFault {
			incident.Notes = append(incident.Notes, fmt.Sprintf("it showed as %s: %s", incident.Cause, incident.Summary))
			incident.Cause, incident.Summary = diagnose.GPUFault, probes.Deciding(g.Findings).Message
		}
	}
	s.record.Save(incident, report.Stacks(incident))
	s.note(record.Event{Kind: record.Decided, Message: fmt.Sprintf("%s: %s", c.Action, c.Reason)})
	s.print(report.Headline(incident), report.Incident(incident, s.record.Dir()))
}
