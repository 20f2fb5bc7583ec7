package report

import (
	"fmt"
	"strings"
	"time"

	"stepwatch/probes/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/record"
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
	switch machine.Trigger(i.Trigger) {
	case machine.Idle:
		what = "no progress for " + quiet
	case machine.Busy:
		what = "busy, but no progress for " + quiet
	case machine.Proven:
		what = "certain hang: no progress for " + quiet
	case machine.SilentRank:
		what, when = diagnose.Say(i.Ranks, "has", "have")+" made no progress for "+quiet, "while others advance"
	case machine.Unfit:
		return "node " + i.Host + " is unhealthy"
	case machine.Fault:
		what = "the hardware has failed"
	case machine.Requested:
		what = "restart requested"
	case machine.Crashed:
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
	case i.Action == restart.Restart:
		p.row("action", "%s", i.Reason)
	case i.Action == restart.Cordon && i.Reason == i.Summary:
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
		if g.Place != "" {
			from = ", from " + g.Place
		}
		p.line("  %s in %s%s%s", diagnose.Say(g.Ranks, "waits", "wait"), g.Waits, from, phase)
		return
	}
	var who []string
	if len(g.Hosts) > 0 {
		who = append(who, diagnose.Nodes(g.Hosts))
	} else if len(g.PIDs) == 1 && i.Host != "" {
		who = append(who, i.Host)
	}
	if gpu, _, _ := strings.Cut(g.GPU, " ("); len(g.PIDs) == 1 && gpu != "" {
		who = append(who, gpu)
	}
	if len(g.PIDs) == 1 && g.PIDs[0] > 0 {
		who = append(who, fmt.Sprintf("pid %d", g.PIDs[0]))
	}
	where := diagnose.Where(g.Place, g.Doing) + phase
	if len(who) > 0 {
		where = strings.Join(who, ", ") + ": " + where
	}
	p.row(diagnose.Ranks(g.Ranks), "%s", where)
}
