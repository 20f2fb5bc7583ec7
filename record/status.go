package record

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"time"
)

// Status is a run at one moment. It is rewritten every few seconds, so that a login node can read it.
type Status struct {
	Format int       `json:"format"`
	Time   time.Time `json:"time"`
	// State is one of the constants below.
	State   string `json:"state"`
	Attempt int    `json:"attempt"`
	Step    *int64 `json:"step"`
	// StepSource says where Step comes from. It is one of the constants below, or empty as an attempt begins.
	StepSource string `json:"step_source,omitempty"`
	// Standby is the state of the standbys under --warm-restart, as one of the constants below.
	Standby string `json:"standby,omitempty"`
	// Rate is in steps a second.
	Rate float64 `json:"rate"`
	// QuietSeconds is the time since the last progress.
	QuietSeconds float64 `json:"quiet_seconds"`
	// ActionInSeconds is the time until a job that stays as it is would be ended. It is nil if the job never would.
	ActionInSeconds *float64 `json:"action_in_seconds,omitempty"`
	// Incidents counts the incidents so far, by cause.
	Incidents map[string]int `json:"incidents"`
	// Ranks has the ranks that lag behind first.
	Ranks []RankStatus `json:"ranks"`
}

// The states of a run. A status file never says Ended or Dead: those follow from the log and from the file's age.
const (
	Starting   = "starting"
	Running    = "running"
	Restarting = "restarting"
	Ended      = "ended"
	Dead       = "dead"
)

var activeStates = []string{Starting, Running, Restarting}

// The sources of a run's steps.
const (
	StepsFromBeats  = "beats"
	StepsFromHook   = "hook"
	StepsFromOutput = "output"
	StepsFromBar    = "progress-bar"
	StepsFromFile   = "progress-file"
	// NoStepsYet means that no step has been seen. StepsUnknown means that the job may be making steps all the same.
	NoStepsYet   = "none"
	StepsUnknown = "unknown"
)

// The states of the standbys. With many nodes, the state is that of the node which is furthest behind.
const (
	NoStandby        = "none"
	StandbyPreparing = "preparing"
	StandbyReady     = "ready"
)

// RankStatus is one rank's part of a Status.
type RankStatus struct {
	Rank         int     `json:"rank"`
	Node         string  `json:"node"`
	Step         *int64  `json:"step"`
	Rate         float64 `json:"rate"`
	Phase        string  `json:"phase,omitempty"`
	QuietSeconds float64 `json:"quiet_seconds"`
	GPU          string  `json:"gpu,omitempty"`
}

// SaveStatus replaces the run's status. It does nothing while earlier writes are waiting for a slow disk.
func (w *Writer) SaveStatus(status Status) {
	if len(w.tasks) > 0 {
		return
	}
	w.enqueueInRunDir(func() error {
		data, err := json.Marshal(Redacted(status))
		if err != nil {
			return err
		}
		return replaceWithoutSync(filepath.Join(w.Dir(), statusFile), data)
	})
}

// staleAfter is the age of a status at which its run is taken for dead. It allows for a file server that caches,
// and for clocks that differ.
const staleAfter = 2 * time.Minute

// Status returns the run's last status, brought up to date with the log. alive says whether the run's stepwatch
// still exists, and is nil if that cannot be known from this machine.
func (r *Run) Status(alive *bool) Status {
	status := Status{Format: Format, Time: r.Started, State: Starting, Incidents: map[string]int{}}
	status.Ranks = []RankStatus{}
	_ = ReadJSON(filepath.Join(r.Dir, statusFile), &status) // Without a status file, the log tells enough.
	if !slices.Contains(activeStates, status.State) {       // The file has been edited, or is from a later version.
		status.State = Running
	}
	if len(r.Attempts) > 0 {
		last := r.Attempts[len(r.Attempts)-1]
		if last.Number > status.Attempt { // The file is still that of the attempt before.
			status.StepSource = ""
		}
		if last.Number > status.Attempt || r.ExitCode != nil {
			status.Attempt = last.Number
			status.Step = last.LastStep
		}
	}
	switch {
	case r.ExitCode != nil:
		status.State = Ended
		status.Time = r.Ended
		status.Ranks = []RankStatus{}
	case alive != nil && !*alive, alive == nil && time.Since(status.Time) > staleAfter:
		status.State = Dead
	default:
		return status
	}
	status.ActionInSeconds = nil
	status.Rate = 0
	return status
}
