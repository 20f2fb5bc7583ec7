package diagnose

import (
	"fmt"
	"math/rand/v2"
	"time"

	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// generator makes random evidence from a seed. It draws from small pools, so that ranks often agree.
type generator struct {
	random *rand.Rand
	// start has a monotonic reading and a zone, both of which storage drops.
	start time.Time
	// usualStack is the stack of most ranks of the job.
	usualStack string
}

func newGenerator(seed int) *generator {
	g := &generator{random: rand.New(rand.NewPCG(uint64(seed), 0)), start: time.Now()}
	g.usualStack = pick(g, allreduce, inCUDA, g.stack())
	return g
}

func pick[T any](g *generator, values ...T) T { return values[g.random.IntN(len(values))] }

func (g *generator) oneIn(n int) bool { return g.random.IntN(n) == 0 }

// rarely returns one of the values once in n calls, and otherwise the zero value.
func rarely[T any](g *generator, n int, values ...T) (value T) {
	if g.oneIn(n) {
		return pick(g, values...)
	}
	return value
}

func (g *generator) time() time.Time {
	return g.start.Add(time.Duration(g.random.IntN(60)) * time.Second)
}

func (g *generator) stack() string {
	return pick(g, "", inCUDA, asleep, allreduce, barrier, finalizing, aborting, inRendezvous, atPrompt,
		"memcpy@libc.so.6 "+allreduce, "@/lib/libc.so.6 "+barrier, "MPI_Recv@libmpi.so.40 main@solver",
		"MPI_Allreduce@libmpi.so.40 other@solver", "all_gather@distributed_c10d.py barrier@util.py step@train.py",
		"_get_data@dataloader.py step@train.py", "get@/lib/python3/queues.py", "main@resource_tracker.py",
		"wait@file_baton.py step@train.py", "_engine_run_backward@graph.py step@train.py", "take_gil@python f@train.py",
		"sched_yield@libc.so.6 spin@solver", "ncclProxyService@libnccl.so.2", "@libnvidia-nvvm.so.4 "+inCUDA)
}

func (g *generator) errorText() string {
	return pick(g, lostPeer, "KeyError: 1", "NameError: x", "torch.OutOfMemoryError: CUDA out of memory.",
		"RuntimeError: GPU is lost", "bind: Address already in use", "RuntimeError: worker killed by signal: Killed",
		"failed (exitcode: -9) local_rank: 1 (pid: 101) of binary", "exitcode : 3 (pid: 100)",
		"process rank 2 with PID 0 on node a exited on signal 11", "process rank 0 with PID 100 on node a exited on",
		"SignalException: Process 7 got signal: 15")
}

func (g *generator) thread(id int, stack string) stacks.Thread {
	t := thread(stack)
	t.ID = id
	if g.oneIn(6) {
		t.State = pick(g, "R", "R", "D", "T")
		t.Wchan = pick(g, "", "nfs_wait")
	}
	t.Call = rarely(g, 6,
		&stacks.Call{Name: "read", Path: "pipe:[1]"},
		&stacks.Call{Name: "poll", FD: 4, Path: "/dev/tty"},
		&stacks.Call{Name: "write", FD: 1, Path: "pipe:[2]"},
		&stacks.Call{Name: "read", FD: 5, Path: "/data/a", Mount: "/data", FS: "nfs"},
		&stacks.Call{Name: "futex", FD: -1},
		&stacks.Call{Name: "sleep", FD: -1})
	t.Lock = rarely(g, 30,
		&stacks.Lock{Path: "/a", Marker: true}, &stacks.Lock{Path: "/b", Holder: 101}, &stacks.Lock{})
	t.Runnable = time.Duration(g.random.IntN(3)) * time.Second
	for range rarely(g, 3, 1, 4) {
		t.Samples = append(t.Samples, []uint64{g.random.Uint64N(8)})
	}
	for i := range t.Frames {
		t.Frames[i].Locals = g.random.Uint64N(8)
	}
	return t
}

func (g *generator) process(pid, parent, rank int) stacks.Process {
	stack := g.usualStack
	if rank == launcher.NoRank || g.oneIn(3) {
		stack = g.stack()
	}
	p := stacks.Process{PID: pid, Parent: parent, Rank: rank, Name: "python", State: "S"}
	if g.oneIn(20) {
		p.State = pick(g, "Z", "Z", "T", "t")
	}
	p.Problem = rarely(g, 20, "cannot attach", "timed out")
	p.ReaderError = rarely(g, 50, "the reader has crashed")
	p.Threads = []stacks.Thread{g.thread(pid, stack)}
	for i := range rarely(g, 5, 1, 5) {
		p.Threads = append(p.Threads, g.thread(10*pid+i, g.stack()))
	}
	p.RSS = rarely[uint64](g, 4, 1<<20, 1<<24)
	p.Usage.Read = rarely[uint64](g, 10, 1<<20)
	p.Usage.Stored = rarely[uint64](g, 10, 1<<20)
	p.Usage.ChildCPU = rarely(g, 20, time.Second)
	for range rarely(g, 4, 1, 3) {
		file := stacks.OpenFile{FD: pick(g, 1, 5), Path: pick(g, "/a.log", "/a.pt"), Offset: g.random.Int64N(3)}
		p.Usage.Files = append(p.Usage.Files, file)
	}
	return p
}

func (g *generator) pythonState(hasFlightRecorder bool) PythonState {
	state := PythonState{
		Error:      rarely(g, 15, g.errorText()),
		Handling:   rarely(g, 15, g.errorText()),
		Rendezvous: rarely(g, 10, &stacks.Rendezvous{Rank: 1, World: 4}),
		Joined:     rarely(g, 2, map[string]int64{}, map[string]int64{"0": g.random.Int64N(3), "1": 1}),
	}
	if hasFlightRecorder && !g.oneIn(4) {
		pending := operation(pick(g, "all_reduce", "broadcast"), pick(g, "0", "1"), 2, 0, 1, pick(g, 2, 3))
		pending.P2P = g.oneIn(10)
		state.Pending = []Operation{pending}
	}
	return state
}

// sample returns the sample of a node that should have count ranks, numbered from firstRank.
func (g *generator) sample(firstRank, count, worldSize int) Sample {
	e := Sample{
		Time:         g.time(),
		WorldSize:    pick(g, 0, worldSize, worldSize),
		LocalSize:    count,
		PythonStates: map[int]PythonState{},
		Devices:      map[int]string{101: "GPU 1"},
		Fault:        rarely(g, 10, probes.Fault{GPU: "1", Message: "it has fallen off the bus"}),
		OOMKill:      rarely(g, 5, "the kernel has killed a process"),
		GPUWork:      rarely(g, 10, "GPU 0 is busy"),
		Outputs:      rarely(g, 4, []string{}, []string{"pipe:[2]"}),
		Interactive:  g.oneIn(4),

		ReplaceableRankMissingSince: rarely(g, 20, g.time()),
	}
	e.Processes = []stacks.Process{{PID: 1, Rank: launcher.NoRank, Name: pick(g, "torchrun", "mpirun", "srun")}}
	hasFlightRecorder := g.oneIn(2)
	countsByPID := map[int]map[string]int64{}
	for i := range count {
		pid := 100 + i
		rank := firstRank + i - rarely(g, 30, min(i, 1))
		if g.oneIn(pick(g, 2, 20, 20, 20)) {
			e.RankExits = append(e.RankExits, RankExit{
				Rank:   rank,
				PID:    pid,
				Error:  rarely(g, 2, lostPeer, g.errorText()),
				Sudden: g.oneIn(4),
				Status: rarely(g, 2, "exit code 0", "exit code 3", "SIGKILL"),
				Time:   g.time(),
			})
			continue
		}
		e.Processes = append(e.Processes, g.process(pid, 1, rank))
		for child := range rarely(g, 5, 1, 5) {
			e.Processes = append(e.Processes, g.process(2000+10*i+child, pick(g, pid, pid, 1), launcher.NoRank))
		}
		e.PythonStates[pid] = g.pythonState(hasFlightRecorder)
		countsByPID[pid] = map[string]int64{"AllReduce": g.random.Int64N(2), "Broadcast": g.random.Int64N(2)}
	}
	e.Communicators = rarely(g, 4, []nccl.Communicator{{ID: "0xab", Counts: countsByPID}})
	for range rarely(g, 2, 1, 3) {
		e.Errors = append(e.Errors, ErrorLine{Rank: pick(g, launcher.NoRank, firstRank), Text: g.errorText()})
	}
	return e
}

func (g *generator) look() Look {
	nodes := pick(g, 1, 1, 2, 3)
	ranksPerNode := pick(g, 1, 2, 4)
	look := Look{ManyNodes: nodes > 1, RanksOutOfSight: g.oneIn(8), LeaderExited: g.oneIn(20)}
	for i := range nodes {
		node := NodeLook{
			Name:           fmt.Sprint("node", i),
			Answered:       !g.oneIn(10),
			Absence:        rarely(g, 8, NodeSilent, NodeFinished, NodeKilled, NodeExited),
			Remote:         i > 0,
			LauncherOnly:   g.oneIn(20),
			Launching:      g.oneIn(20),
			ProgressUnread: g.oneIn(20),
			ClockSkew:      rarely(g, 2, time.Second, -time.Minute),
			WholeSample:    g.oneIn(2),
		}
		if node.Answered {
			node.Sample = g.sample(i*ranksPerNode, ranksPerNode, nodes*ranksPerNode)
			node.Work = pick(g, Work{}, Work{Activity: Idle, IdleRanks: []int{i}}, Work{Activity: Working, Reason: "x"})
		}
		look.Nodes = append(look.Nodes, node)
	}
	return look
}

func (g *generator) ending() Ending {
	nodes := pick(g, 1, 2, 3)
	ending := Ending{ManyNodes: nodes > 1}
	for i := range nodes {
		exit := &ExitEvidence{Sample: g.sample(4*i, pick(g, 1, 4), 4*nodes), Code: pick(g, 1, 137, 143)}
		exit.Sample.Processes = nil
		ending.Nodes = append(ending.Nodes, NodeEnding{
			Name:                     fmt.Sprint("node", i),
			Exit:                     pick(g, exit, exit, exit, nil),
			ClockSkew:                rarely(g, 2, time.Second, -time.Minute),
			Failed:                   !g.oneIn(4),
			ExitedAt:                 g.time(),
			FirstToFail:              g.oneIn(3),
			LastHeard:                g.time(),
			SilentWithOpenConnection: g.oneIn(10),
		})
	}
	return ending
}
