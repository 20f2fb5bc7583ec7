package report

import (
	"fmt"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// maxGroups keeps a diagnosis to one screen, whatever the number of ranks.
const maxGroups = 8

// Headline says in one line what was noticed.
func Headline(i record.Incident) string {
	when := "before the first step"
	if i.Step != nil {
		when = fmt.Sprintf("after step %d", *i.Step)
	}
	quiet := Duration(time.Duration(i.QuietSeconds * float64(time.Second)))
	var what string
	switch diagnose.Trigger(i.Trigger) {
	case diagnose.TriggerIdle:
		what = "no progress for " + quiet
	case diagnose.TriggerBusy:
		what = "busy, but no progress for " + quiet
	case diagnose.TriggerProven:
		what = "certain hang: no progress for " + quiet
	case diagnose.TriggerSilentRank:
		what, when = diagnose.RanksWithVerb(i.SilentRanks, "has", "have")+" made no progress for "+quiet, "while others advance"
	case diagnose.TriggerUnfit:
		return "node " + i.Host + " is unhealthy"
	case diagnose.TriggerFault:
		what = "the hardware has failed"
	case diagnose.TriggerRequested:
		what = "restart requested"
	case diagnose.TriggerCrashed:
		what = "the job crashed"
		if i.ExitCode != nil && *i.ExitCode == 0 {
			what = "the job ended early"
		} else if i.ExitCode != nil {
			what += fmt.Sprintf(" with exit code %d", *i.ExitCode)
		}
	default:
		what = "snapshot"
		if i.Attempt == 0 {
			return what
		}
	}
	return fmt.Sprintf("%s %s (attempt %d)", what, when, i.Attempt)
}

// Incident returns the lines below an incident's headline. dir is the run directory, or "".
func Incident(i record.Incident, dir string) string {
	var p page
	p.row("cause", "%s: %s", i.Cause, i.Summary)
	for _, g := range i.Groups[:min(len(i.Groups), maxGroups)] {
		p.group(i, g)
	}
	if more := len(i.Groups) - maxGroups; more > 0 {
		p.row("", "and %d more groups of ranks", more)
	}
	if strings.HasPrefix(i.Device, "GPU") {
		p.row("device", "%s", i.Device)
	}
	if i.Work != "" {
		p.row("working", "%s", i.Work)
	}
	for _, note := range i.Notes {
		p.row("note", "%s", note)
	}
	for _, survivor := range i.Survivors[:min(len(i.Survivors), maxGroups)] {
		p.row("survivor", "%s", Survivor(survivor))
	}
	p.health(i)
	switch {
	case i.Action == record.ActionRestart:
		p.row("action", "%s", i.Reason)
	case i.Action == record.ActionCordon && i.Reason == i.Summary:
		p.row("action", "cordon")
	case i.Reason != "":
		p.row("action", "%s: %s", i.Action, i.Reason)
	}
	if dir != "" {
		p.row("report", "stepwatch report %s", Quote(dir))
	}
	return p.String()
}

// Survivor tells of a process that cannot be killed.
func Survivor(p stacks.Process) string {
	return on(p.Host, fmt.Sprintf("pid %d (%s) survived SIGKILL, in state %s %s", p.PID, p.Name, p.State, p.Wchan))
}

func on(host, text string) string { return strings.TrimPrefix(host+": "+text, ": ") }

func (p *page) group(i record.Incident, g diagnose.Group) {
	if len(g.Ranks) == 0 {
		return
	}
	var phase string
	if name := i.Phases[g.Ranks[0]]; name != "" {
		phase = ", in phase " + name
	}
	if g.Waits != "" {
		from := ""
		if g.Location != "" {
			from = ", from " + g.Location
		}
		p.line("  %s in %s%s%s", diagnose.RanksWithVerb(g.Ranks, "waits", "wait"), g.Waits, from, phase)
		return
	}
	var who []string
	if len(g.Hosts) > 0 {
		who = append(who, diagnose.FormatNodes(g.Hosts))
	} else if len(g.PIDs) == 1 && i.Host != "" {
		who = append(who, i.Host)
	}
	if gpu, _, _ := strings.Cut(g.GPU, " ("); len(g.PIDs) == 1 && gpu != "" {
		who = append(who, gpu)
	}
	if len(g.PIDs) == 1 && g.PIDs[0] > 0 {
		who = append(who, fmt.Sprintf("pid %d", g.PIDs[0]))
	}
	where := diagnose.FormatLocation(g.Location, g.Doing) + phase
	if len(who) > 0 {
		where = strings.Join(who, ", ") + ": " + where
	}
	p.row(diagnose.FormatRanks(g.Ranks), "%s", where)
}
