package diagnose

import (
	"time"

	"stepwatch/probes/stacks"
)

// Look holds the facts that all nodes have reported at one look at the job.
type Look struct {
	// Nodes has the leader's own node first.
	Nodes []NodeLook `json:"nodes"`
	// ManyNodes means that the ranks are spread over Nodes. Otherwise only the first node counts.
	ManyNodes bool `json:"many_nodes,omitempty"`
	// RanksOutOfSight means that some of the job's ranks, or all that count its steps, may be on nodes that
	// did not report.
	RanksOutOfSight bool `json:"ranks_out_of_sight,omitempty"`
	// LeaderExited means that an agent is watching its node alone, and knows that its leader has exited.
	LeaderExited bool `json:"leader_exited,omitempty"`
}

// NodeLook is one node's part of a Look.
type NodeLook struct {
	Name string `json:"name,omitempty"`
	// Answered means that the node has sent its Sample and Work.
	Answered bool `json:"answered,omitempty"`
	// Absence is empty for a node that is connected to the leader and still has processes.
	Absence Absence `json:"absence,omitempty"`
	// Remote means that the node is an agent's, and not the leader's own.
	Remote bool `json:"remote,omitempty"`
	// LauncherOnly means that the node runs only the launcher, whose ranks have agents of their own.
	LauncherOnly bool `json:"launcher_only,omitempty"`
	// Launching means that the node's command has yet to start.
	Launching bool `json:"launching,omitempty"`
	// ProgressUnread means that the node has failed to read the job's progress, so the job may be stepping.
	ProgressUnread bool `json:"progress_unread,omitempty"`
	// ClockSkew is the leader's time minus the node's time.
	ClockSkew time.Duration `json:"clock_skew,omitempty"`

	// Sample is the node's sample. For a finished node it has only RankExits and WorldSize.
	Sample Sample `json:"evidence,omitzero"`
	// WholeSample means that Sample is exactly what the node gave its WorkTracker. Otherwise the node has
	// reduced the sample with Essentials, or has taken none.
	WholeSample bool `json:"whole_sample,omitempty"`
	// Work is what the node's WorkTracker made of the whole sample.
	Work Work `json:"work,omitzero"`
}

// Absence says why a node cannot be expected to answer.
type Absence string

// The kinds of absence.
const (
	// NodeSilent is a node that has died, is frozen or is cut off. Its processes may live on.
	NodeSilent Absence = "silent"
	// NodeFinished is a node that has reported the end of its last process.
	NodeFinished Absence = "finished"
	// NodeKilled is a node whose stepwatch was killed, and its processes with it.
	NodeKilled Absence = "killed"
	// NodeExited is a node whose stepwatch has exited, without a report on its processes.
	NodeExited Absence = "exited"
)

// Judgement is what the rules conclude from one Look.
type Judgement struct {
	// Work says whether the job is working or idle.
	Work Work
	// Diagnosis explains the stall, if the job stays as it is.
	Diagnosis Diagnosis
	// Processes are the snapshots that an incident keeps.
	Processes []stacks.Process
	// Phases has the phase that each rank has declared, by rank.
	Phases map[int]string
	// ReaderError says why the child that reads stacks has crashed or could not start, or is empty.
	ReaderError string
}

// JudgeLook decides whether the job is working, and diagnoses the job as if it were stalled.
func (r *Rules) JudgeLook(look Look) Judgement {
	if len(look.Nodes) == 0 { // Only damaged evidence has no node. The activity is then unknown.
		look.Nodes = []NodeLook{{}}
	}
	sample, work := r.joinNodes(look)
	judgement := Judgement{Diagnosis: r.Stall(sample), Processes: sample.Processes, Phases: sample.Phases}
	if look.ManyNodes {
		judgement.Processes = processesToKeep(judgement.Diagnosis, sample.Processes)
	}
	if look.LeaderExited { // The leader's ranks have ended with the leader.
		judgement.Diagnosis.WaitsForUnseenRanks = false
	}
	judgement.ReaderError = firstReaderError(judgement.Processes)

	switch {
	case work.Activity == Suspended: // Nothing overrides a suspension.
	case work.Activity == Idle && judgement.ReaderError != "":
		// Without stacks a look sees little but CPU time, and a working job may use no CPU.
		work = Work{Activity: Working, Reason: "its stacks cannot be read, so it may be working"}
	case judgement.Diagnosis.WaitsForUser:
		work.Activity = WaitingForUser
	case work.Activity == Idle && judgement.Diagnosis.WaitsForUnseenRanks:
		work = Work{Activity: Working, Reason: "ranks on other nodes may be working"}
	}
	if work.Activity == Idle && work.Unawaited != "" {
		note := work.Unawaited + ", but no rank waits for that work"
		judgement.Diagnosis.Notes = append(judgement.Diagnosis.Notes, note)
		if judgement.Diagnosis.Cause == CollectiveMismatch { // A thread that works may yet issue a collective.
			judgement.Diagnosis.Proof = ""
		}
	}
	judgement.Work = work
	return judgement
}

func firstReaderError(processes []stacks.Process) string {
	for _, p := range processes {
		if p.ReaderError != "" {
			return p.ReaderError
		}
	}
	return ""
}
