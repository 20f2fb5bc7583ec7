package report

// This file sums a run up for the lists of runs, and says what counts as trouble.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/record"
)

// Summary is what "stepwatch runs --json" says of a run. The fields without a comment are as in record.Run.
type Summary struct {
	Dir      string           `json:"dir"`
	Log      string           `json:"log"`
	Slurm    *record.SlurmJob `json:"slurm"`
	Command  []string         `json:"command"`
	Nodes    []string         `json:"nodes"`
	Started  time.Time        `json:"started"`
	LastSeen time.Time        `json:"last_seen"`
	State    string           `json:"state"`
	ExitCode *int             `json:"exit_code"`
	// Attempts and Incidents are counts.
	Attempts  int `json:"attempts"`
	Incidents int `json:"incidents"`
	// LastIncident is nil if the run has had no incident.
	LastIncident *IncidentSummary `json:"last_incident"`
	// TotalSeconds and LostSeconds are those of the run's Account.
	TotalSeconds float64 `json:"total_seconds"`
	LostSeconds  float64 `json:"lost_seconds"`
	// Trouble is the result of the function Trouble.
	Trouble []string `json:"trouble"`
}

// IncidentSummary is the gist of a record.Incident.
type IncidentSummary struct {
	Time     time.Time      `json:"time"`
	Cause    diagnose.Cause `json:"cause"`
	Culprits []int          `json:"culprits"`
	// Nodes are the nodes of the culprits, or those that were unhealthy or lost.
	Nodes   []string      `json:"nodes"`
	Summary string        `json:"summary"`
	Action  record.Action `json:"action"`
}

// NewSummary sums up a run.
func NewSummary(run *record.Run) Summary {
	account := NewAccount(run)
	summary := Summary{
		Dir:          run.Dir,
		Log:          run.Log,
		Slurm:        run.Slurm,
		Command:      run.Command,
		Nodes:        run.Nodes,
		Started:      run.Started,
		LastSeen:     run.LastSeen,
		State:        run.State,
		ExitCode:     run.ExitCode,
		Attempts:     len(run.Attempts),
		Incidents:    len(run.Incidents),
		TotalSeconds: account.TotalSeconds,
		LostSeconds:  account.LostSeconds,
		Trouble:      Trouble(run),
	}
	if len(run.Incidents) > 0 {
		last := run.Incidents[len(run.Incidents)-1]
		summary.LastIncident = &IncidentSummary{
			Time:     last.Time,
			Cause:    last.Cause,
			Culprits: last.Culprits,
			Nodes:    culpritNodes(last),
			Summary:  last.Summary,
			Action:   last.Action,
		}
	}
	return summary
}

// These are the kinds of trouble, besides the troubleStates and the kinds of warning.
const (
	troubleIncident = "incident"
	troubleRelaunch = "relaunch"
	troubleDamaged  = "damaged"
	troubleQuiet    = "quiet"
)

// minTroublingQuiet is the time without progress after which a running job may be hanging. By then stepwatch has given
// its warning, under the default timeout.
const minTroublingQuiet = 3 * time.Minute

// troubleStates are the final states that count as trouble.
var troubleStates = []string{
	record.Failed, string(record.OutcomeStalled), string(record.OutcomeCordoned), record.OutOfTime, record.Dead,
	record.Unreadable,
}

// Trouble names each reason why a person should look at a run. It is empty if all went well.
func Trouble(run *record.Run) []string {
	trouble := []string{}
	addIf := func(applies bool, kind string) {
		if applies && !slices.Contains(trouble, kind) {
			trouble = append(trouble, kind)
		}
	}
	addIf(slices.Contains(troubleStates, run.State), run.State)
	addIf(len(run.Incidents) > 0, troubleIncident)
	for _, attempt := range run.Attempts {
		addIf(len(attempt.Relaunches) > 0, troubleRelaunch)
		addIf(len(attempt.Slowdowns) > 0, string(record.WarningSlowdown))
	}
	for _, notice := range run.Notices {
		addIf(notice.Kind == record.Stalled, string(record.WarningStall)) // Its incident was never written.
		addIf(notice.Warning != "", string(notice.Warning))
	}
	addIf(run.QuietSeconds >= minTroublingQuiet.Seconds(), troubleQuiet)
	addIf(len(run.Damage) > 0, troubleDamaged)
	return trouble
}

// describeTrouble gives a run's last cause with its culprit, and then its other trouble. The state has a column of
// its own, and is repeated only if there is nothing else to say.
func describeTrouble(run *record.Run) string {
	var parts []string
	for _, kind := range Trouble(run) {
		switch kind {
		case run.State:
		case troubleQuiet:
			parts = append(parts, "no progress for "+formatSeconds(run.QuietSeconds))
		case troubleIncident:
			parts = append(parts, describeCulprit(run.Incidents[len(run.Incidents)-1]))
		default:
			parts = append(parts, kind)
		}
	}
	if len(parts) == 0 && slices.Contains(troubleStates, run.State) {
		return run.State
	}
	return strings.Join(parts, "; ")
}

// describeCulprit returns a text such as "rank-stuck: rank 1 on gpu017".
func describeCulprit(incident record.Incident) string {
	if diagnose.Trigger(incident.Trigger) == diagnose.TriggerRequested {
		return "restart requested"
	}
	text := string(incident.Cause)
	if len(incident.Culprits) > 0 {
		text += ": " + diagnose.FormatRanks(incident.Culprits)
	}
	if nodes := culpritNodes(incident); len(nodes) > 0 {
		text += " on " + diagnose.FormatNodes(nodes)
	}
	return text
}

// formatState adds the exit code to the state of a run that has failed.
func formatState(run *record.Run) string {
	if run.State == record.Failed {
		return fmt.Sprintf("%s (%d)", run.State, *run.ExitCode)
	}
	return run.State
}

// jobOrPath returns the word by which a user names a run on the command line.
func jobOrPath(run *record.Run) string {
	if run.Slurm != nil {
		return run.Slurm.ID
	}
	return Quote(run.ShortPath)
}

// nameOrCommand returns the name of a run's job, or else its command, shortened in the middle.
func nameOrCommand(run *record.Run) string {
	if run.Slurm != nil && run.Slurm.Name != "" {
		return OneLine(run.Slurm.Name)
	}
	return shorten(OneLine(Quote(run.Command...)), maxNameColumns)
}
