// Package record writes and reads run directories. docs/record.md describes the format.
package record

import (
	"cmp"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
)

// Format is the version of all that is stored. It changes only if an old reader would misread a new record.
const Format = 1

const (
	eventsFile   = "events.jsonl"
	incidentsDir = "incidents"
	incidentFile = "incident.json"
)

// Kind names an event.
type Kind string

// The kinds of event.
const (
	RunStarted     Kind = "run-started"
	AttemptStarted Kind = "attempt-started"
	FirstStep      Kind = "first-step"
	Progressed     Kind = "progressed"
	Signalled      Kind = "signalled"
	Warned         Kind = "warned"
	Stalled        Kind = "stalled"
	AttemptEnded   Kind = "attempt-ended"
	Decided        Kind = "decided"
	RunEnded       Kind = "run-ended"
)

// Event is one line of the log. Each kind uses some of the fields.
type Event struct {
	Time     time.Time `json:"time"`
	Kind     Kind      `json:"event"`
	Format   int       `json:"format,omitempty"`
	Attempt  int       `json:"attempt,omitempty"`
	Command  []string  `json:"command,omitempty"`
	Host     string    `json:"host,omitempty"`
	PID      int       `json:"pid,omitempty"`
	Machine  string    `json:"machine,omitempty"`
	Birth    uint64    `json:"birth,omitempty"`
	Control  string    `json:"control,omitempty"`
	Step     *int64    `json:"step,omitempty"`
	ExitCode *int      `json:"exit_code,omitempty"`
	Message  string    `json:"message,omitempty"`
}

// Action is what was done about an incident.
type Action string

// The actions.
const (
	ActionRestart Action = "restart"
	ActionStop    Action = "stop"
	ActionCordon  Action = "cordon"
	ActionNone    Action = "none"
)

// Incident is a stall or a crash, with its evidence and what was done about it.
type Incident struct {
	Format  int       `json:"format"`
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time"`
	Host    string    `json:"host,omitempty"`
	// Trigger is what made us look, and Ranks are the silent ones if that was it.
	Trigger      string  `json:"trigger,omitempty"`
	SilentRanks  []int   `json:"silent_ranks,omitempty"`
	QuietSeconds float64 `json:"quiet_seconds,omitempty"`
	Step         *int64  `json:"step,omitempty"`
	ExitCode     *int    `json:"exit_code,omitempty"`
	diagnose.Diagnosis
	// Work is the last sign of work, in a job that was busy for too long.
	Work   string         `json:"work,omitempty"`
	Phases map[int]string `json:"phases,omitempty"` // by rank

	Action    Action           `json:"action"`
	Reason    string           `json:"reason"`
	GPUs      []gpu.GPU        `json:"gpus"`
	Checks    []probes.Finding `json:"checks,omitempty"` // of the node, apart from its GPUs
	Survivors []stacks.Process `json:"survivors,omitempty"`
	Collected []Collected      `json:"collected,omitempty"`
	Output    []string         `json:"output,omitempty"` // the job's last lines
	Processes []stacks.Process `json:"processes,omitempty"`
}

// NewIncident returns an incident about which nothing has been done.
func NewIncident(d diagnose.Diagnosis, processes []stacks.Process) Incident {
	if d.Culprits == nil {
		d.Culprits = []int{}
	}
	if d.Groups == nil {
		d.Groups = []diagnose.Group{}
	}
	return Incident{
		Format: Format, Time: time.Now(), Diagnosis: d, Processes: processes, Action: ActionNone, GPUs: []gpu.GPU{},
	}
}

// AddHealth adds the node's health. A fault becomes the cause.
func (i *Incident) AddHealth(health host.Report) {
	i.GPUs, i.Checks = append([]gpu.GPU{}, health.GPUs...), health.Checks
	if fault := health.Fault(); fault.Found() {
		i.Diagnosis, i.Host = i.WithFault(fault), i.BlamedNodes()[0]
	}
}

// BlamedNodes returns the nodes that the incident holds evidence against, or else its own.
func (i Incident) BlamedNodes() (nodes []string) {
	for _, g := range i.GPUs {
		if g.Verdict == probes.Unhealthy {
			nodes = append(nodes, cmp.Or(g.Host, i.Host))
		}
	}
	for _, finding := range i.Checks {
		if finding.Verdict == probes.Unhealthy {
			nodes = append(nodes, cmp.Or(finding.Host, i.Host))
		}
	}
	for _, p := range i.Survivors {
		nodes = append(nodes, cmp.Or(p.Host, i.Host))
	}
	if len(nodes) == 0 {
		return []string{i.Host}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// Collected is the result of a --collect command for one rank.
type Collected struct {
	Rank    int    `json:"rank"`
	Output  string `json:"output"`
	Problem string `json:"problem,omitempty"`
}

// Run is a run directory as it was read.
type Run struct {
	Format  int      `json:"format"`
	Dir     string   `json:"dir"`
	Command []string `json:"command"`
	Host    string   `json:"host"`
	PID     int      `json:"pid"`
	// Machine and Birth tell the process from another with its pid.
	Machine string    `json:"-"`
	Birth   uint64    `json:"-"`
	Started time.Time `json:"started"`
	// Ended and ExitCode are missing while the run lasts, and if stepwatch was killed.
	Ended     time.Time  `json:"ended,omitzero"`
	ExitCode  *int       `json:"exit_code"`
	Attempts  []Attempt  `json:"attempts"`
	Incidents []Incident `json:"incidents"`
	// Notices are the warnings and signals, and the stalls whose incident was never written.
	Notices []Event `json:"notices"`
	// Damage lists the parts that could not be read, or were estimated.
	Damage []string `json:"damage,omitempty"`
}

// Attempt is one start of the command.
type Attempt struct {
	Number    int       `json:"number"`
	PID       int       `json:"pid"`
	Started   time.Time `json:"started"`
	FirstStep time.Time `json:"first_step,omitzero"`
	Ended     time.Time `json:"ended,omitzero"`
	LastStep  *int64    `json:"last_step,omitempty"`
	ExitCode  *int      `json:"exit_code,omitempty"`
	// Steps has the step at some moments, ever fewer as the run gets longer. The last is at LastStepAt.
	Steps      []Mark    `json:"steps,omitempty"`
	LastStepAt time.Time `json:"last_step_at,omitzero"`
	Control    string    `json:"-"`
}

// Mark is the step at one moment.
type Mark struct {
	Time time.Time `json:"time"`
	Step int64     `json:"step"`
}
