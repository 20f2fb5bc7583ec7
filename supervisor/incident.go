package supervisor

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/supervisor/machine"
)

// describe puts what the machine has noticed into an incident.
func describe(incident record.Incident, trouble machine.Detection) record.Incident {
	incident.Trigger, incident.SilentRanks = string(trouble.Trigger), trouble.Ranks
	if trouble.Stepped {
		incident.Step = &trouble.Step
	}
	if trouble.Trigger == diagnose.TriggerCrashed {
		incident.ExitCode = &trouble.Code
	} else {
		incident.QuietSeconds = trouble.Quiet.Seconds()
	}
	if trouble.Trigger == diagnose.TriggerSilentRank {
		incident.Diagnosis = incident.WithSilentRanks(trouble.Ranks)
	}
	if trouble.Trigger != diagnose.TriggerBusy {
		incident.Work = ""
	}
	return incident
}

// verdictOf returns the part of a diagnosis that the machine decides on. Its Way, which identifies the kind of
// failure, quotes the job's output and is stored redacted with the restart budget. Way is redacted here too, so
// that it equals the stored value after a requeue.
func verdictOf(diagnosis diagnose.Diagnosis) diagnose.Assessment {
	verdict := diagnosis.Assess()
	verdict.FailureKey = secret.Redact(verdict.FailureKey)
	return verdict
}

func inOneLine(incident record.Incident) string {
	return fmt.Sprintf("%s: %s: %s", report.Headline(incident), incident.Cause, incident.Summary)
}

func (s *supervisor) print(headline, body string) {
	s.log.Warn(strings.TrimSuffix(report.Plain(headline)+"\n"+body, "\n"))
}

func (s *supervisor) warnOfStall(warning machine.Warn) {
	incident := record.Redacted(describe(s.seen, warning.Detection))
	headline := "warning: " + report.Headline(incident)
	switch {
	case warning.Left > 0:
		headline += "; acting in " + report.Duration(warning.Left) + " unless the job moves"
	case incident.WaitsForUser:
		headline += "; waiting"
	}
	s.print(headline, report.Incident(incident, ""))
	s.note(record.Event{Kind: record.Warned, Message: inOneLine(incident)})
}

// snapshot opens an incident with the last look, and shows its stacks before anything is killed.
func (s *supervisor) snapshot(trouble machine.Detection) {
	incident := describe(s.seen, trouble)
	if trouble.Trigger == diagnose.TriggerFault { // the job was not stalled, so only its stacks mean anything
		incident.Diagnosis = diagnose.Diagnosis{Culprits: []int{}, Groups: append([]diagnose.Group{}, incident.Groups...)}.WithFault(s.fatal)
		incident.Time = time.Now()
	}
	incident.Output = s.output()
	incident = record.Redacted(incident) // This incident is passed to --collect, on other nodes too.
	s.incident = &incident
	s.note(record.Event{Kind: record.Stalled, Message: inOneLine(incident)})
	if len(incident.Groups) > 0 {
		s.print("stacks, innermost call first", report.Groups(incident.Groups))
	}
}

// open returns the incident that is open. A crash leaves nothing to snapshot, so its incident opens late.
func (s *supervisor) open() *record.Incident {
	if s.incident == nil {
		s.incident = new(record.NewIncident(diagnose.Diagnosis{}, nil))
		if s.incident.Host = s.config.Node.Name; s.attempt != nil {
			s.incident.Attempt, s.incident.Diagnosis, s.incident.Output = s.number, s.exit.Diagnosis, s.output()
			s.incident.Host = cmp.Or(s.exit.Diagnosis.Node, s.incident.Host)
		}
	}
	return s.incident
}

func (s *supervisor) probe(cause diagnose.Cause) {
	stepped := s.step != nil
	s.later(func(a *attempt) func() {
		var health host.Report
		s.guardReport("checking the nodes", func() { health = a.job.Probe(cause, stepped) })
		return func() {
			s.open().Survivors, a.remains.Survivors = a.remains.Survivors, nil
			s.guardReport("reporting an incident", func() { s.incident.AddHealth(health) })
			s.handle(machine.Probed{ForAttempt: a.of(), Fault: cmp.Or(health.Fault(), a.fatal)})
		}
	})
}

func (s *supervisor) conclude(c machine.CloseIncident) {
	incident := *s.open()
	s.incident = nil
	if c.Trigger == diagnose.TriggerCrashed || c.Trigger == diagnose.TriggerUnfit {
		incident = describe(incident, c.Detection)
	}
	incident.Action, incident.Reason = record.Action(c.Action), c.Reason
	incident = record.Redacted(incident)
	s.remember()
	s.audience.incidents[string(incident.Cause)]++
	s.hooks.Go(func() { s.runHook(s.farewell, "--on-incident", s.config.OnIncident, incident) })
	s.guardReport("saving an incident", func() { s.record.SaveIncident(incident, report.Stacks(incident)) })
	s.note(record.Event{Kind: record.Decided, Message: fmt.Sprintf("%s: %s", c.Action, c.Reason)})
	s.guardReport("reporting an incident", func() { s.print(report.Headline(incident), report.Incident(incident, s.record.Dir())) })
	if c.Action == restart.Cordon {
		s.hooks.Go(func() { s.leave(s.farewell, incident, !c.Continues) })
	}
}
