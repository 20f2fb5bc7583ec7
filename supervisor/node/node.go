// Package node is all that one node senses and does. The supervisor reaches processes, sockets, output
// and GPUs through a Node and its Attempts only, and all that passes between the two is plain data.
package node

import (
	"context"
	"os"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/health"
	"stepwatch/probes/host"
	"stepwatch/supervisor/output"
)

// Config says how to run and watch the job.
type Config struct {
	// Rules tell work from waiting.
	Rules *diagnose.Rules
	// Name is the one by which the scheduler knows the node.
	Name    string
	Command []string
	// Rank is that of a command which has none by its variables. OnlyLaunches means that it is srun, whose
	// tasks have agents, so the health of this node is not ours to check.
	Rank                       int
	OnlyLaunches               bool
	Inject, Capture            bool
	ProgressPattern            *regexp.Regexp
	ProgressFiles, Checkpoints []string
	Collect                    string
	Checks                     []string
	// SpansNodes means that the job has a stepwatch on another node, so the job may need the network.
	SpansNodes bool
	// Restarts is false if we only observe, so that whatever else restarts the job must stay on.
	Restarts bool
	// KillAfter lies between TERM and KILL, and ReapTimeout between KILL and giving up.
	KillAfter, ReapTimeout, ProbeTimeout, SaveTimeout time.Duration
	Stdout, Stderr                                    *output.Sink
	// Warn hears of our own parts that have failed, on any goroutine. It must not block.
	Warn func(error)
}

// Node is this node, for the length of a run.
type Node struct {
	config Config
	health *health.Monitor
	wraps  atomic.Bool // the job's step numbers have been seen to begin again within an attempt
	// firstStart is the starting point of the first attempt that made a step. Later ones are compared with it.
	firstStart atomic.Pointer[startingPoint]
}

// New returns a node that must be checked before its first launch.
func New(config Config) *Node {
	checking := health.Config{Checks: config.Checks, Timeout: config.ProbeTimeout, HasPeers: config.SpansNodes}
	return &Node{config: config, health: health.New(checking, config.Warn)}
}

// Check takes the node's baseline, and watches its health from then until ctx ends.
func (n *Node) Check(ctx context.Context) host.Report {
	if n.config.OnlyLaunches {
		return host.Report{}
	}
	return n.health.Baseline(ctx)
}

// Probe clears up after a failed attempt, and checks the node. cause is the diagnosis of the failure.
func (a *Attempt) Probe(ctx context.Context, cause diagnose.Cause, stepped bool) host.Report {
	if a.freeSharedMemory(ctx); a.config.OnlyLaunches {
		return host.Report{}
	}
	return a.health.Probe(ctx, health.Failure{Cause: cause, Stepped: stepped, Errors: a.recentErrors()})
}

// Fatal tells of a fault of the hardware with which the attempt cannot go on, or is empty.
func (a *Attempt) Fatal() probes.Fault { return a.health.Fatal() }

// Identity tells this process from any other with its pid.
func Identity() (machine string, birth uint64) {
	self, _ := proc.Find(os.Getpid())
	return proc.Machine(), self.Start
}

// agentName is what ps shows for an inner agent. An outer stepwatch leaves all below it to it.
const agentName = "sw-agent"

// BecomeAgent marks this process as an inner agent.
func BecomeAgent() { proc.Rename(agentName) }

func isAgent(p proc.Process) bool { return p.Name == agentName }

// watched is an attempt as the health monitor sees it.
type watched struct{ *Attempt }

func (w watched) Processes() []proc.Process { return w.processes(w.clients()) }

func (w watched) Ranks() int {
	w.census.mu.Lock()
	defer w.census.mu.Unlock()
	return len(w.census.pids)
}

func (w watched) LastAdvance() time.Time { return time.Unix(0, w.advanced.Load()) }

func (w watched) UsingCUDA() int {
	ranks := w.rankPIDs() // their loader workers have inherited the library
	return w.inspector.UsingCUDA(context.Background(), slices.DeleteFunc(w.processes(w.clients()), func(p proc.Process) bool {
		return !slices.Contains(ranks, p.PID)
	}))
}
