package diagnose

import (
	"strings"
	"testing"
	"time"

	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// These are stacks of a job on Ray, in the form that thread takes.
const (
	rayCore       = "/site-packages/ray/_raylet.so"
	rayWorkerFile = "/site-packages/ray/_private/worker.py"
	inRayGet      = "@libc.so.6 ray::GetObjects@" + rayCore + " get@" + rayWorkerFile + " f@train.py"
	inRayMainLoop = "@libc.so.6 ray::RunTaskExecutionLoop@" + rayCore + " main_loop@" + rayWorkerFile
	inRayListener = "@libc.so.6 ray::Poll@" + rayCore + " print_logs@" + rayWorkerFile
	inRayTask     = "step@actor.py execute@/site-packages/ray/_private/function_manager.py"
	inDashboard   = "collect@/site-packages/psutil/linux.py <module>@/site-packages/ray/dashboard/dashboard.py"
)

const rayletPID = 201

// connectToRay makes the scene's rank a driver that waits in ray.get.
func (s *scene) connectToRay() {
	s.Processes[0].Python = "3.12"
	s.waits(inRayGet, futex)
	s.addThread(blockedThread(inRayListener, futex))
}

// startRay is connectToRay for a driver that has started its own cluster.
func (s *scene) startRay() {
	s.connectToRay()
	s.addProcess(200, 100, "gcs_server", thread("main@gcs_server"))
	s.addProcess(rayletPID, 100, "raylet", thread("main@raylet"))
}

// addRayWorker adds a worker whose main thread has the stack. The other threads follow that thread.
func (s *scene) addRayWorker(pid, rank int, stack string, others ...stacks.Thread) {
	s.addProcess(pid, rayletPID, "ray::Trainer.co", blockedThread(stack, futex))
	worker := &s.Processes[len(s.Processes)-1]
	worker.Rank = rank
	worker.Threads = append(worker.Threads, others...)
}

func rayJob(build func(s *scene)) Sample {
	s := newScene(1)
	s.startRay()
	build(s)
	return s.Sample
}

func TestStallsOnRay(t *testing.T) {
	const none = launcher.NoRank
	const inTrainingThread = " _run_target@/site-packages/ray/train/thread_runner.py"
	checkStalls(t, []stallCase{
		{
			"an actor that waits for another", rayJob(func(s *scene) {
				s.addRayWorker(300, none, inRayMainLoop)
				s.addRayWorker(301, none, inRayGet)
				s.addRayWorker(302, none, inRayTask)
			}),
			"rank-stuck [0]: rank 0 is stuck; it is in f (train.py), and waits for Ray worker 302 (Trainer) in step",
		},
		{
			"ranks that train on a second thread", rayJob(func(s *scene) {
				s.addRayWorker(300, 0, inRayMainLoop, thread(allreduce+inTrainingThread))
				s.addRayWorker(301, 1, inRayMainLoop, thread(asleep+inTrainingThread))
			}),
			"rank-stuck [1]: rank 1 never joined MPI_Allreduce; it is in load (data.py)",
		},
		{
			"a rank that has got no task", rayJob(func(s *scene) {
				s.addRayWorker(300, 0, allreduce)
				s.addRayWorker(301, 1, inRayMainLoop)
			}),
			"rank-stuck [1]: rank 1 never joined MPI_Allreduce; it waits for its next task from Ray",
		},
		{
			"ranks that all wait for the driver", rayJob(func(s *scene) {
				s.waits(asleep, longSleep)
				s.addRayWorker(300, 0, inRayMainLoop)
				s.addRayWorker(301, 1, inRayMainLoop)
			}),
			"unknown []: no rank has a task from Ray; the driver is in load (data.py)",
		},
		{
			"a service that was taken for a rank", rayJob(func(s *scene) {
				s.addProcess(400, 1, "python", thread(inDashboard))
				s.Processes[3].Python = "3.12"
				s.Processes[3].Rank = 1
			}),
			"rank-stuck [0]: rank 0 is stuck",
		},
		{
			"nodes that outlast the driver", rayJob(func(s *scene) {
				s.Processes = s.Processes[1:]
				s.RankExits = []RankExit{{Rank: 0, PID: 100}}
			}),
			"exit-hang [] no-retry: all ranks have ended",
		},
		{
			"a dead rank, which Ray may replace", rayJob(func(s *scene) {
				s.addRayWorker(300, 0, allreduce)
				s.RankExits = []RankExit{{Rank: 1, PID: 301, Sudden: true, IsRayWorker: true}}
			}),
			"rank-died [1]: rank 1",
		},
	})
}

func TestWorkersOutOfSightMayBeWorking(t *testing.T) {
	for name, c := range map[string]struct {
		build                 func(s *scene)
		wantUnseen, isOutside bool
	}{
		"its own cluster":        {build: (*scene).startRay},
		"no Ray":                 {build: func(s *scene) { s.waits(asleep, longSleep) }},
		"someone else's cluster": {build: (*scene).connectToRay, wantUnseen: true, isOutside: true},
		"a driver that sleeps": {
			build: func(s *scene) {
				s.connectToRay()
				s.waits(asleep, longSleep)
			},
			wantUnseen: true,
			isOutside:  true,
		},
		"a head that another node has joined": {
			build: func(s *scene) {
				s.startRay()
				s.Processes[1].Usage.Connections = []stacks.Connection{{Peer: "192.0.2.7:80"}}
			},
			wantUnseen: true,
		},
	} {
		s := newScene(1)
		c.build(s)
		if got := NewRules().Stall(s.Sample).WaitsForUnseenRanks; got != c.wantUnseen {
			t.Errorf("%s: the job may wait for unseen workers: %v", name, got)
		}
		if got := UsesOutsideRayCluster(s.Processes); got != c.isOutside {
			t.Errorf("%s: the cluster is outside the job: %v", name, got)
		}
	}
}

func TestOnlyRaysTasksAreWork(t *testing.T) {
	busy := func(s *scene, stack string) stacks.Thread {
		t := thread(stack)
		t.Runnable = time.Duration(s.n) * time.Second
		return t
	}
	addBusyTask := func(s *scene) { s.addProcess(300, rayletPID, "ray::Trainer", busy(s, inRayTask)) }
	// The task wakes between any two looks, and its worker exchanges data with one process.
	addSleepingTask := func(s *scene, peerPID, bytes int) {
		main := blockedThread("nap@actor.py ray::ExecuteTask@"+rayCore, shortSleep)
		main.Runnable = time.Duration(s.n)
		s.addProcess(300, rayletPID, "ray::nap", main)
		s.Processes[3].Usage.Connections = []stacks.Connection{{PeerPID: peerPID, Bytes: uint64(s.n * bytes)}}
	}
	for name, c := range map[string]struct {
		build func(s *scene)
		want  Activity
	}{
		"a task":                 {addBusyTask, Working},
		"many tasks that sleep":  {func(s *scene) { addSleepingTask(s, 100, 900) }, Working},
		"one task that polls":    {func(s *scene) { addSleepingTask(s, 100, 34) }, Idle},
		"the same, with metrics": {func(s *scene) { addSleepingTask(s, rayletPID, 900) }, Idle},
		"a task, while the driver sleeps": {
			func(s *scene) {
				s.waits(asleep, longSleep)
				addBusyTask(s)
			},
			Working,
		},
		"an idle worker on a crowded node": {
			func(s *scene) { s.addProcess(300, rayletPID, "ray::IDLE", busy(s, inRayMainLoop)) },
			Idle,
		},
		"the dashboard": {func(s *scene) { s.addProcess(300, 100, "python", busy(s, inDashboard)) }, Idle},
		"the dashboard, with a stack that is cut short": {
			func(s *scene) {
				main := busy(s, inDashboard)
				if s.n > 1 {
					main.Frames = main.Frames[:1]
				}
				s.addProcess(300, 100, "python", main)
			},
			Idle,
		},
		"the installation of a runtime environment": {
			func(s *scene) {
				s.addProcess(300, rayletPID, "ray::RuntimeEnv", thread("select@/lib/python3/selectors.py"))
				s.addProcess(301, 300, "pip", busy(s, "main@/site-packages/pip/main.py"))
			},
			Working,
		},
	} {
		work := lastWork(func(s *scene) {
			s.startRay()
			c.build(s)
		})
		if work.Activity != c.want {
			t.Errorf("%s: got %+v, want %v", name, work, c.want)
		}
	}
}

func TestEssentialsKeepTheTaskOfARayWorker(t *testing.T) {
	sample := rayJob(func(s *scene) { s.addRayWorker(300, launcher.NoRank, inRayMainLoop, thread(inRayTask)) })
	rules := NewRules()
	whole := describe(rules.Stall(sample))
	reduced := describe(rules.Stall(rules.Essentials(sample)))
	if reduced != whole || !strings.Contains(whole, "actor.py") {
		t.Errorf("the whole sample gives %q, and the reduced one %q", whole, reduced)
	}
}

func TestCrashesOnRay(t *testing.T) {
	const died = "ActorDiedError: The actor died unexpectedly before finishing this task."
	carried := func(rank, pid int, text string) ErrorLine {
		worker := launcher.RayWorker{Name: "Trainer", PID: pid}
		return ErrorLine{Rank: rank, Text: text, Kind: joblog.Uncaught, RayWorker: worker}
	}
	// Ray kills all workers when the driver ends.
	exits := []RankExit{
		{Rank: 1, PID: 301, Sudden: true, IsRayWorker: true},
		{Rank: 0, PID: 300, Sudden: true, IsRayWorker: true},
	}
	for _, c := range []struct {
		name   string
		exits  []RankExit
		errors []ErrorLine
		want   string
	}{
		{
			"an actor that is no rank", nil, []ErrorLine{carried(-1, 300, "KeyError: 1")},
			"crash []: Ray worker 300 (Trainer) failed with KeyError: 1",
		},
		{"a rank by its pid", exits, []ErrorLine{carried(-1, 300, "KeyError: 1")}, "crash [0]: rank 0 failed with"},
		{"a killed rank", exits, []ErrorLine{carried(0, 0, lostPeer), carried(1, 301, died)}, "rank-died [1]"},
		{"only a victim is heard", exits, []ErrorLine{carried(-1, 300, lostPeer)}, "rank-died [1]"},
		{
			"the driver's own error", exits, []ErrorLine{{Rank: -1, Text: "KeyError: 1", Kind: joblog.Uncaught}},
			"crash []: the job ended with exit code 1: KeyError: 1",
		},
	} {
		sample := Sample{RankExits: c.exits, Errors: c.errors}
		got := strings.Replace(describe(NewRules().Crash(sample, "exit code 1")), " transient", "", 1)
		if !strings.HasPrefix(got, c.want) {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}
}
