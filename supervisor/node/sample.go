package node

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/heartbeat"
)

// gpuReadTimeout bounds the questions to NVML and NCCL in one sample.
const gpuReadTimeout = 5 * time.Second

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
	sample := a.sample(ctx, askNCCL)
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
	return a.sample(ctx, askNCCL)
}

// sample reads all that can be seen of the job on this node. The caller must hold a.sampler.mu.
func (a *Attempt) sample(ctx context.Context, askNCCL bool) diagnose.Sample {
	clients := a.beats.clients()
	all := a.processes.listWith(clients)
	// An agent's activity is not the job's work. An agent only shows that there are ranks out of sight.
	hasAgents := slices.ContainsFunc(all, isAgent)
	all = slices.DeleteFunc(all, isAgent)

	// The processes are read before they are asked anything, since answering shows in their stacks.
	snapshots := a.processes.inspector.Stacks(ctx, all)
	readAt := time.Now()
	states := a.ask(ctx, snapshots)
	addReportedErrors(states, clients)

	reading := processReading{processes: all, snapshots: snapshots, clients: clients, states: states}
	var ncclAddress string
	if askNCCL {
		ncclAddress = a.sampler.ncclAddress
	}
	evidence := reading.evidence(ctx, &a.processes.inspector, a.processes.census, ncclAddress)
	evidence.Time = readAt
	evidence.Errors = a.recentErrors()
	evidence.Fault = a.health.ExplainingFault()
	evidence.RanksOutOfSight = hasAgents
	evidence.OutputBlocked = a.output.blocked()
	evidence.Outputs = a.output.directStreams()
	evidence.Interactive = stdinIsTerminal()
	evidence.Phases = openPhases(clients, a.processes.census)
	return evidence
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

// trainingThreads returns the value for diagnose.Sample.Trainers.
func trainingThreads(clients []heartbeat.Client) map[int]int {
	threads := map[int]int{}
	for _, client := range clients {
		if !client.Closed && (client.RankDeclared || client.Stepped) {
			threads[client.PID] = client.SteppingThread
		}
	}
	return threads
}

// dropStoreTraffic removes a process's connections to PyTorch's store. NCCL's watchdog polls that store all the time.
func dropStoreTraffic(usage *stacks.Usage, environ []string) {
	port, isSet := lookupVariable(environ, "MASTER_PORT")
	usage.Connections = slices.DeleteFunc(usage.Connections, func(connection stacks.Connection) bool {
		return isSet && strings.HasSuffix(connection.Peer, ":"+port)
	})
}

func stdinIsTerminal() bool {
	_, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS)
	return err == nil
}

// processReading is what has been read from some processes, whether or not stepwatch has started them.
type processReading struct {
	// processes has the main process first, and parents before their children. snapshots has their stacks.
	processes []proc.Process
	snapshots []stacks.Process
	clients   []heartbeat.Client
	// states has what the Python processes have said of themselves, by pid. It must not be nil.
	states map[int]diagnose.PythonState
}

// evidence completes the reading with the ranks, the ranks' exits and the state of the GPUs. NCCL's status service is
// not asked if ncclAddress is empty.
func (r processReading) evidence(
	ctx context.Context, inspector *inspect.Inspector, census *census, ncclAddress string,
) diagnose.Sample {
	addVariables(r.states, r.snapshots)
	environments := inspector.Environments(ctx, r.processes)
	for i, environ := range environments {
		secret.ForThisProcess().LearnEnvironment(environ) // A wrapper script may have set secrets that stepwatch lacks.
		dropStoreTraffic(&r.snapshots[i].Usage, environ)
	}
	ranks := census.update(r.processes, environments, r.clients, r.states)
	for i, p := range r.snapshots {
		if rank, isRank := ranks[p.PID]; isRank {
			r.snapshots[i].Rank = rank
		}
	}
	evidence := diagnose.Sample{
		Processes:    r.snapshots,
		Trainers:     trainingThreads(r.clients),
		PythonStates: r.states,
		RankExits:    census.rankExits(r.clients, r.processes, time.Now()),
	}
	for _, p := range r.snapshots {
		if threadID, isTrainer := evidence.Trainers[p.PID]; isTrainer {
			evidence.Trainers[p.PID] = p.OuterID(threadID)
		}
	}
	evidence.WorldSize, evidence.LocalSize = census.sizes()
	if !slices.ContainsFunc(r.snapshots, func(p stacks.Process) bool { return p.CUDA }) {
		return evidence
	}

	ctx, cancel := context.WithTimeout(ctx, gpuReadTimeout)
	defer cancel()
	addGPULoad(ctx, &evidence)
	evidence.Addresses = map[string][]string{"": nccl.HostAddresses()}
	// NCCL is asked last of all, because the flight recorder says more, and NCCL is slow while a rank is stopped.
	flightRecorderAnswered := slices.ContainsFunc(r.snapshots, func(p stacks.Process) bool {
		return len(r.states[p.PID].Pending) > 0
	})
	hasSeveralRanks := max(len(ranks), evidence.WorldSize) > 1
	if ncclAddress != "" && hasSeveralRanks && !flightRecorderAnswered {
		evidence.Communicators = nccl.Ask(ctx, ncclAddress)
	}
	return evidence
}
