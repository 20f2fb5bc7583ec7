package analyze

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file tells the user what was read, and what was not.

// maxNotesOfAKind bounds the notes about files that could not be read.
const maxNotesOfAKind = 3

func (j *jobFiles) notes(d diagnose.Diagnosis) []string {
	notes := j.errorNotes(d)
	if j.saved.RanksAreGuessed && len(d.Groups) > 0 {
		notes = append(notes, `some stacks do not name their rank, so they are numbered in their order; `+
			`to name a rank, put "rank 3" in a line above its stack or in the file's name`)
	}
	for _, problem := range j.problems[:min(len(j.problems), maxNotesOfAKind)] {
		notes = append(notes, problem.Error())
	}
	if hidden := len(j.problems) - maxNotesOfAKind; hidden > 0 {
		notes = append(notes, fmt.Sprintf("%s could not be read either", countedNoun(hidden, "more file")))
	}
	switch {
	case len(j.unused) > maxNotesOfAKind:
		notes = append(notes, fmt.Sprintf("nothing of use in %s and %d more files", j.unused[0], len(j.unused)-1))
	case len(j.unused) > 0:
		notes = append(notes, "nothing of use in "+strings.Join(j.unused, ", "))
	}
	return notes
}

// errorNotes says where the error of a diagnosis stands. If there is no failure, it names the last error that the job
// has outlived.
func (j *jobFiles) errorNotes(d diagnose.Diagnosis) []string {
	text := d.Error
	if d.TimedOut != nil && text == "" {
		text = d.TimedOut.Error
	}
	for _, log := range j.logs {
		if i := slices.IndexFunc(log.errors, func(e joblog.Error) bool { return e.Text == text }); i >= 0 {
			return []string{fmt.Sprintf("the error is in %s, line %d", log.path, log.errors[i].LineNumber())}
		}
	}
	for _, log := range j.logs {
		if e := log.lastOutlived; e != nil && d.Cause == diagnose.Unknown {
			const note = "the job went on after the error in %s, line %d: %s"
			return []string{fmt.Sprintf(note, log.path, e.LineNumber(), e.Text)}
		}
	}
	return nil
}

// headline lists what the files have held. processes are those whose stacks are shown.
func (j *jobFiles) headline(processes []stacks.Process) string {
	var parts []string
	isOwnDump := len(j.saved.Errors) == 1 && j.saved.Errors[0].Kind == joblog.OwnDiagnosis && len(processes) > 0
	if len(j.logs) > 0 && !isOwnDump {
		parts = append(parts, countedNoun(len(j.logs), "log"))
	}
	if j.hasKernelLines() {
		parts = append(parts, "the kernel's log")
	}
	if len(j.saved.Recordings) > 0 {
		parts = append(parts, "the flight recorders of "+countedNoun(len(j.saved.Recordings), "rank"))
	}
	ranks := 0
	for _, process := range processes {
		if process.Rank != launcher.NoRank {
			ranks++
		}
	}
	if ranks > 0 {
		parts = append(parts, "the stacks of "+countedNoun(ranks, "rank"))
	} else if len(parts) == 0 {
		return "stacks, none of which belongs to a rank"
	}
	return strings.Join(parts, ", and ")
}

// countedNoun writes "one log" or "3 logs".
func countedNoun(number int, noun string) string {
	if number == 1 {
		return "one " + noun
	}
	return fmt.Sprintf("%d %ss", number, noun)
}
