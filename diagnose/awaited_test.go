package diagnose

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// scene builds the nth sample of a job whose only rank has the pid 100 and is known to train.
type scene struct {
	Sample
	n int
}

func newScene(n int) *scene {
	s := &scene{Sample: job(asleep), n: n}
	s.Time = time.Unix(int64(n), 0)
	s.Trainers = map[int]int{100: 1}
	s.Processes[0].Parent = 1
	return s
}

// waits puts the rank's main thread into a call.
func (s *scene) waits(frames string, call stacks.Call) *stacks.Thread {
	s.Processes[0].Threads[0] = blockedThread(frames, call)
	return &s.Processes[0].Threads[0]
}

func blockedThread(frames string, call stacks.Call) stacks.Thread {
	t := thread(frames)
	t.Call = &call
	return t
}

func (s *scene) busyThread() stacks.Thread {
	t := thread("crunch@side.py _bootstrap@/lib/python3/threading.py")
	t.State = "R"
	t.Runnable = time.Duration(s.n) * time.Second
	return t
}

// addThread adds a thread to the rank. Its id is its position plus one.
func (s *scene) addThread(t stacks.Thread) {
	t.ID = len(s.Processes[0].Threads) + 1
	s.Processes[0].Threads = append(s.Processes[0].Threads, t)
}

func (s *scene) addProcess(pid, parent int, name string, main stacks.Thread) {
	main.ID = pid
	p := stacks.Process{PID: pid, Parent: parent, Name: name, Rank: launcher.NoRank, Threads: []stacks.Thread{main}}
	s.Processes = append(s.Processes, p)
}

func (s *scene) setPython(state PythonState) { s.PythonStates[100] = state }

// lastWork returns what a tracker makes of the last of six samples.
func lastWork(build func(*scene)) Work {
	tracker := NewRules().NewWorkTracker()
	var work Work
	for n := 1; n <= 6; n++ {
		s := newScene(n)
		build(s)
		work = tracker.Observe(s.Sample)
	}
	return work
}

var (
	longSleep  = stacks.Call{Name: "sleep", FD: -1, Timeout: stacks.LongWait}
	shortSleep = stacks.Call{Name: "sleep", FD: -1, Timeout: time.Second}
	futex      = stacks.Call{Name: "futex", FD: -1, Private: true, Timeout: stacks.LongWait}
)

const (
	onPythonLock = "@libc.so.6 PyThread_acquire_lock_timed@python3.12 wait@/lib/python3/threading.py f@train.py"
	inRay        = "@libc.so.6 ray::GetObjects@_raylet.so f@train.py"
	inRecv       = "recv@libc.so.6 fetch@train.py"
)

func recvFrom(socket string, bytes int) stacks.Call {
	connection := stacks.Connection{Socket: socket, Peer: "192.0.2.7:80", Bytes: uint64(bytes), Silence: time.Minute}
	return stacks.Call{Name: "recv", FD: 5, Timeout: stacks.LongWait, Connections: []stacks.Connection{connection}}
}

// Each wait is tried beside each bystander. The table lists the bystanders whose work keeps the job alive.
func TestOnlyAwaitedWorkCounts(t *testing.T) {
	bystanders := []struct {
		name string
		add  func(s *scene)
	}{
		{"thread", func(s *scene) { s.addThread(s.busyThread()) }},
		{"child", func(s *scene) { s.addProcess(200, 100, "python", s.busyThread()) }},
		{"sidecar", func(s *scene) { s.addProcess(300, 1, "python", s.busyThread()) }},
		{"launcher", func(s *scene) { s.addProcess(1, 0, "mpirun", s.busyThread()) }},
		{"daemon", func(s *scene) {
			s.addProcess(200, 100, "redis", thread(fmt.Sprintf("handler%d@redis main@redis", s.n)))
		}},
	}
	for _, c := range []struct {
		name string
		wait func(s *scene)
		want string
	}{
		{"a long sleep", func(s *scene) { s.waits(asleep, longSleep) }, ""},
		{"a silent server", func(s *scene) { s.waits(inRecv, recvFrom("socket:[1]", 9)) }, ""},
		{"a collective", func(s *scene) { s.waits(allreduce, futex) }, ""},
		{"a CUDA call", func(s *scene) { s.Processes[0].Threads[0] = thread(inCUDA) }, ""},
		{"a hung file", func(s *scene) { s.waits(asleep, stacks.Call{Name: "open", Path: "/a", FS: "nfs"}) }, ""},
		{"a polling loop", func(s *scene) { s.waits(asleep, shortSleep) }, "thread child sidecar"},
		{
			"a loop that polls once in some looks",
			func(s *scene) { s.waits(asleep, longSleep).Runnable = time.Duration(s.n / 4) },
			"thread child sidecar",
		},
		{
			"an event, with a short timeout",
			func(s *scene) { s.waits(onPythonLock, futex).Call.Timeout = time.Second },
			"thread child sidecar",
		},
		{
			"a pidfd in an event loop",
			func(s *scene) {
				call := stacks.Call{Name: "epoll_wait", FD: -1, Timeout: stacks.LongWait, PeerPIDs: []int{100}}
				s.waits(asleep, call).Call.HasUnknownPeer = true
			},
			"thread child sidecar",
		},
		{
			"a collective with the sidecar",
			func(s *scene) { s.waits(allreduce, stacks.Call{Name: "poll", PeerPIDs: []int{300}}) },
			"sidecar",
		},
		{
			"a manager's queue",
			func(s *scene) {
				s.waits("recv@/lib/python3/managers.py", stacks.Call{Name: "read", FD: 5, PeerPIDs: []int{400}})
			},
			"thread child sidecar",
		},
		{"a native library", func(s *scene) { s.waits(inRay, futex) }, "thread child sidecar"},
		{"a lock of Python's", func(s *scene) { s.waits(onPythonLock, futex) }, "thread"},
		{"a child", func(s *scene) { s.waits(asleep, stacks.Call{Name: "wait"}) }, "child daemon"},
		{
			"a pipe to the sidecar",
			func(s *scene) { s.waits(asleep, stacks.Call{Name: "read", FD: 5, PeerPIDs: []int{100, 300}}) },
			"sidecar",
		},
		{
			"a lock that the sidecar holds",
			func(s *scene) { s.waits(asleep, stacks.Call{Name: "flock"}).Lock = &stacks.Lock{Holder: 300} },
			"sidecar",
		},
		{
			"a thread that sleeps",
			func(s *scene) {
				s.waits(onPythonLock, futex).Joins = 2
				s.addThread(blockedThread(asleep, longSleep))
			},
			"",
		},
		{
			"a pool's thread that reads from the child",
			func(s *scene) {
				s.waits(onPythonLock, futex)
				s.addThread(blockedThread("recv@/lib/python3/pool.py", stacks.Call{Name: "read", PeerPIDs: []int{200}}))
			},
			"thread child",
		},
		{
			"a long sleep in a rank that is only a guess",
			func(s *scene) {
				s.waits(asleep, longSleep)
				s.Trainers = nil
			},
			"thread child sidecar",
		},
	} {
		var counted []string
		for _, bystander := range bystanders {
			work := lastWork(func(s *scene) {
				c.wait(s)
				bystander.add(s)
			})
			if work.Activity == Working {
				counted = append(counted, bystander.name)
			}
		}
		if got := strings.Join(counted, " "); got != c.want {
			t.Errorf("a rank that waits for %s is kept alive by %q, want %q", c.name, got, c.want)
		}
	}
}

func TestKindsOfWork(t *testing.T) {
	requests := func(s *scene, succeeded, failed int, lastFailure string) {
		counts := Requests{Succeeded: int64(succeeded), Failed: int64(failed), LastFailure: lastFailure}
		s.setPython(PythonState{Requests: map[int]Requests{1: counts}})
	}
	newSocket := func(s *scene) string { return fmt.Sprintf("socket:[%d]", s.n) }
	for _, c := range []struct {
		name  string
		build func(s *scene)
		want  Activity
	}{
		{"a streamed reply", func(s *scene) { s.waits(inRecv, recvFrom("socket:[1]", s.n)) }, Working},
		{"a new connection each time", func(s *scene) { s.waits(inRecv, recvFrom(newSocket(s), 80)) }, Working},
		{"requests that time out", func(s *scene) {
			s.waits(inRecv, recvFrom(newSocket(s), 80))
			requests(s, 0, s.n, "TimeoutError")
		}, Idle},
		{"slow refusals on one connection", func(s *scene) {
			s.waits(inRecv, recvFrom("socket:[1]", s.n))
			requests(s, 0, (s.n+1)/2, "HTTP 503")
		}, Idle},
		{"a slow upload after one refusal", func(s *scene) {
			s.waits(inRecv, recvFrom("socket:[1]", s.n))
			requests(s, 0, 1, "HTTP 429")
		}, Working},
		{"requests with a sleep between them", func(s *scene) {
			s.waits(asleep, shortSleep)
			requests(s, s.n, 0, "")
		}, Working},
		{"refusals with a sleep between them", func(s *scene) {
			s.waits(asleep, shortSleep)
			requests(s, 3, s.n, "HTTP 400")
		}, Idle},
		{"a tracker's heartbeats", func(s *scene) {
			s.waits(asleep, shortSleep)
			s.addThread(blockedThread("beat@/site-packages/tracker.py", shortSleep))
			s.setPython(PythonState{Requests: map[int]Requests{2: {Succeeded: int64(s.n)}}})
		}, Idle},
		{"a pool whose worker is idle again", func(s *scene) {
			s.waits(onPythonLock, futex)
			s.addThread(blockedThread("_worker@/lib/python3/concurrent/futures/thread.py", futex))
			s.setPython(PythonState{Requests: map[int]Requests{2: {Succeeded: int64(s.n)}}})
		}, Working},
		{"a joined thread that queues behind its sibling", func(s *scene) {
			s.waits(onPythonLock, futex).Joins = 2
			s.addThread(blockedThread(inRecv, recvFrom("socket:[1]", 9)))
			s.addThread(blockedThread(inRecv, recvFrom("socket:[2]", s.n)))
		}, Working},
		{"a launcher that the rank has started", func(s *scene) {
			s.waits(asleep, stacks.Call{Name: "read", FD: 5, PeerPIDs: []int{100, 200}})
			s.addProcess(200, 100, "mpirun", blockedThread("main@mpirun", stacks.Call{Name: "wait"}))
			s.addProcess(201, 200, "solver", s.busyThread())
		}, Working},
		{"many short kernels in one call of a library", func(s *scene) {
			s.Processes[0].CUDA = true
			s.Processes[0].Threads[0] = thread("cudaStreamSynchronize@libcudart.so sync@libfit.so fit@libfit.so f@a.py")
			s.Processes[0].Threads[0].Frames[2].Locals = uint64(s.n)
			s.setPython(PythonState{Returns: new(int64(7))})
		}, Working},
		{"an evaluation on the thread that trains", func(s *scene) {
			s.waits(asleep, longSleep)
			s.addThread(s.busyThread())
			s.Trainers[100] = 2
		}, Working},
		{"exchanges with a database, with pauses", func(s *scene) {
			s.waits(asleep, shortSleep).Runnable = time.Duration(s.n)
			s.Processes[0].Usage.Connections = recvFrom("socket:[1]", s.n).Connections
		}, Working},
		{"a library's keep-alives beside a loop that polls", func(s *scene) {
			s.waits(asleep, shortSleep).Runnable = time.Duration(s.n)
			s.Processes[0].Usage.Connections = recvFrom("socket:[1]", s.n).Connections
			s.Processes[0].Usage.Connections[0].Watched = true
		}, Idle},
		{"refusals, each with an id of its own", func(s *scene) {
			s.waits(asleep, shortSleep).Frames[1].Locals = uint64(s.n)
			requests(s, 0, s.n, "HTTP 503 from judge:80")
		}, Idle},
		{"a monitor that outlives an exception", func(s *scene) {
			s.waits("_shutdown@threading.py", futex)
			s.setPython(PythonState{Error: "KeyError: 1"})
			s.Processes[0].Usage.Files = []stacks.OpenFile{{FD: 5, Path: "/samples", Offset: int64(s.n)}}
		}, Idle},
		{"a thread for each request", func(s *scene) {
			s.waits(onPythonLock, futex)
			s.setPython(PythonState{Requests: map[int]Requests{1000 + s.n: {Succeeded: 1}}})
		}, Working},
		{"an upload by a native library", func(s *scene) {
			s.waits(inRay, futex)
			s.Processes[0].Usage.Connections = recvFrom("socket:[1]", s.n<<20).Connections
		}, Working},
		{"a trickle of telemetry", func(s *scene) {
			s.waits(inRay, futex)
			s.Processes[0].Usage.Connections = recvFrom("socket:[1]", s.n<<10).Connections
		}, Idle},
		{"a stream on a Unix socket", func(s *scene) {
			call := stacks.Call{Name: "recv", FD: 5, Timeout: stacks.LongWait, HasUnknownPeer: true}
			s.waits(inRecv, call).Runnable = time.Duration(s.n)
		}, Working},
		{"a Unix socket that times out", func(s *scene) {
			call := stacks.Call{Name: "poll", FD: -1, Timeout: time.Second, HasUnknownPeer: true}
			s.waits(inRecv, call).Runnable = time.Duration(s.n)
		}, Idle},
		{"a walk", func(s *scene) { s.waits(asleep, stacks.Call{Name: "stat", Path: fmt.Sprint("/", s.n)}) }, Working},
		{"a loop over items", func(s *scene) { s.waits(asleep, shortSleep).Frames[1].Locals = uint64(s.n) }, Working},
		{"a loop over two", func(s *scene) { s.waits(asleep, shortSleep).Frames[1].Locals = uint64(1 + s.n%2) }, Idle},
		{"a file that only a bystander writes", func(s *scene) {
			s.waits(asleep, longSleep)
			writer := blockedThread("write@side.py", shortSleep)
			writer.Runnable = time.Duration(s.n)
			s.addThread(writer)
			s.Processes[0].Usage.Files = []stacks.OpenFile{{FD: 5, Path: "/metrics.csv", Offset: int64(s.n)}}
		}, Idle},
	} {
		if got := lastWork(c.build); got.Activity != c.want {
			t.Errorf("%s is %v (%s), want %v", c.name, got.Activity, got.Reason, c.want)
		}
	}
}

func TestWorkOnTheGPU(t *testing.T) {
	const query = "cudaEventQuery@libcudart.so.12 f@train.py"
	sameCall := func(int) *int64 { return new(int64(7)) }
	newCall := func(n int) *int64 { return new(int64(n)) }
	unknown := func(int) *int64 { return nil }
	for _, c := range []struct {
		name         string
		main         stacks.Thread
		returns      func(n int) *int64
		load, shared bool
		want         string
	}{
		{"small kernels", thread(inCUDA), newCall, false, false, "working"},
		{"a kernel that spins", thread(inCUDA), sameCall, false, false, "idle"},
		{"an endless loop over memory", thread(inCUDA), sameCall, true, false, "working in one call"},
		{"a busy GPU and no hook", thread(inCUDA), unknown, true, false, "working"},
		{"asking a GPU that hangs", thread(query), newCall, false, false, "idle"},
		{"a long sleep", blockedThread(asleep, longSleep), sameCall, true, false, "idle"},
		{"polling for the GPU", blockedThread(asleep, shortSleep), newCall, true, false, "working"},
		{"polling beside another user", blockedThread(asleep, shortSleep), newCall, true, true, "idle"},
		{"a deadlock beside another user", blockedThread(onPythonLock, futex), sameCall, true, true, "idle"},
	} {
		work := lastWork(func(s *scene) {
			s.Processes[0].CUDA = true
			s.Processes[0].Threads[0] = c.main
			s.setPython(PythonState{Returns: c.returns(s.n)})
			s.GPUShared = c.shared
			if c.load {
				s.GPUWork = "busy"
			}
		})
		got := work.Activity.String()
		if work.GPUBusyInSameCall {
			got += " in one call"
		}
		if got != c.want {
			t.Errorf("%s is %s (%s), want %s", c.name, got, work.Reason, c.want)
		}
	}
}

func TestWorkOfManyNodes(t *testing.T) {
	idle := Work{Activity: Idle, IdleRanks: []int{0}}
	asksOthers := Work{Activity: Idle, IdleRanks: []int{0}, WaitsForOtherNodes: true}
	hasServer := Work{Activity: Idle, Unawaited: "serves"}
	spins := Work{Activity: Working, Reason: "draws power", OnlyGPULoadOfWaiters: true}
	oneCall := Work{Activity: Working, Reason: "draws power", GPUBusyInSameCall: true}
	for _, c := range []struct {
		name string
		a, b Work
		want Activity
	}{
		{"a server that nobody asks", idle, hasServer, Idle},
		{"a server that another node may ask", asksOthers, hasServer, Working},
		{"a collective that waits for an idle rank", idle, spins, Idle},
		{"a collective that waits for nobody", Work{Activity: Idle}, spins, Working},
		{"one call beside a node that cannot tell", Work{}, oneCall, ActivityUnknown},
	} {
		got := joinWork([]NodeLook{{Answered: true, Work: c.a}, {Answered: true, Work: c.b}})
		if got.Activity != c.want {
			t.Errorf("%s is %v, want %v", c.name, got.Activity, c.want)
		}
	}
}
