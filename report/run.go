package report

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/record"
)

// maxOutputLines is how many of the job's last lines are shown with an incident that has no stacks, such as a crash.
const maxOutputLines = 15

// Run renders the output of "stepwatch report": the whole run, attempt by attempt.
func Run(run *record.Run) string {
	var w textWriter
	w.line("run %s", run.Dir)
	if run.Slurm != nil {
		job := describeJob(run.Slurm)
		if allocation := allocationToShow(run); allocation != "" {
			job += ", with the allocation " + allocation
		}
		w.row("job", "%s", job)
	}
	w.row("command", "%s", Quote(run.Command...))
	w.row("started", "%s on %s", formatDateTime(run.Started), run.Host)
	writeNodes(&w, run)
	w.row("state", "%s", describeEnd(run))
	if run.TimeLimit != "" {
		w.row("limit", "%s", run.TimeLimit)
	}
	writeAccount(&w, run)
	for _, damage := range run.Damage {
		w.row("damaged", "%s", damage)
	}

	const beforeFirstAttempt = 0
	notices := noticesToShow(run)
	writeNotices(&w, notices, beforeFirstAttempt)
	remaining := writeIncidentsUpTo(&w, run.Incidents, beforeFirstAttempt)
	for _, attempt := range run.Attempts {
		w.line("")
		w.line("attempt %d: %s", attempt.Number, describeAttempt(attempt))
		for _, note := range attempt.WarmNotes {
			w.row("standby", "%s", note)
		}
		for _, note := range notesOnAttempt(run, attempt) {
			w.row(note.Label, "%s", note.Text)
		}
		writeNotices(&w, notices, attempt.Number)
		remaining = writeIncidentsUpTo(&w, remaining, attempt.Number)
	}
	// A damaged record can hold the incidents of attempts that it does not list.
	for _, incident := range remaining {
		writeFullIncident(&w, incident)
	}
	return w.String()
}

// reportCommand returns the command that shows a run.
func reportCommand(run *record.Run) string { return "stepwatch report " + Quote(run.ShortPath) }

// describeJob returns a text such as "5_7 (sweep)".
func describeJob(job *record.SlurmJob) string {
	if job.Name == "" {
		return job.ID
	}
	return fmt.Sprintf("%s (%s)", job.ID, job.Name)
}

// writeNodes writes all nodes of a run that has more than one.
func writeNodes(w *textWriter, run *record.Run) {
	const nodesPerLine = 8
	if len(run.Nodes) <= 1 {
		return
	}
	label := "nodes"
	for line := range slices.Chunk(run.Nodes, nodesPerLine) {
		w.row(label, "%s", strings.Join(line, " "))
		label = ""
	}
}

// allocationToShow returns the nodes that Slurm has given the job, unless that is just the run's own node. A run can
// use fewer nodes than those, or can have ranks on nodes that stepwatch does not see.
func allocationToShow(run *record.Run) string {
	if run.Slurm == nil || run.Slurm.NodeList == run.Host {
		return ""
	}
	return run.Slurm.NodeList
}

// describeEnd gives the state of a run, with its length.
func describeEnd(run *record.Run) string {
	length := formatSeconds(recordedSeconds(run))
	switch {
	case run.ExitCode != nil:
		return fmt.Sprintf("%s after %s, with exit code %d", run.State, length, *run.ExitCode)
	case run.IsActive():
		return fmt.Sprintf("%s, %s after its start", run.State, length)
	}
	return fmt.Sprintf("%s after %s; stepwatch (pid %d) was killed, or its node has gone", run.State, length, run.PID)
}

func describeAttempt(attempt record.Attempt) string {
	text := "started at " + formatTimeOfDay(attempt.Started)
	if attempt.Warm {
		text = "started warm at " + formatTimeOfDay(attempt.Started)
	}
	if !attempt.FirstStep.IsZero() {
		text += ", first step after " + Duration(attempt.FirstStep.Sub(attempt.Started))
	}
	if attempt.LastStep != nil {
		text += fmt.Sprintf(", last step %d", *attempt.LastStep)
	}
	if attempt.ExitCode != nil {
		text += fmt.Sprintf(", exit code %d after %s", *attempt.ExitCode, Duration(attempt.Ended.Sub(attempt.Started)))
	}
	return text
}

func writeNotices(w *textWriter, notices []record.Event, attempt int) {
	for _, notice := range notices {
		if notice.Attempt == attempt {
			w.row(formatTimeOfDay(notice.Time), "%s", notice.Message)
		}
	}
}

// writeIncidentsUpTo writes the incidents of an attempt and of earlier attempts, and returns the later incidents.
func writeIncidentsUpTo(w *textWriter, incidents []record.Incident, attempt int) []record.Incident {
	for len(incidents) > 0 && incidents[0].Attempt <= attempt {
		writeFullIncident(w, incidents[0])
		incidents = incidents[1:]
	}
	return incidents
}

// writeFullIncident writes an incident with its stacks, or with the job's last output if there are no stacks.
func writeFullIncident(w *textWriter, incident record.Incident) {
	w.line("")
	w.line("%s %s", formatTimeOfDay(incident.Time), Headline(incident))
	w.verbatim(Incident(incident, ""))
	switch {
	case len(incident.Groups) > 0:
		w.line("stacks, innermost call first:")
		w.verbatim(Groups(incident.Groups))
	case len(incident.Output) > 0:
		w.line("last output:")
		for _, line := range incident.Output[max(len(incident.Output)-maxOutputLines, 0):] {
			w.line("  %s", line)
		}
	}
}
