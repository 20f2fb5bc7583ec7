package node

import (
	"cmp"
	"context"
	"os"
	"slices"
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

const surveyTimeout = 5 * time.Second

// Look samples the job, and compares that with the sample of the last Look unless fresh is set.
func (a *Attempt) Look(ctx context.Context, fresh bool) (diagnose.Evidence, diagnose.Work) {
	a.sampling.Lock()
	defer a.sampling.Unlock()
	if fresh || a.tracker == nil {
		a.tracker = a.config.Rules.NewWorkTracker()
	}
	sample := a.sample(ctx)
	if a.census.replaceable() && len(sample.RankExits) > 0 {
		a.rankMissingSince = cmp.Or(a.rankMissingSince, sample.Time)
	} else {
		a.rankMissingSince = time.Time{}
	}
	sample.ReplaceableRankMissingSince = a.rankMissingSince
	return sample, a.tracker.Observe(sample)
}

// Snapshot samples the job without any effect on later looks.
func (a *Attempt) Snapshot(ctx context.Context) diagnose.Evidence {
	a.sampling.Lock() // a thread can have only one tracer
	defer a.sampling.Unlock()
	return a.sample(ctx)
}

func (a *Attempt) sample(ctx context.Context) diagnose.Evidence {
	clients := a.clients()
	all := a.processes(clients)
	// What an agent does is no work of the job's. It is only a sign that there are ranks out of our sight.
	delegates := slices.ContainsFunc(all, isAgent)
	all = slices.DeleteFunc(all, isAgent)
	// The processes are read before they are asked anything, since answering shows in their stacks.
	snapshots, now := a.inspector.Stacks(ctx, all), time.Now()
	insights := a.ask(ctx, snapshots)
	for _, client := range clients {
		// One that hangs late in its exit can no longer answer, but has had its say.
		if insight := insights[client.PID]; client.Error != "" && !client.Closed {
			insight.Error = client.Error
			insights[client.PID] = insight
		}
	}
	e := gather(ctx, &a.inspector, &a.census, all, snapshots, clients, insights, a.ras)
	e.Time, e.Errors, e.Fault = now, a.recentErrors(), a.health.Fault()
	if e.RanksOutOfSight = delegates; a.relay != nil {
		e.OutputBlocked = a.relay.Blocked()
	} else {
		for _, fd := range []string{"1", "2"} {
			name, _ := os.Readlink("/proc/self/fd/" + fd)
			e.Outputs = append(e.Outputs, name)
		}
	}
	_, err := unix.IoctlGetTermios(0, unix.TCGETS)
	e.Interactive = err == nil

	phases := map[int]string{}
	for _, client := range clients {
		if client.Phase.Name != "" && !client.Closed {
			phases[a.census.orFallback(client.Rank)] = client.Phase.Name
		}
	}
	e.Phases = phases
	return e
}

// gather adds to snapshots what is found in the same way with and without a supervisor.
func gather(ctx context.Context, inspector *inspect.Inspector, c *census, all []proc.Process, snapshots []stacks.Process,
	clients []heartbeat.Client, insights map[int]diagnose.PythonState, ras string,
) diagnose.Evidence {
	addVariables(insights, snapshots)
	e := diagnose.Evidence{Processes: snapshots, PythonStates: insights}
	var ranks map[int]int
	environments := inspector.Environments(ctx, all)
	for _, environment := range environments {
		secret.Process().LearnEnvironment(environment) // A wrapper script may have set secrets that we lack.
	}
	ranks, e.WorldSize, e.LocalSize = c.count(all, environments, clients, insights)
	for i, p := range snapshots {
		if number, isRank := ranks[p.PID]; isRank {
			snapshots[i].Rank = number
		}
	}
	e.RankExits = c.gone(clients, all)
	if slices.ContainsFunc(snapshots, func(p stacks.Process) bool { return p.CUDA }) {
		ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
		defer cancel()
		e.GPUWork, e.Devices = readGPUs(ctx, snapshots)
		// The flight recorder says more, and NCCL is slow to answer while a rank is stopped.
		recorded := slices.ContainsFunc(snapshots, func(p stacks.Process) bool { return len(insights[p.PID].Pending) > 0 })
		if len(ranks) > 1 && !recorded && e.GPUWork == "" {
			e.Communicators = nccl.Ask(ctx, ras)
		}
	}
	return e
}

// processes lists the tree, and the clients outside it, such as the tasks that srun starts on this node.
func (a *Attempt) processes(clients []heartbeat.Client) []proc.Process {
	delegated := map[int]bool{}
	all := slices.DeleteFunc(a.tree.Processes(), func(p proc.Process) bool {
		delegated[p.PID] = isAgent(p) || delegated[p.Parent]
		return delegated[p.Parent]
	})
	if i := slices.IndexFunc(all, func(p proc.Process) bool { return p.PID == a.tree.PID() }); i > 0 {
		all[0], all[i] = all[i], all[0] // both are roots, so parents still come first
	}
	var outside []proc.Process
	for _, client := range clients {
		if client.Closed || client.Child || slices.ContainsFunc(all, func(p proc.Process) bool { return p.PID == client.PID }) {
			continue
		}
		if p, err := proc.Find(client.PID); err == nil && !slices.Contains(client.Ancestors, os.Getpid()) && p.PID != os.Getpid() {
			outside = append(outside, p)
		}
	}
	if len(outside) > 0 {
		all = append(all, proc.Family(outside...)...)
	}
	return all
}

func (a *Attempt) rankPIDs() (pids []int) {
	clients := a.clients()
	all := a.processes(clients)
	ranks, _, _ := a.census.count(all, a.inspector.Environments(context.Background(), all), clients, nil)
	for pid := range ranks {
		pids = append(pids, pid)
	}
	return pids
}
