package node

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/probes/gpu"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/inspect"
	"stepwatch/supervisor/proc"
)

const (
	// answerTimeout is short, since a process whose GIL is held will never answer.
	answerTimeout = 300 * time.Millisecond
	surveyTimeout = 5 * time.Second
)

// Sample is the job at one moment.
type Sample struct {
	diagnose.Evidence
	Phases map[int]string // by rank
}

// Look samples the job, and compares that with the sample of the last Look unless fresh is set.
func (a *Attempt) Look(ctx context.Context, fresh bool) (Sample, diagnose.Work) {
	a.sampling.Lock()
	defer a.sampling.Unlock()
	if fresh {
		a.tracker = diagnose.Tracker{}
	}
	sample := a.sample(ctx)
	return sample, a.tracker.Observe(sample.Evidence)
}

// Snapshot samples the job without any effect on later looks.
func (a *Attempt) Snapshot(ctx context.Context) Sample {
	a.sampling.Lock() // a thread can have only one tracer
	defer a.sampling.Unlock()
	return a.sample(ctx)
}

func (a *Attempt) sample(ctx context.Context) Sample {
	clients := a.clients()
	all := a.processes(clients)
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
	e.Time, e.Errors = now, a.recentErrors()
	if a.relay != nil {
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
			phases[max(client.Rank, 0)] = client.Phase.Name
		}
	}
	return Sample{Evidence: e, Phases: phases}
}

// Foreign samples processes that were started without us, and all their descendants.
func Foreign(ctx context.Context, pids []int) (diagnose.Evidence, error) {
	roots := make([]proc.Process, len(pids))
	for i, pid := range pids {
		var err error
		if roots[i], err = proc.Find(pid); err != nil {
			return diagnose.Evidence{}, fmt.Errorf("cannot find process %d", pid)
		}
	}
	all := slices.DeleteFunc(proc.Family(roots...), func(p proc.Process) bool { return p.PID == os.Getpid() })
	var inspector inspect.Inspector
	ras := nccl.DefaultAddress
	for _, environ := range inspector.Environments(ctx, all) {
		if address, set := variable(environ, nccl.AddressVariable); set {
			ras = address
		}
	}
	e := gather(ctx, &inspector, &census{}, all, inspector.Stacks(ctx, all), nil, nil, ras)
	// Processes that were named one by one are ranks, in that order, unless they say otherwise.
	if ranked := slices.DeleteFunc(slices.Clone(e.Processes), func(p stacks.Process) bool { return p.Rank == probes.NoRank }); len(ranked) == 1 && e.World == 0 && len(pids) > 1 {
		for i := range e.Processes {
			e.Processes[i].Rank = slices.Index(pids, e.Processes[i].PID)
		}
	}
	e.Local = 0 // the user may have left some out
	return e, nil
}

// gather adds to snapshots what is found in the same way with and without a supervisor.
func gather(ctx context.Context, inspector *inspect.Inspector, c *census, all []proc.Process, snapshots []stacks.Process,
	clients []heartbeat.Client, insights map[int]diagnose.Insight, ras string,
) diagnose.Evidence {
	e := diagnose.Evidence{Processes: snapshots, Insights: insights}
	var ranks map[int]int
	ranks, e.World, e.Local = c.count(all, inspector.Environments(ctx, all), clients, insights)
	for i, p := range snapshots {
		if number, isRank := ranks[p.PID]; isRank {
			snapshots[i].Rank = number
		}
	}
	e.Gone = c.gone(clients, all)
	if slices.ContainsFunc(snapshots, func(p stacks.Process) bool { return p.CUDA }) {
		ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
		defer cancel()
		e.GPUWork = gpuWork(inspect.Survey(ctx), all)
		// The flight recorder says more, and NCCL is slow to answer while a rank is stopped.
		recorded := slices.ContainsFunc(snapshots, func(p stacks.Process) bool { return len(insights[p.PID].Joined) > 0 })
		if len(ranks) > 1 && !recorded && e.GPUWork == "" {
			e.Communicators = nccl.Ask(ctx, ras)
		}
	}
	return e
}

// processes lists the tree, and the clients outside it, such as the tasks that srun starts on this node.
func (a *Attempt) processes(clients []heartbeat.Client) []proc.Process {
	all := a.tree.Processes()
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

// hookAnswer is an answer of the Python client.
type hookAnswer struct {
	diagnose.Insight
	Stacks []stacks.Thread `json:"stacks"`
	Locks  []stacks.Thread `json:"locks"`
}

func (a *Attempt) question(ctx context.Context, topic string, wanted func(heartbeat.Client) bool) map[int]hookAnswer {
	answers := map[int]hookAnswer{}
	if a.beats == nil {
		return answers
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for pid, text := range a.beats.Ask(ctx, topic, wanted) {
		var answer hookAnswer
		if json.Unmarshal(text, &answer) == nil {
			answers[pid] = answer
		}
	}
	return answers
}

// ask gets what only a process itself knows, and fills the gaps in the snapshots with it.
func (a *Attempt) ask(ctx context.Context, snapshots []stacks.Process) map[int]diagnose.Insight {
	byPID := map[int]*stacks.Process{}
	for i := range snapshots {
		byPID[snapshots[i].PID] = &snapshots[i]
	}
	awake := func(c heartbeat.Client) bool {
		return byPID[c.PID] != nil && slices.Contains([]string{"R", "S", "D"}, byPID[c.PID].State)
	}
	unread := func(c heartbeat.Client) bool {
		return awake(c) && byPID[c.PID].Problem != "" &&
			!slices.ContainsFunc(byPID[c.PID].Main().Frames, func(f stacks.Frame) bool { return !f.Native })
	}
	for pid, answer := range a.question(ctx, "stacks", unread) {
		byPID[pid].Problem += "; its Python stacks come from the hook"
		merge(byPID[pid], answer.Stacks, func(t *stacks.Thread, told stacks.Thread) { t.Frames = told.Frames })
	}
	insights := map[int]diagnose.Insight{}
	for pid, answer := range a.question(ctx, "state", awake) {
		insights[pid] = answer.Insight
		merge(byPID[pid], answer.Locks, func(t *stacks.Thread, told stacks.Thread) {
			if t.Lock == nil && told.Lock != nil {
				t.Lock = told.Lock
				t.Lock.Holder = stacks.LockHolder(t.Lock.Inode)
			}
		})
	}
	return insights
}

func merge(p *stacks.Process, told []stacks.Thread, update func(*stacks.Thread, stacks.Thread)) {
	for _, thread := range told {
		if i := slices.IndexFunc(p.Threads, func(t stacks.Thread) bool { return t.ID == thread.ID }); i >= 0 {
			update(&p.Threads[i], thread)
		}
	}
}

// Pace asks all ranks at one moment how many collectives they have issued, and returns that by rank.
func (a *Attempt) Pace(ctx context.Context) map[int]diagnose.Insight {
	ranks := map[int]int{}
	answers := a.question(ctx, "pace", func(c heartbeat.Client) bool {
		ranks[c.PID] = c.Rank
		return c.Declared
	})
	insights := map[int]diagnose.Insight{}
	for pid, answer := range answers {
		insights[ranks[pid]] = answer.Insight
	}
	return insights
}

// gpuWork names a GPU of the job that is computing. Where NVML's pids are not ours, as in a container,
// any visible GPU may be the job's.
func gpuWork(inventory gpu.Inventory, all []proc.Process) string {
	ours := slices.DeleteFunc(slices.Clone(inventory.GPUs), func(g gpu.GPU) bool {
		return g.Load == nil || !slices.ContainsFunc(all, func(p proc.Process) bool { return slices.Contains(g.Load.PIDs, p.PID) })
	})
	if len(ours) == 0 {
		ours = inspect.Selected(inventory)
	}
	for _, g := range ours {
		if g.Load.Working() {
			return fmt.Sprintf("GPU %d draws %d W, with its memory %d%% busy", g.Index, g.Load.Watts, g.Load.MemoryUtilisation)
		}
	}
	return ""
}
