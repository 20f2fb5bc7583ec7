package diagnose

import (
	"syscall"
	"testing"

	"stepwatch/probes/stacks"
)

func TestSummarySaysWhatToFix(t *testing.T) {
	stuck := func(build func(s *scene)) Sample {
		s := newScene(1)
		build(s)
		return s.Sample
	}
	const subject = "rank-stuck [0]: rank 0 is stuck; it is in "
	died := BackgroundFailure{Subject: "thread writer", Error: "KeyError: 'a'", Location: "write (log.py:3)"}
	checkStalls(t, []stallCase{
		{
			"a silent server", stuck(func(s *scene) { s.waits(inRecv, recvFrom("socket:[1]", 9)) }),
			subject + "fetch (train.py); nothing has arrived from 192.0.2.7:80 for 1m0s",
		},
		{
			"a refused request", stuck(func(s *scene) {
				s.waits(asleep, shortSleep)
				s.setPython(PythonState{Requests: map[int]Requests{1: {LastFailure: "HTTP 400 from judge:80"}}})
			}),
			subject + "load (data.py); its last request failed with HTTP 400 from judge:80",
		},
		{
			"a thread that has died", stuck(func(s *scene) {
				s.waits(onPythonLock, futex)
				s.setPython(PythonState{Failures: []BackgroundFailure{died}})
			}),
			subject + "f (train.py); its thread writer ended with KeyError: 'a' in write (log.py:3)",
		},
		{
			"a thread that has died, with no hook", stuck(func(s *scene) {
				s.waits(onPythonLock, futex)
				s.Errors = []ErrorLine{{Rank: -1, Text: "Exception in thread w:"}, {Rank: -1, Text: "KeyError: 'a'"}}
			}),
			subject + "f (train.py); the job's thread w ended with KeyError: 'a'",
		},
		{
			"a child that was killed", stuck(func(s *scene) {
				s.waits(onPythonLock, futex)
				s.addProcess(200, 100, "python", stacks.Thread{})
				s.Processes[1].State = stateZombie
				s.Processes[1].ExitStatus = syscall.WaitStatus(syscall.SIGKILL)
			}),
			subject + "f (train.py); its child 200 (python) ended with SIGKILL",
		},
		{
			"a thread that waits for a server", stuck(func(s *scene) {
				s.waits(onPythonLock, futex)
				s.addThread(blockedThread(inRecv, recvFrom("socket:[1]", 9)))
			}),
			subject + "f (train.py), and waits for a thread in fetch (train.py); nothing has arrived from",
		},
		{
			"a child", stuck(func(s *scene) {
				s.waits(asleep, stacks.Call{Name: "wait", Child: 201})
				s.addProcess(200, 100, "tensorboard", thread("main@tensorboard"))
				s.addProcess(201, 100, "ffmpeg", thread("write@libc.so.6"))
			}),
			subject + "load (data.py), and waits for child 201 (ffmpeg)",
		},
		{
			"an actor among Ray's daemons", stuck(func(s *scene) {
				s.startRay()
				s.addProcess(300, rayletPID, "ray::Actor", thread("step@actor.py"))
			}),
			subject + "f (train.py), and waits for Ray worker 300 (Actor) in step (actor.py)",
		},
		{
			"a named pipe", stuck(func(s *scene) {
				s.waits(asleep, stacks.Call{Name: "open", Path: "/tmp/fifo"}).Wchan = "wait_for_partner"
			}),
			subject + "load (data.py)",
		},
	})
}

func TestHangAtExitNamesTheRankThatIsLeft(t *testing.T) {
	const joiningThreads = "_shutdown@threading.py"
	othersHaveGone := func(e *Sample) { e.RankExits = []RankExit{{Rank: 1, PID: 9, Status: statusSuccess}} }
	checkStalls(t, []stallCase{
		{"the others have gone", job(joiningThreads).with(othersHaveGone), "exit-hang [0] no-retry: rank 0 has"},
		{"the others wait for it", job(finalizing, joiningThreads), "exit-hang [1] no-retry: rank 1 has"},
		{"all are left", job(joiningThreads, joiningThreads), "exit-hang [] no-retry: ranks 0-1 have"},
	})
}

func TestRanksThatPollAreVictimsOfOneThatIsBlocked(t *testing.T) {
	e := job(asleep, asleep, asleep)
	for i, call := range []stacks.Call{shortSleep, longSleep, shortSleep} {
		e.Processes[i].Threads[0].Call = &call
	}
	checkStalls(t, []stallCase{{"files", e, "rank-stuck [1]: rank 1 is stuck"}})
}
