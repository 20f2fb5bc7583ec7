package node

import (
	"context"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/host"
)

// Check takes the node's baseline, and watches the node's health from then until ctx ends.
func (n *Node) Check(ctx context.Context) host.Report {
	if n.config.OnlyLaunches {
		return host.Report{}
	}
	return n.health.Baseline(ctx)
}

// Probe frees the shared memory of a failed attempt, and checks the node. cause is the cause of the failure, and
// stepped means that the attempt has made a step.
func (a *Attempt) Probe(ctx context.Context, cause diagnose.Cause, stepped bool) host.Report {
	a.sharedMemory.removeUnused(ctx, pidsOfExits(a.processes.rankExits()))
	if a.config.OnlyLaunches {
		return host.Report{}
	}
	return a.health.Probe(ctx, diagnose.SymptomsOf(cause, stepped, a.recentErrors()))
}

// FatalFault returns a fault of the hardware with which the attempt cannot go on, or the zero Fault.
func (a *Attempt) FatalFault() probes.Fault { return a.health.FatalFault() }

// monitoredJob shows an attempt to the health monitor. It implements health.Job.
type monitoredJob struct {
	processes *jobProcesses
	progress  *progressReader
}

func (j monitoredJob) Processes() []proc.Process { return j.processes.list() }

func (j monitoredJob) Ranks() int { return j.processes.census.ranksSeen() }

func (j monitoredJob) LastAdvance() time.Time { return j.progress.lastAdvance() }

// UsingCUDA counts only ranks, because their loader workers have inherited the CUDA library.
func (j monitoredJob) UsingCUDA() int {
	rankPIDs := j.processes.rankPIDs()
	ranks := slices.DeleteFunc(j.processes.list(), func(p proc.Process) bool {
		return !slices.Contains(rankPIDs, p.PID)
	})
	return j.processes.inspector.UsingCUDA(context.Background(), ranks)
}
