package diagnose

import (
	"slices"
	"time"

	"stepwatch/launcher"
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
	// Answered means that the node has sent Evidence and Work.
	Answered bool `json:"answered,omitempty"`
	// Absence is empty for a node that is in touch with the leader and still has processes.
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

	// Evidence is the node's sample. For a Finished node it has only RankExits and WorldSize.
	Evidence Evidence `json:"evidence,omitzero"`
	// WholeSample means that Evidence is exactly what the node gave its WorkTracker. Otherwise the node has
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

// Judgement is what the rules make of one Look.
type Judgement struct {
	// Work says whether the job is working or idle.
	Work Work
	// Diagnosis explains the stall, in case the job stays as it is.
	Diagnosis Diagnosis
	// Processes are the snapshots that an incident keeps, and Phases has the phase of each rank.
	Processes []stacks.Process
	Phases    map[int]string
	// ReaderError says why the child that reads stacks has crashed or could not start, or is empty.
	ReaderError string
}

// JudgeLook decides whether the job is working, and diagnoses it as if it were stalled.
func (r *Rules) JudgeLook(look Look) Judgement {
	evidence, work := r.joinNodes(look)
	judgement := Judgement{Diagnosis: r.Stall(evidence), Processes: evidence.Processes, Phases: evidence.Phases}
	if look.ManyNodes {
		judgement.Processes = mostTellingProcesses(judgement.Diagnosis, evidence.Processes)
	}
	if look.LeaderExited { // The leader's ranks have ended with the leader.
		judgement.Diagnosis.WaitsForUnseenRanks = false
	}
	for _, p := range judgement.Processes {
		if judgement.ReaderError == "" {
			judgement.ReaderError = p.ReaderError
		}
	}

	switch {
	case work.Activity == Suspended:
	case work.Activity == Idle && judgement.ReaderError != "":
		// Without stacks a look sees little but CPU time, and a working job may use no CPU.
		work = Work{Activity: Working, Reason: "its stacks cannot be read, so it may be working"}
	case judgement.Diagnosis.WaitsForUser:
		work.Activity = WaitingForUser
	case work.Activity == Idle && judgement.Diagnosis.WaitsForUnseenRanks:
		work = Work{Activity: Working, Reason: "ranks on other nodes may be"}
	}
	judgement.Work = work
	return judgement
}

// work returns the node's Work, corrected for what its WorkTracker cannot know.
func (n NodeLook) work() Work {
	switch {
	case n.ProgressUnread:
		return Work{Activity: ActivityUnknown}
	case n.Launching:
		return Work{Activity: Idle}
	}
	return n.Work
}

// joinNodes makes the nodes' samples look like the sample of one large node.
func (r *Rules) joinNodes(look Look) (Evidence, Work) {
	first := look.Nodes[0]
	if !look.ManyNodes {
		evidence := first.Evidence
		evidence.RanksOutOfSight = evidence.RanksOutOfSight || look.RanksOutOfSight
		return evidence, first.work()
	}

	all := Evidence{
		Time:            first.Evidence.Time,
		Interactive:     first.Evidence.Interactive,
		RanksOutOfSight: look.RanksOutOfSight,
		PythonStates:    map[int]PythonState{},
		Devices:         map[int]string{},
		Phases:          map[int]string{},
	}
	for i, node := range look.Nodes {
		switch {
		case node.Absence == NodeSilent, !node.Answered && node.Absence == NodeExited:
			all.SilentNodes = append(all.SilentNodes, node.Name)
		case !node.Answered && node.Absence == NodeKilled:
			all.KilledNodes = append(all.KilledNodes, node.Name)
		case !node.Answered && node.Absence == "":
			all.RanksOutOfSight = true
		}
		part := node.Evidence
		if node.LauncherOnly {
			part = Evidence{OutputBlocked: part.OutputBlocked, Phases: part.Phases}
		} else if node.Remote && node.WholeSample {
			part = r.Essentials(part)
		}
		all.add(i, node.Name, node.ClockSkew, part)
	}
	slices.SortStableFunc(all.RankExits, func(x, y RankExit) int { return x.Time.Compare(y.Time) })
	slices.Sort(all.SilentNodes)
	all.SilentNodes = slices.Compact(all.SilentNodes)
	if !all.RanksOutOfSight && len(all.SilentNodes) == 0 && all.holdsAllRanks() {
		all.LocalSize = all.WorldSize
	}
	if AllStopped(all.Processes) {
		return all, Work{Activity: Suspended}
	}
	return all, joinWork(look.Nodes)
}

// joinWork counts a job as working if any node is. It is idle only if every node that should answer says so.
func joinWork(nodes []NodeLook) Work {
	all := Work{Activity: Idle}
	for _, node := range nodes {
		work := node.work()
		if !node.LauncherOnly {
			all.IdleRanks = append(all.IdleRanks, work.IdleRanks...)
		}
		mayBeWorking := node.Answered && work.Activity == ActivityUnknown || !node.Answered && node.Absence == ""
		if work.Activity == Working && all.Activity != Working {
			all.Activity = Working
			all.Reason = node.Name + ": " + work.Reason
		} else if mayBeWorking && all.Activity == Idle {
			all.Activity = ActivityUnknown
		}
	}
	return all
}

// holdsAllRanks reports whether every rank of the job is in the evidence, alive or ended.
func (e Evidence) holdsAllRanks() bool {
	count := len(e.RankExits)
	for _, p := range e.Processes {
		if p.Rank != launcher.NoRank {
			count++
		}
	}
	return count >= e.WorldSize
}

// maxKeptRanks bounds the ranks whose processes an incident of many nodes holds. Each node saves the rest.
const maxKeptRanks = 64

// mostTellingProcesses picks the culprits and one rank of each group, with their descendants, and gives them their
// real pids back. In a small job it picks all ranks.
func mostTellingProcesses(d Diagnosis, processes []stacks.Process) []stacks.Process {
	wanted := map[int]bool{}
	for _, group := range d.Groups {
		for _, rank := range group.Ranks {
			wanted[rank] = true
		}
	}
	if len(wanted) > maxKeptRanks {
		clear(wanted)
	}
	for _, rank := range d.Culprits[:min(len(d.Culprits), maxKeptRanks)] {
		wanted[rank] = true
	}
	for _, group := range d.Groups[:min(len(d.Groups), maxKeptRanks)] {
		wanted[group.Ranks[0]] = true
	}

	var kept []stacks.Process
	isKept := map[int]bool{}
	for _, p := range processes {
		if wanted[p.Rank] || p.Rank == launcher.NoRank && isKept[p.Parent] {
			isKept[p.PID] = true
			p.PID = RealPID(p.PID)
			p.Parent = RealPID(p.Parent)
			kept = append(kept, p)
		}
	}
	return kept
}
