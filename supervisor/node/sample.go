package node

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/supervisor/heartbeat"
)

// sampler holds what one sample of an attempt leaves for the next.
type sampler struct {
	// ncclAddress is the address of NCCL's status service, RAS.
	ncclAddress string

	// mu guards the fields below. It is held for a whole sample, because a thread can have only one tracer.
	mu sync.Mutex
	// tracker has seen the samples of the current quiet period.
	tracker *diagnose.WorkTracker
	// rankMissingSince is when a look first missed a rank that the launcher can replace, or zero.
	rankMissingSince time.Time
}

// Look samples the job, and compares the sample with those of the earlier looks. fresh begins a new series of looks,
// so the earlier samples are forgotten. askNCCL is as in LookCall.
func (a *Attempt) Look(ctx context.Context, fresh, askNCCL bool) (diagnose.Sample, diagnose.Work) {
	s := a.sampler
	s.mu.Lock()
	defer s.mu.Unlock()
	if fresh || s.tracker == nil {
		s.tracker = a.config.Rules.NewWorkTracker()
	}
	sample := a.takeSample(ctx, askNCCL)
	a.surveyor.noteLook(ctx, sample.Processes)
	if len(sample.RankExits) == 0 || !a.processes.census.launcherReplacesRanks() {
		s.rankMissingSince = time.Time{}
	} else if s.rankMissingSince.IsZero() {
		s.rankMissingSince = sample.Time
	}
	sample.ReplaceableRankMissingSince = s.rankMissingSince
	return sample, s.tracker.Observe(sample)
}

// Snapshot samples the job without any effect on later looks.
func (a *Attempt) Snapshot(ctx context.Context, askNCCL bool) diagnose.Sample {
	a.sampler.mu.Lock()
	defer a.sampler.mu.Unlock()
	return a.takeSample(ctx, askNCCL)
}

// takeSample reads all that can be seen of the job on this node. The caller must hold a.sampler.mu.
func (a *Attempt) takeSample(ctx context.Context, askNCCL bool) diagnose.Sample {
	clients := a.beats.clients()
	all := a.processes.listWith(clients)
	// An agent's activity is not the job's work. An agent only shows that there are ranks out of sight.
	hasAgents := slices.ContainsFunc(all, isAgent)
	all = slices.DeleteFunc(all, isAgent)

	// The processes are read before they are asked anything, since answering shows in their stacks.
	snapshots := a.processes.inspector.Stacks(ctx, all)
	readAt := time.Now()
	states := a.askPythonStates(ctx, snapshots)
	addReportedErrors(states, clients)

	reading := processReading{processes: all, snapshots: snapshots, clients: clients, states: states}
	var ncclAddress string
	if askNCCL {
		ncclAddress = a.sampler.ncclAddress
	}
	sample := reading.toSample(ctx, &a.processes.inspector, a.processes.census, ncclAddress)
	sample.Time = readAt
	sample.Errors = a.recentErrors()
	sample.Fault = a.health.ExplainingFault()
	sample.RanksOutOfSight = hasAgents
	sample.OutputBlocked = a.output.blocked()
	sample.Outputs = a.output.directStreams()
	sample.Interactive = stdinIsTerminal()
	sample.Phases = openPhases(clients, a.processes.census)
	return sample
}

// addReportedErrors adds the exceptions that live clients have sent. A process that hangs late in its exit can no
// longer answer questions, but it has sent its exception before.
func addReportedErrors(states map[int]diagnose.PythonState, clients []heartbeat.Client) {
	for _, client := range clients {
		if client.Error != "" && !client.Closed {
			state := states[client.PID]
			state.Error = client.Error
			state.ErrorLocation = client.ErrorLocation
			states[client.PID] = state
		}
	}
}

// openPhases returns the name of the phase that each rank is in, by rank.
func openPhases(clients []heartbeat.Client, census *census) map[int]string {
	phases := map[int]string{}
	for _, client := range clients {
		if client.Phase.Name != "" && !client.Closed {
			phases[census.rankOrFallback(client)] = client.Phase.Name
		}
	}
	return phases
}

func stdinIsTerminal() bool {
	_, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS)
	return err == nil
}
