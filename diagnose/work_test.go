package diagnose

import (
	"slices"
	"testing"
	"time"

	"stepwatch/probes/stacks"
)

func TestWork(t *testing.T) {
	burn := func(frames string, value func(n, i int) int) func(*stacks.Process, int) {
		return func(p *stacks.Process, n int) {
			p.Threads[0] = thread(frames)
			p.Threads[0].State, p.Threads[0].Runnable = "R", time.Duration(n)*time.Second
			for i := range 6 {
				p.Threads[0].Samples = append(p.Threads[0].Samples, []uint64{uint64(value(n, i))})
			}
		}
	}
	fresh, few := func(n, i int) int { return 6*n + i }, func(_, i int) int { return i }
	file := func(path string) func(*stacks.Process, int) {
		return func(p *stacks.Process, n int) {
			p.Usage.Files = []stacks.OpenFile{{FD: 5, Path: path, Offset: int64(n)}}
		}
	}
	for _, c := range []struct {
		name   string
		sample func(p *stacks.Process, n int)
		want   Activity
	}{
		{"asleep", func(*stacks.Process, int) {}, Idle},
		{"computing", burn("f@train.py", fresh), Working},
		{"spinning", burn("f@train.py", few), Idle},
		{"spinning in CUDA", burn(inCUDA, fresh), Idle},
		{"compiling in CUDA", burn("@libnvidia-ptxjitcompiler.so.1 cuModuleLoadData@libcuda.so.1", fresh), Working},
		{"going round two places", func(p *stacks.Process, n int) { p.Threads[0].Frames[1].Line = n % 2 }, Idle},
		{"going on to new places", func(p *stacks.Process, n int) { p.Threads[0].Frames[1].Line = n }, Working},
		{"a new sleep each time", func(p *stacks.Process, n int) { p.PID += n }, Idle},
		{"a checkpoint", file("/scratch/model.pt"), Working},
		{"a checkpoint among the logs", file("/scratch/logs/run1/model.ckpt"), Working},
		{"a log", file("/scratch/train.log"), Idle},
		{"a log of RETURNN", file("/scratch/log/returnn.log.1"), Idle},
		{"many small files", func(p *stacks.Process, n int) { p.Usage.Read = uint64(n) << 20 }, Working},
		{"compilers", func(p *stacks.Process, n int) { p.Usage.ChildCPU = time.Duration(n) * time.Second }, Working},
		{"stopped", func(p *stacks.Process, _ int) { p.State = "T" }, Suspended},
	} {
		tracker := NewRules().NewWorkTracker()
		var got Work
		for n := 1; n <= 4; n++ {
			e := job(asleep)
			e.Time = time.Unix(int64(n), 0)
			c.sample(&e.Processes[0], n)
			got = tracker.Observe(e)
		}
		if got.Activity != c.want {
			t.Errorf("%s is %v (%s), want %v", c.name, got.Activity, got.Reason, c.want)
		}
	}
}

func TestPace(t *testing.T) {
	for name, c := range map[string]struct {
		behind func(n, rank int) bool
		slow   bool
	}{
		"rank 2 half of the time": {func(n, rank int) bool { return rank == 2 && n%2 == 0 }, true},
		"each in turn":            {func(n, rank int) bool { return rank == n%4 }, false},
		"rank 2 now and then":     {func(n, rank int) bool { return rank == 2 && n%10 == 0 }, false},
		"rank 2 by a fixed count": {func(_, rank int) bool { return rank == 2 }, false},
	} {
		var pace Pace
		for n := range PaceSamples {
			insights := map[int]PythonState{}
			for rank := range 3 {
				insights[rank] = PythonState{Joined: map[string]int64{defaultGroup: int64(5 * n)}}
				if c.behind(n, rank) {
					insights[rank].Joined[defaultGroup]--
				}
			}
			if rank, share, done := pace.Sample(insights); done != (n == PaceSamples-1) || done && (rank == 2 && share == 0.5) != c.slow || share != 0 && !c.slow {
				t.Errorf("%s: sample %d gives rank %d, share %v, done %v", name, n, rank, share, done)
			}
		}
	}
}

func TestLongWaitNeverTurnsIntoWork(t *testing.T) {
	tracker := NewRules().NewWorkTracker()
	for n := range 1000 {
		e := job(allreduce)
		e.Time, e.Processes[0].Threads[0].Runnable = time.Unix(int64(n), 0), time.Duration(n)*time.Second
		clock := make([]uint64, 100)
		for i := range clock {
			clock[i] = uint64(100*n + i)
		}
		e.Processes[0].Threads[0].Samples = [][]uint64{clock}
		if got := tracker.Observe(e); got.Activity == Working {
			t.Fatalf("sample %d: %s", n, got.Reason)
		}
	}
}

func TestRankThatWaitsForAnotherIsNotIdle(t *testing.T) {
	tracker := NewRules().NewWorkTracker()
	tracker.Observe(job(allreduce, asleep))
	if got := tracker.Observe(job(allreduce, asleep)).IdleRanks; !slices.Equal(got, []int{1}) {
		t.Errorf("the idle ranks are %v", got)
	}
}
