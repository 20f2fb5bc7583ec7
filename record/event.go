package record

import (
	"bytes"
	"strconv"
	"time"
)

// Kind names an event.
type Kind string

// The kinds of event.
const (
	RunStarted       Kind = "run-started"
	AttemptStarted   Kind = "attempt-started"
	NodesJoined      Kind = "nodes-joined"
	StartedWarm      Kind = "started-warm"
	WarmNoted        Kind = "warm-note"
	FirstStep        Kind = "first-step"
	Resumed          Kind = "resumed"
	Relaunched       Kind = "relaunched"
	RescueEnded      Kind = "rescue"
	TimeLimitReached Kind = "time-limit"
	Progressed       Kind = "progressed"
	SlowedDown       Kind = "slowed-down"
	SpedUp           Kind = "sped-up"
	Signalled        Kind = "signalled"
	Warned           Kind = "warned"
	Stalled          Kind = "stalled"
	AttemptEnded     Kind = "attempt-ended"
	Decided          Kind = "decided"
	RunEnded         Kind = "run-ended"
)

// Event is one line of a run's log. Each kind uses some of the fields.
type Event struct {
	Time   time.Time `json:"time"`
	Kind   Kind      `json:"event"`
	Format int       `json:"format,omitempty"`
	// EvidenceFormat is the version of the run's evidence files. It is missing in a run that stores none.
	EvidenceFormat int      `json:"evidence_format,omitempty"`
	Attempt        int      `json:"attempt,omitempty"`
	Command        []string `json:"command,omitempty"`
	Host           string   `json:"host,omitempty"`
	// PID is that of stepwatch in RunStarted, and that of the command in AttemptStarted.
	PID int `json:"pid,omitempty"`
	// MachineID and ProcessStart tell the stepwatch of this run from any other process with the same pid.
	MachineID    string `json:"machine,omitempty"`
	ProcessStart uint64 `json:"birth,omitempty"`
	// Control is the path of the socket for "stepwatch dump" and "stepwatch restart".
	Control  string `json:"control,omitempty"`
	Step     *int64 `json:"step,omitempty"`
	ExitCode *int   `json:"exit_code,omitempty"`
	Message  string `json:"message,omitempty"`
	// BestStep comes with Resumed, whose Step is the origin of the attempt, or of its ranks after a relaunch.
	BestStep *int64  `json:"best_step,omitempty"`
	Rescue   *Rescue `json:"rescue,omitempty"`
	// Slurm comes with RunStarted, in a Slurm job.
	Slurm *SlurmJob `json:"slurm,omitempty"`
	// Nodes comes with NodesJoined, and has the nodes that no earlier event of the run has listed.
	Nodes []string `json:"nodes,omitempty"`
	// Outcome comes with RunEnded. If a requeue then fails, a second RunEnded corrects the first.
	Outcome Outcome `json:"outcome,omitempty"`
	// Slowdown comes with SlowedDown.
	Slowdown *Slowdown `json:"slowdown,omitempty"`
	// Warning comes with Warned, and is the kind of a warning that calls for a person.
	Warning WarningKind `json:"warning,omitempty"`
	// QuietSeconds comes with the Warned event of a job that was idle when it was told to end.
	QuietSeconds float64 `json:"quiet_seconds,omitempty"`
}

// decodeEvent reads one line of a log.
func decodeEvent(line []byte, repairer *redactionRepairer) (event Event, isEvent bool) {
	if event, isProgress := decodeProgress(line); isProgress {
		return event, true
	}
	var decoded Event
	err := repairer.decode(line, &decoded)
	return decoded, err == nil && decoded.Kind != ""
}

// decodeProgress reads a Progressed event that is exactly as a Writer stores it. Nearly all lines of a long log are
// such events, and package json would make a list of many runs several times slower.
func decodeProgress(line []byte) (event Event, isProgress bool) {
	rest, hasStart := bytes.CutPrefix(line, []byte(`{"time":"`))
	rest, hasEnd := bytes.CutSuffix(rest, []byte(`}`))
	timeText, rest, _ := bytes.Cut(rest, []byte(`","event":"`+Progressed+`","attempt":`))
	attemptText, stepText, _ := bytes.Cut(rest, []byte(`,"step":`))

	attempt, attemptErr := strconv.Atoi(string(attemptText))
	step, stepErr := strconv.ParseInt(string(stepText), 10, 64)
	var at time.Time
	if !hasStart || !hasEnd || attemptErr != nil || stepErr != nil || at.UnmarshalText(timeText) != nil {
		return Event{}, false
	}
	return Event{Time: at, Kind: Progressed, Attempt: attempt, Step: &step}, true
}
