package diagnose

import (
	"slices"
	"time"

	"stepwatch/probes"
)

// Ending holds the facts that all nodes have reported at the end of an attempt.
type Ending struct {
	// Nodes has the leader's own node first.
	Nodes []NodeEnding `json:"nodes"`
	// ManyNodes means that the job has had a stepwatch besides the leader.
	ManyNodes bool `json:"many_nodes,omitempty"`
}

// NodeEnding is one node's part of an Ending.
type NodeEnding struct {
	Name string `json:"name,omitempty"`
	// Exit is nil if the node has not reported the end of its last process.
	Exit *ExitEvidence `json:"exit,omitempty"`
	// LauncherOnly and ClockSkew are as in NodeLook.
	LauncherOnly bool          `json:"launcher_only,omitempty"`
	ClockSkew    time.Duration `json:"clock_skew,omitempty"`
	// LauncherStep tells the agents of one srun or mpirun from those of another.
	LauncherStep string `json:"launcher_step,omitempty"`
	// Failed means that the node's command has exited with an error.
	Failed bool `json:"failed,omitempty"`
	// ExitedAt is when the leader heard of that exit.
	ExitedAt time.Time `json:"exited_at,omitzero"`
	// FirstToFail marks the first node that the leader saw fail or be killed.
	FirstToFail bool `json:"first_to_fail,omitempty"`
	// LastHeard is when the leader last heard from the node.
	LastHeard time.Time `json:"last_heard,omitzero"`
	// SilentWithOpenConnection means that the node has fallen silent with its connection open.
	SilentWithOpenConnection bool `json:"unanswering,omitempty"`
	// FatalFault is a fault of the hardware that has ended the attempt on this node.
	FatalFault probes.Fault `json:"fatal_fault,omitzero"`
}

// JudgeEnding explains the end of an attempt by the node that failed first.
func (r *Rules) JudgeEnding(ending Ending) ExitJudgement {
	judgement := ending.judge(r.JudgeExit)
	for _, node := range ending.Nodes {
		if node.Exit != nil {
			judgement.Kernels = append(judgement.Kernels, node.Exit.Sample.Kernels...)
		}
	}
	return judgement
}

// JudgeWithoutRules is the fallback for a JudgeEnding that has panicked. It goes by the exit codes alone.
func (e Ending) JudgeWithoutRules() ExitJudgement {
	return e.judge(ExitEvidence.judgeByCode)
}

// judge explains the ending, and uses judgeExit to explain the exit of each node.
func (e Ending) judge(judgeExit func(ExitEvidence) ExitJudgement) ExitJudgement {
	var judgement ExitJudgement
	if len(e.Nodes) > 0 && e.Nodes[0].Exit != nil {
		judgement = judgeExit(*e.Nodes[0].Exit)
	}
	if !e.ManyNodes {
		return judgement
	}
	first, found := e.judgeFirstFailure(judgeExit)
	if found {
		judgement = first
		judgement.FailureHidden = first.FailureHidden || first.Diagnosis.Error != "" && e.lastLauncherRunFailed()
	}
	var silentNodes []string
	for _, node := range e.Nodes {
		if node.SilentWithOpenConnection {
			silentNodes = append(silentNodes, node.Name)
		}
	}
	if len(silentNodes) > 0 {
		slices.Sort(silentNodes)
		judgement.Diagnosis = judgement.Diagnosis.WithLostNodes(slices.Compact(silentNodes))
	}
	if slices.ContainsFunc(e.Nodes, func(node NodeEnding) bool { return node.FatalFault.Found() }) {
		judgement.Diagnosis.Transient = true
		judgement.EndedFromOutside = false
	}
	return judgement
}

// judgeFirstFailure finds the node that failed first. Every node's ranks fail in the end, but the later failures
// only follow from the first.
func (e Ending) judgeFirstFailure(judgeExit func(ExitEvidence) ExitJudgement) (first ExitJudgement, found bool) {
	var firstAt time.Time
	for _, node := range e.Nodes {
		if node.Exit == nil || node.LauncherOnly {
			continue
		}
		judgement := judgeExit(*node.Exit)
		if !node.Failed && !judgement.FailureHidden {
			continue
		}
		failedAt := asStored(node.ExitedAt)
		if !judgement.Diagnosis.FailedAt.IsZero() {
			failedAt = judgement.Diagnosis.FailedAt.Add(node.ClockSkew)
		}
		if !found || failedAt.Before(firstAt) {
			judgement.Diagnosis.Summary = node.Name + ": " + judgement.Diagnosis.Summary
			judgement.Diagnosis.Node = node.Name
			first = judgement
			firstAt = failedAt
			found = true
		}
	}
	for _, node := range e.Nodes {
		if node.FirstToFail && node.Exit == nil && (!found || node.LastHeard.Before(firstAt)) {
			return ExitJudgement{Diagnosis: explainKilledNodes([]string{node.Name})}, true
		}
	}
	return first, found
}
