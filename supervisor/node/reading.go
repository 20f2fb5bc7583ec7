package node

// This file makes a sample from what has been read of some processes, with or without stepwatch in front of them.

import (
	"context"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/envlist"
	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/heartbeat"
)

// gpuReadTimeout bounds the questions to NVML and NCCL in one sample.
const gpuReadTimeout = 5 * time.Second

// processReading is what has been read from some processes, whether or not stepwatch has started them.
type processReading struct {
	// processes has the main process first, and parents before their children. snapshots has their stacks.
	processes []proc.Process
	snapshots []stacks.Process
	clients   []heartbeat.Client
	// states has what the Python processes have said of themselves, by pid. It must not be nil.
	states map[int]diagnose.PythonState
}

// toSample completes the reading with the ranks, the ranks' exits and the state of the GPUs. NCCL's status service is
// not asked if ncclAddress is empty.
func (r processReading) toSample(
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
	sample := diagnose.Sample{
		Processes:    r.snapshots,
		Trainers:     trainingThreads(r.clients),
		PythonStates: r.states,
		RankExits:    census.rankExits(r.clients, r.processes, time.Now()),
	}
	for _, p := range r.snapshots {
		if threadID, isTrainer := sample.Trainers[p.PID]; isTrainer {
			sample.Trainers[p.PID] = p.OuterID(threadID)
		}
	}
	sample.WorldSize, sample.LocalSize = census.sizes()
	if !slices.ContainsFunc(r.snapshots, func(p stacks.Process) bool { return p.CUDA }) {
		return sample
	}

	ctx, cancel := context.WithTimeout(ctx, gpuReadTimeout)
	defer cancel()
	addGPULoad(ctx, &sample)
	sample.Addresses = map[string][]string{"": nccl.HostAddresses()}
	// NCCL is asked last of all, because the flight recorder says more, and NCCL is slow while a rank is stopped.
	flightRecorderAnswered := slices.ContainsFunc(r.snapshots, func(p stacks.Process) bool {
		return len(r.states[p.PID].Pending) > 0
	})
	hasSeveralRanks := max(len(ranks), sample.WorldSize) > 1
	if ncclAddress != "" && hasSeveralRanks && !flightRecorderAnswered {
		sample.Communicators = nccl.Ask(ctx, ncclAddress)
	}
	return sample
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
	port, isSet := envlist.Lookup(environ, "MASTER_PORT")
	usage.Connections = slices.DeleteFunc(usage.Connections, func(connection stacks.Connection) bool {
		return isSet && strings.HasSuffix(connection.Peer, ":"+port)
	})
}
