package report

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"stepwatch/record"
)

const (
	// A status that is older than maxUnmentionedAge is shown with its age.
	maxUnmentionedAge = 15 * time.Second
	// A rank lags if it has been quiet for lagSeconds longer than the job as a whole.
	lagSeconds = 5
)

// These ANSI sequences set the style of text on a terminal.
const (
	ansiBold  = "\x1b[1m"
	ansiRed   = "\x1b[31m"
	ansiReset = "\x1b[0m"
)

// Status renders the output of "stepwatch status", with at most maxRanks ranks. With colour, ranks that lag are red.
func Status(run *record.Run, status record.Status, maxRanks int, colour bool) string {
	var w textWriter
	var job string
	if run.Slurm != nil {
		job = "job " + describeJob(run.Slurm) + ": "
	}
	w.line("%s%s on %s", job, Quote(run.Command...), run.Host)
	w.line("%s", describeState(run, status))
	if source := describeStepSource(status.StepSource); source != "" {
		w.line("steps: %s", source)
	}
	if status.Standby != "" && run.ExitCode == nil {
		w.line("standby: %s", status.Standby)
	}
	if count := len(run.Incidents); count > 0 {
		last := run.Incidents[count-1]
		w.line("incidents: %d; the last was %s: %s", count, last.Cause, last.Summary)
	}
	if len(status.Ranks) == 0 {
		return w.String()
	}

	w.line("")
	shown := firstN(status.Ranks, maxRanks)
	for i, line := range rankTable(shown) {
		isHeader := i == 0
		switch {
		case colour && isHeader:
			line = ansiBold + line + ansiReset
		case colour && shown[i-1].QuietSeconds > status.QuietSeconds+lagSeconds:
			line = ansiRed + line + ansiReset
		}
		w.verbatim(line + "\n")
	}
	if hidden := len(status.Ranks) - len(shown); hidden > 0 {
		w.line("and %d more, none of which lags further", hidden)
	}
	return w.String()
}

// describeState says in one line whether the run is still going, and how far it has got.
func describeState(run *record.Run, status record.Status) string {
	switch status.State {
	case record.Ended:
		return fmt.Sprintf("ended at %s with exit code %d, in attempt %d at step %s",
			formatDateTime(status.Time), *run.ExitCode, status.Attempt, formatStep(status.Step))
	case record.Dead:
		return fmt.Sprintf("dead: stepwatch (pid %d) was killed, or its node has gone; this is from %s",
			run.PID, formatDateTime(status.Time))
	}
	text := fmt.Sprintf("%s, attempt %d", status.State, status.Attempt)
	if status.Step != nil {
		text += fmt.Sprintf(", step %d at %s", *status.Step, formatRate(status.Rate))
	}
	text += ", quiet for " + formatSeconds(status.QuietSeconds)
	if status.ActionInSeconds != nil {
		text += "; acting in " + formatSeconds(*status.ActionInSeconds) + " unless it moves"
	}
	if age := time.Since(status.Time); age > maxUnmentionedAge {
		text += " (as of " + Duration(age) + " ago)"
	}
	return text
}

// describeStepSource returns "" for a status that names no source.
func describeStepSource(source string) string {
	return map[string]string{
		record.StepsFromBeats:  "from the job's own beats",
		record.StepsFromHook:   "from the Python hook",
		record.StepsFromOutput: "from lines of output",
		record.StepsFromBar:    "from a progress bar",
		record.StepsFromFile:   "from --progress-file",
		record.NoStepsYet:      "none seen so far",
		record.StepsUnknown:    "unknown, since nothing counts them",
	}[source]
}

// rankTable returns a header line and one line for each rank, with the columns aligned.
func rankTable(ranks []record.RankStatus) []string {
	var table strings.Builder
	columns := tabwriter.NewWriter(&table, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "RANK\tNODE\tSTEP\tRATE\tPHASE\tQUIET\tGPU")
	for _, rank := range ranks {
		fmt.Fprintf(columns, "%d\t%s\t%s\t%s\t%s\t%s\t%s\n",
			rank.Rank, OneLine(rank.Node), formatStep(rank.Step), formatRate(rank.Rate),
			OneLine(cmp.Or(rank.Phase, "-")), formatSeconds(rank.QuietSeconds), OneLine(cmp.Or(rank.GPU, "-")))
	}
	_ = columns.Flush()
	return strings.Split(strings.TrimSuffix(table.String(), "\n"), "\n")
}

func formatStep(step *int64) string {
	if step == nil {
		return "-"
	}
	return fmt.Sprint(*step)
}
