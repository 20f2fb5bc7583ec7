package supervisor

import (
	"context"
	"syscall"

	"stepwatch/diagnose"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/node"
)

// nodes is all nodes of a run, as the loop uses them. The methods are those of cluster.Leader.
type nodes interface {
	Check(ctx context.Context) host.Report
	Launch(attempt int) (started clusterAttempt, exitCode int, err error)
	StartNextCold()
	Signal(sig syscall.Signal) (concernsJob bool)
	ReplaceNodes(bad []string) (replaced bool)
	ReplacedNodes() []string
	NodeNames() []string
	Close(exitCode int)
}

// clusterAttempt is one attempt on all nodes. The methods are those of cluster.Attempt.
type clusterAttempt interface {
	Number() int
	Local() *node.Attempt
	Poll() cluster.JobUpdate
	Ranks() map[int]node.RankStatus
	Pace(ctx context.Context) map[int]diagnose.PythonState
	Look(ctx context.Context, fresh bool) diagnose.Look
	Snapshot(ctx context.Context) diagnose.Look
	Collect(
		ctx context.Context, cause diagnose.Cause, chosen []stacks.Process, stdin func([]stacks.Process) []byte,
	) []record.Collected
	Rescue(ctx context.Context, options cluster.RescueOptions) *record.Rescue
	SignalToSave(ctx context.Context, request node.SaveRequest) cluster.SignalOutcome
	EndSaving(jobGoesOn bool)
	AwaitStep(ctx context.Context)
	Kill(options cluster.KillOptions)
	Release()
	AwaitExit() (code int, exited bool)
	AwaitResult() cluster.AttemptResult
	Probe(cause diagnose.Cause, stepped bool) host.Report
}

// leader adapts a cluster.Leader to nodes. Only the result of Launch differs.
type leader struct{ *cluster.Leader }

func (l leader) Launch(attempt int) (clusterAttempt, int, error) { return l.Leader.Launch(attempt) }
