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

// Action is what was done about an incident.
type Action string

// The actions.
const (
	ActionRestart Action = "restart"
	ActionStop    Action = "stop"
	ActionCordon  Action = "cordon"
	ActionNone    Action = "none"
)

// Incident is the stored account of a stall or a crash: what was seen, the diagnosis, and what was done.
type Incident struct {
	Format  int       `json:"format"`
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time"`
	// Host is the node of the first culprit, or else the leader's node.
	Host string `json:"host,omitempty"`
	// Trigger is what made stepwatch act. It is one of the values of diagnose.Trigger.
	Trigger string `json:"trigger,omitempty"`
	// SilentRanks are the ranks that fell silent while the others advanced, if that was the trigger.
	SilentRanks []int `json:"silent_ranks,omitempty"`
	// QuietSeconds is the time since the last progress.
	QuietSeconds float64 `json:"quiet_seconds,omitempty"`
	// Step is the attempt's last step, or nil if the attempt made none.
	Step *int64 `json:"step,omitempty"`
	// StepsUnknown means that Step is nil only because nothing has counted the attempt's steps.
	StepsUnknown bool `json:"steps_unknown,omitempty"`
	// ExitCode is the command's, if the trigger was a crash.
	ExitCode *int `json:"exit_code,omitempty"`
	// Diagnosis is embedded because its keys stand at the top level of the stored incident.
	diagnose.Diagnosis
	// Work is the last sign of work, in a job that was busy for too long.
	Work string `json:"work,omitempty"`
	// Phases has the phase that each rank had declared, by rank.
	Phases map[int]string `json:"phases,omitempty"`

	Action Action `json:"action"`
	// Reason explains the Action.
	Reason string    `json:"reason"`
	GPUs   []gpu.GPU `json:"gpus"`
	// Checks are the findings about all parts of the nodes but their GPUs.
	Checks []probes.Finding `json:"checks,omitempty"`
	// Survivors are the processes that outlived SIGKILL.
	Survivors []stacks.Process `json:"survivors,omitempty"`
	Collected []Collected      `json:"collected,omitempty"`
	// Rescue is nil unless the job has offered a rescue, or was run with --rescue.
	Rescue *Rescue `json:"rescue,omitempty"`
	// HalfWritten lists the checkpoints that were being written when the attempt ended.
	HalfWritten []string `json:"half_written,omitempty"`
	// Output has the last lines that the job printed.
	Output []string `json:"output,omitempty"`
	// Processes has the stacks of the last look.
	Processes []stacks.Process `json:"processes,omitempty"`
}

// Collected is the result of a --collect command for one rank.
type Collected struct {
	Rank   int    `json:"rank"`
	Output string `json:"output"`
	// Problem says how the command failed, or is empty.
	Problem string `json:"problem,omitempty"`
}

// NewIncident returns an incident about which nothing has been done yet.
func NewIncident(at time.Time, diagnosis diagnose.Diagnosis, processes []stacks.Process) Incident {
	// Programs that read an incident expect these lists to be empty, and never null.
	if diagnosis.Culprits == nil {
		diagnosis.Culprits = []int{}
	}
	if diagnosis.Groups == nil {
		diagnosis.Groups = []diagnose.Group{}
	}
	return Incident{
		Format:    Format,
		Time:      at,
		Diagnosis: diagnosis,
		Action:    ActionNone,
		GPUs:      []gpu.GPU{},
		Processes: processes,
	}
}

// IsObservedStall reports whether the incident is a stall about which stepwatch has done nothing, as under --observe.
func (i Incident) IsObservedStall() bool { return i.Action == ActionNone && i.QuietSeconds > 0 }

// AddHealth adds the results of the nodes' health checks. A fault among them becomes the incident's cause.
func (i *Incident) AddHealth(health host.Report) {
	i.GPUs = append([]gpu.GPU{}, health.GPUs...)
	i.Checks = health.Checks
	if fault := health.Fault(); fault.Found() {
		i.Diagnosis = i.WithFault(fault)
		i.Host = i.BlamedNodes()[0]
	}
}

// BlamedNodes returns the sorted names of the nodes with an unhealthy GPU, a failed check or a survivor. If there
// is no such node, it returns the incident's Host.
func (i Incident) BlamedNodes() []string {
	// Only a job of many nodes names a host in each part.
	var nodes []string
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
