package report

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// maxListLength limits each list in an incident's text: the groups of ranks, the survivors and the findings. The text
// then fits on one screen, whatever the number of ranks.
const maxListLength = 8

// Headline says in one line what triggered an incident, and when.
func Headline(incident record.Incident) string {
	when := describeStep(incident)
	noProgress := "no progress for " + formatSeconds(incident.QuietSeconds)
	var what string
	switch diagnose.Trigger(incident.Trigger) {
	case diagnose.TriggerIdle:
		what = noProgress
	case diagnose.TriggerBusy:
		what = "busy, but " + noProgress
	case diagnose.TriggerProven:
		what = "certain hang: " + noProgress
	case diagnose.TriggerSilentRank:
		what = diagnose.RanksWithVerb(incident.SilentRanks, "has", "have") + " made " + noProgress
		when = "while others advance"
	case diagnose.TriggerUnfit:
		return "node " + incident.Host + " is unhealthy"
	case diagnose.TriggerFault:
		what = "the hardware has failed"
	case diagnose.TriggerRequested:
		what = "restart requested"
	case diagnose.TriggerCrashed:
		what = describeCrash(incident)
	default:
		what = "snapshot"
		if incident.Attempt == 0 { // The processes were not started by stepwatch, so their step is not known.
			return what
		}
	}
	return fmt.Sprintf("%s %s (attempt %d)", what, when, incident.Attempt)
}

// SnapshotHeadline introduces a dump, whose diagnosis assumes a stall although the job may be healthy.
func SnapshotHeadline(snapshot record.Incident) string {
	// recentSeconds is well below any timeout that suits a real job.
	const recentSeconds = 2
	headline := Headline(snapshot)
	ago := formatSeconds(snapshot.QuietSeconds)
	switch {
	case snapshot.Step == nil:
		return headline + "; if the job is stalled:"
	case snapshot.QuietSeconds < recentSeconds:
		return headline + "; the job made progress " + ago + " ago and looks healthy, but if it stalled right here:"
	}
	return headline + "; the last progress was " + ago + " ago; if the job is stalled:"
}

// describeStep says how far the attempt had come.
func describeStep(incident record.Incident) string {
	if incident.StepsUnknown {
		return "at an unknown step"
	}
	if incident.Step == nil {
		return "before the first step"
	}
	return fmt.Sprintf("after step %d", *incident.Step)
}

func describeCrash(incident record.Incident) string {
	exitCode := incident.ExitCode
	switch {
	case exitCode == nil:
		return "the job crashed"
	case *exitCode == 0 && (incident.Error != "" || incident.Cause == diagnose.RankDied):
		return "the command exited with 0, but the training failed"
	case *exitCode == 0:
		return "the job ended early"
	}
	return fmt.Sprintf("the job crashed with exit code %d", *exitCode)
}

// Incident returns the lines below an incident's headline: the cause, where the ranks are, the health of the
// hardware, and the action taken. Unless runDir is empty, the last line is the command that shows the whole run.
func Incident(incident record.Incident, runDir string) string {
	var w textWriter
	w.row("cause", "%s: %s", incident.Cause, incident.Summary)
	writeGroups(&w, incident)
	if strings.HasPrefix(incident.Device, "GPU") {
		w.row("device", "%s", incident.Device)
	}
	if incident.Work != "" {
		w.row("working", "%s", incident.Work)
	}
	for _, note := range notesOf(incident) {
		w.row("note", "%s", note)
	}
	for _, survivor := range firstN(incident.Survivors, maxListLength) {
		w.row("survivor", "%s", Survivor(survivor))
	}
	if incident.Rescue != nil {
		w.row("rescue", "%s", Rescue(*incident.Rescue))
	}
	for _, path := range firstN(incident.HalfWritten, maxListLength) {
		w.row("note", "%s was left half written", path)
	}
	writeHealth(&w, incident)
	switch {
	case incident.Action == record.ActionRestart: // The reason for a restart begins with that word.
		w.row("action", "%s", incident.Reason)
	case incident.Action == record.ActionCordon && incident.Reason == incident.Summary:
		w.row("action", "cordon")
	case incident.Reason != "":
		w.row("action", "%s: %s", incident.Action, incident.Reason)
	}
	if runDir != "" {
		w.row("report", "stepwatch report %s", Quote(runDir))
	}
	return w.String()
}

// notesOf returns the notes of an incident's diagnosis, as far as they fit its trigger.
func notesOf(incident record.Incident) []string {
	trigger := diagnose.Trigger(incident.Trigger)
	// A known wait, as for a lock or for other ranks, explains a stall better than missing steps do.
	isUnexplained := (incident.Cause == diagnose.RankStuck || incident.Cause == diagnose.Unknown) &&
		!incident.HasWaitingRanks()
	switch {
	case trigger == diagnose.TriggerRequested: // The diagnosis may be that of a healthy job, which needs no remedy.
		return []string{"this cause holds only if the job was stalled when you asked for the restart"}
	case trigger == diagnose.TriggerIdle && incident.Step == nil && !incident.StepsUnknown && isUnexplained:
		const hint = "if the job was still starting, raise --startup-timeout; " +
			"if it was already training, show stepwatch its steps, as with --progress-regex"
		return append(slices.Clone(incident.Notes), hint)
	}
	return incident.Notes
}

// Rescue says in one line what has come of a rescue.
func Rescue(rescue record.Rescue) string {
	if !rescue.Saved() || rescue.Rank == nil {
		return fmt.Sprintf("%s: %s", rescue.Outcome, rescue.Reason)
	}
	what := "its state"
	if rescue.Step != nil {
		what = fmt.Sprintf("step %d", *rescue.Step)
	}
	duration := formatSeconds(rescue.Seconds)
	return fmt.Sprintf("rank %d has saved %s to %s, in %s", *rescue.Rank, what, rescue.Path, duration)
}

// Survivor describes a process that has survived SIGKILL.
func Survivor(process stacks.Process) string {
	return withHost(process.Host, fmt.Sprintf("pid %d (%s) survived SIGKILL, in state %s %s",
		process.PID, process.Name, process.State, process.Wchan))
}

func writeGroups(w *textWriter, incident record.Incident) {
	for _, group := range firstN(incident.Groups, maxListLength) {
		writeGroup(w, incident, group)
	}
	if hidden := len(incident.Groups) - maxListLength; hidden > 0 {
		w.row("", "and %d more groups of ranks", hidden)
	}
}

// writeGroup writes one line that says where in the program a group of ranks is.
func writeGroup(w *textWriter, incident record.Incident, group diagnose.Group) {
	if len(group.Ranks) == 0 {
		return
	}
	var inPhase string
	if phase := incident.Phases[group.Ranks[0]]; phase != "" {
		inPhase = ", in phase " + phase
	}
	if group.Waits != "" {
		var from string
		if group.Location != "" {
			from = ", from " + group.Location
		}
		w.line("  %s in %s%s%s", diagnose.RanksWithVerb(group.Ranks, "waits", "wait"), group.Waits, from, inPhase)
		return
	}
	text := diagnose.FormatLocation(group.Location, group.Doing) + inPhase
	if identity := identifyGroup(group, incident.Host); identity != "" {
		text = identity + ": " + text
	}
	w.row(diagnose.FormatRanks(group.Ranks), "%s", text)
}

// identifyGroup names the nodes of a group. For a group of one process, it also names the GPU and the pid.
func identifyGroup(group diagnose.Group, localHost string) string {
	oneProcess := len(group.PIDs) == 1
	var parts []string
	if len(group.Hosts) > 0 {
		parts = append(parts, diagnose.FormatNodes(group.Hosts))
	} else if oneProcess && localHost != "" {
		parts = append(parts, localHost)
	}
	gpuName, _, _ := strings.Cut(group.GPU, " (") // The details in parentheses would make the line too long.
	if oneProcess && gpuName != "" {
		parts = append(parts, gpuName)
	}
	if oneProcess && group.PIDs[0] > 0 {
		parts = append(parts, fmt.Sprintf("pid %d", group.PIDs[0]))
	}
	return strings.Join(parts, ", ")
}
