package node

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/supervisor/heartbeat"
)

func TestCensusRemembersTheJobAfterItsRanksHaveGone(t *testing.T) {
	const torchrun = "1 0 pt_elastic WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 TORCHELASTIC_MAX_RESTARTS=1"
	c := newCensus(0)
	takeCensus(c, torchrun, "2 1 python RANK=0", "3 1 python RANK=1")
	takeCensus(c, torchrun)
	world, local := c.sizes()
	if world != 4 || local != 2 || c.ranksSeen() != 2 {
		t.Errorf("the sizes are %d and %d, and %d ranks were seen", world, local, c.ranksSeen())
	}
	if !c.launcherReplacesRanks() {
		t.Error("torchrun has no restart left before its first")
	}
	takeCensus(c, torchrun, "4 1 python RANK=0 TORCHELASTIC_RESTART_COUNT=1")
	if c.generation() != 1 || c.launcherReplacesRanks() {
		t.Errorf("the generation is %d, and a restart is left: %v", c.generation(), c.launcherReplacesRanks())
	}
}

func TestExitsOfRanksThatNeverConnected(t *testing.T) {
	c := newCensus(0)
	takeCensus(c, "1 0 mpirun", "2 1 a PMI_RANK=0", "3 1 a PMI_RANK=1", "4 1 a PMI_RANK=2")
	now := time.Unix(100, 0)
	remaining := []proc.Process{
		{PID: 2, State: "Z", Threads: 1, Status: syscall.WaitStatus(syscall.SIGSEGV)},
		{PID: 3, State: "S", Threads: 1},
	}
	want := []diagnose.RankExit{{Rank: 0, PID: 2, Status: "SIGSEGV", Time: now}, {Rank: 2, PID: 4, Time: now}}
	if got := c.rankExits(nil, remaining, now); !slices.Equal(got, want) {
		t.Errorf("the exits are %+v", got)
	}
}

func TestExitsOfClients(t *testing.T) {
	closed := func(pid, rank int, second int64) heartbeat.Client {
		endedAt := time.Unix(second, 0)
		return heartbeat.Client{PID: pid, Rank: rank, Closed: true, PromisedExitReport: true, EndedAt: endedAt}
	}
	suddenExit := func(pid, rank int, second int64) diagnose.RankExit {
		return diagnose.RankExit{PID: pid, Rank: rank, Sudden: true, Time: time.Unix(second, 0)}
	}
	raised := closed(2, 0, 1)
	raised.ExitReport = "error"
	raised.Error = "ValueError"
	worker := closed(3, 0, 1)
	worker.RankInherited = true
	alive := heartbeat.Client{PID: 4, Rank: 0, PromisedExitReport: true, Ancestors: []int{1}}

	type clients = []heartbeat.Client
	type exits = []diagnose.RankExit
	for _, test := range []struct {
		name    string
		clients clients
		want    exits
	}{
		{"by time", clients{closed(2, 0, 9), closed(3, 1, 5)}, exits{suddenExit(3, 1, 5), suddenExit(2, 0, 9)}},
		{"an exception", clients{raised}, exits{{PID: 2, Error: "ValueError", Time: raised.EndedAt}}},
		{"a loader worker", clients{worker}, nil},
		{"a rank that was replaced", clients{closed(2, 0, 1), alive}, nil},
		{"a launcher with the scheduler's rank", clients{closed(1, 3, 1), alive}, nil},
		{"a helper of a job with ranks", clients{closed(5, launcher.NoRank, 1), alive}, nil},
		{"a job without ranks", clients{closed(5, launcher.NoRank, 1)}, exits{suddenExit(5, 7, 1)}},
		{"a client that promised no report", clients{{PID: 2, Closed: true}}, nil},
	} {
		if got := newCensus(7).rankExits(test.clients, nil, time.Time{}); !slices.Equal(got, test.want) {
			t.Errorf("%s: the exits are %+v, want %+v", test.name, got, test.want)
		}
	}
}

func TestExitsOfRayWorkers(t *testing.T) {
	c := newCensus(0)
	takeCensus(c, "1 0 python SLURM_PROCID=0", "2 1 raylet")
	// The driver and the actor have their rank only from Slurm.
	driver := heartbeat.Client{PID: 1, Closed: true, PromisedExitReport: true, ExitReport: "error"}
	actor := heartbeat.Client{PID: 3, Closed: true, PromisedExitReport: true, Ancestors: []int{2, 1}}
	want := []diagnose.RankExit{{PID: 1}}
	if got := c.rankExits([]heartbeat.Client{driver, actor}, nil, time.Time{}); !slices.Equal(got, want) {
		t.Errorf("with an actor that is no rank, the exits are %+v", got)
	}
	actor.RankDeclared = true
	want = []diagnose.RankExit{{PID: 3, Sudden: true, IsRayWorker: true}}
	if got := c.rankExits([]heartbeat.Client{actor, driver}, nil, time.Time{}); !slices.Equal(got, want) {
		t.Errorf("with an actor that is a rank, the exits are %+v", got)
	}
}

func TestAnAgentsDescendantsAreLeftToTheAgent(t *testing.T) {
	all := []proc.Process{
		{PID: 1, Name: "mpirun"},
		{PID: 2, Parent: 1, Name: agentName},
		{PID: 3, Parent: 2},
		{PID: 4, Parent: 3},
		{PID: 5, Parent: 1},
	}
	var pids []int
	for _, p := range withoutAgentsDescendants(all) {
		pids = append(pids, p.PID)
	}
	if !slices.Equal(pids, []int{1, 2, 5}) {
		t.Errorf("the processes are %v", pids)
	}
}
