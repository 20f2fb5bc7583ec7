package cluster

import (
	"math/rand/v2"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

// Attempt is one start of the job on all nodes. It is safe for concurrent use. poll.go has its progress, look.go its
// looks, topology.go its start and kill, and health.go its probes.
type Attempt struct {
	leader *Leader
	// number is the attempt's number for the supervisor.
	number int
	// numberOnNodes differs from number only for a leaderless agent, whose supervisor counts from 1 again.
	numberOnNodes int
	// cold means that no node may start the attempt from its standby.
	cold bool
	// local is the attempt on the leader's own node, or nil if the command has not started there.
	local *node.Attempt

	// step is the job's latest step number, which has come from stepSource. Leader.mu guards both.
	step       int64
	stepSource node.StepSource
	// ncclTurn counts the looks at which NCCL's status service has told nothing. Leader.mu guards it.
	ncclTurn int
	// isSaving means that the job has been signalled to save, and that EndSaving has yet to follow. Leader.mu guards
	// it.
	isSaving bool
	// saveWatch is used by one call of SignalToSave at a time.
	saveWatch saveWatch
}

// KillOptions says how an attempt is ended.
type KillOptions struct {
	// Leftovers means that the job has exited, and only what it has left behind is ended.
	Leftovers bool
	// RunDir is the run directory, in which each node of many saves its stacks.
	RunDir string
	// Cause is the diagnosis of the failure. Inner agents need it for their probes, since they end with the attempt.
	Cause diagnose.Cause
	// DumpKernels is as in node.KillCall.
	DumpKernels bool
	// Stepped means that the job has made a step before the failure.
	Stepped bool
}

// AttemptResult is what is left on all nodes when an attempt is over.
type AttemptResult struct {
	Ending diagnose.Ending
	// Survivors are the processes that could not be killed.
	Survivors []stacks.Process
	Resume    restart.ResumeEvidence
	// HalfWritten lists the checkpoints that were being written when the attempt ended.
	HalfWritten []restart.HalfWritten
	// CannotRestartReason says why the job cannot be started again, whatever has gone wrong.
	CannotRestartReason string
}

// Number is the attempt's number as the nodes know it.
func (a *Attempt) Number() int {
	return a.numberOnNodes
}

// Local is the attempt on the leader's own node, or nil if the command has not started there.
func (a *Attempt) Local() *node.Attempt {
	return a.local
}

func (a *Attempt) newCall() node.Call {
	return node.Call{Attempt: a.numberOnNodes, ID: rand.Uint64(), Cold: a.cold}
}

// AwaitExit returns the job's exit code. exited is false if the command cannot be killed. Among peers, the code is that
// of the first failure, or 0 once all have succeeded.
func (a *Attempt) AwaitExit() (code int, exited bool) {
	var exit membership.JobExit
	a.leader.await(func() (decided bool) {
		exit, decided = a.leader.membership.Exit(time.Now())
		return decided
	})
	return exit.Code, exit.HasCode
}

// AwaitResult returns once no node that answers has a process left, except survivors.
func (a *Attempt) AwaitResult() AttemptResult {
	l := a.leader
	l.await(l.membership.AllDone)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handle(membership.AttemptEnded{Attempt: a.number})

	manyNodes := l.membership.ManyNodes()
	firstToFail := l.membership.FirstToFail()
	merged := AttemptResult{
		Ending:              diagnose.Ending{ManyNodes: manyNodes},
		CannotRestartReason: l.membership.CannotRestartReason(),
	}
	for _, m := range l.membersFor(l.membership.Members()) {
		ending := diagnose.NodeEnding{
			Name:                     m.nodeName(),
			LauncherOnly:             l.runsOnlyLauncher(m),
			ClockSkew:                m.clockSkew,
			LauncherStep:             m.state.Identity.SlurmStep,
			Failed:                   m.state.Failed(),
			ExitedAt:                 m.state.ExitedAt,
			FirstToFail:              m.state == firstToFail,
			LastHeard:                m.state.LastHeard,
			SilentWithOpenConnection: m.state.SilentWithOpenConnection(),
			FatalFault:               m.reports.status.FatalFault,
		}
		if result := m.reports.status.Result; result != nil {
			ending.Exit = &result.Exit
			if result.Exit.ImageLacksShell {
				l.imageLacksShell.Store(true)
			}
			merged.Resume = merged.Resume.Merge(result.Resume)
			for _, checkpoint := range result.HalfWritten {
				if !slices.ContainsFunc(merged.HalfWritten, checkpoint.HasSamePath) {
					merged.HalfWritten = append(merged.HalfWritten, checkpoint)
				}
			}
			for _, survivor := range result.Survivors {
				if manyNodes {
					survivor.Host = m.nodeName()
				}
				merged.Survivors = append(merged.Survivors, survivor)
			}
		}
		merged.Ending.Nodes = append(merged.Ending.Nodes, ending)
	}
	return merged
}
