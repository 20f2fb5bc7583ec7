package record

import "time"

// Outcome says how a run has ended.
type Outcome string

// The outcomes. docs/notifications.md explains each.
const (
	OutcomeFinished  Outcome = "finished"
	OutcomeFailed    Outcome = "failed"
	OutcomeStalled   Outcome = "stalled"
	OutcomeCordoned  Outcome = "cordoned"
	OutcomeRequeued  Outcome = "requeued"
	OutcomeTimeLimit Outcome = "time-limit"
	OutcomeCancelled Outcome = "cancelled"
)

// Exit is what the --on-exit command reads on its standard input.
type Exit struct {
	Format   int     `json:"format"`
	Outcome  Outcome `json:"outcome"`
	ExitCode int     `json:"exit_code"`
	// Summary tells of the end in one line, for people.
	Summary string `json:"summary"`
	// Error is the run's last error, even if a restart has got over that error. It is empty if there was none.
	Error   string    `json:"error"`
	Command []string  `json:"command"`
	Host    string    `json:"host"`
	Dir     string    `json:"dir"`
	Slurm   *SlurmJob `json:"slurm,omitempty"`
	Started time.Time `json:"started"`
	Ended   time.Time `json:"ended"`
	// Attempts counts the starts of the command. Step is the last attempt's last step, or nil.
	Attempts int    `json:"attempts"`
	Step     *int64 `json:"step"`
	// Incidents counts the run's incidents by cause.
	Incidents map[string]int `json:"incidents"`
	// LastIncident has no Processes, and is nil if the run had no incident.
	LastIncident *Incident `json:"last_incident"`
}
