package record

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"
)

const statusFile = "status.json"

// Status is a run at one moment. It is rewritten every few seconds, so that a login node can read it.
type Status struct {
	Format int       `json:"format"`
	Time   time.Time `json:"time"`
	// State is one of the constants below.
	State   string `json:"state"`
	Attempt int    `json:"attempt"`
	Step    *int64 `json:"step"`
	// Rate is in steps a second.
	Rate         float64 `json:"rate"`
	QuietSeconds float64 `json:"quiet_seconds"`
	// ActionInSeconds is the time until a job that stays as it is would be ended, or missing if never.
	ActionInSeconds *float64 `json:"action_in_seconds,omitempty"`
	// Incidents counts those so far, by cause.
	Incidents map[string]int `json:"incidents"`
	// Ranks has the laggards first.
	Ranks []RankStatus `json:"ranks"`
}

// The states. The last two are never written, but follow from the log and from the status's age.
const (
	Starting   = "starting"
	Running    = "running"
	Restarting = "restarting"
	Ended      = "ended"
	Dead       = "dead"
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

// SaveStatus replaces the run's status. While the disk is slow, it is left out.
func (w *Writer) SaveStatus(status Status) {
	if len(w.tasks) > 0 {
		return
	}
	w.enqueue(func() error {
		data, err := json.Marshal(Redacted(status))
		if err != nil {
			return err
		}
		path := filepath.Join(w.Dir(), statusFile)
		if err := os.WriteFile(path+".new", data, 0o600); err != nil { // not worth a sync
			return err
		}
		return os.Rename(path+".new", path)
	})
}

// staleAfter allows for a file server that caches, and for clocks that differ.
const staleAfter = 2 * time.Minute

// Status returns the run's last status, brought up to date. alive says whether its supervisor is, if
// that can be known from here.
func (r *Run) Status(alive *bool) Status {
	status := Status{Format: Format, Time: r.Started, State: Starting, Incidents: map[string]int{}, Ranks: []RankStatus{}}
	_ = ReadJSON(filepath.Join(r.Dir, statusFile), &status) // without one, the log tells enough
	if n := len(r.Attempts); n > 0 && (r.Attempts[n-1].Number > status.Attempt || r.ExitCode != nil) {
		status.Attempt, status.Step = r.Attempts[n-1].Number, r.Attempts[n-1].LastStep
	}
	switch {
	case r.ExitCode != nil:
		status.State, status.Time, status.Ranks = Ended, r.Ended, []RankStatus{}
	case alive != nil && !*alive, alive == nil && time.Since(status.Time) > staleAfter:
		status.State = Dead
	default:
		return status
	}
	status.ActionInSeconds, status.Rate = nil, 0
	return status
}
