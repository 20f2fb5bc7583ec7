package diagnose

import (
	"strings"
	"testing"
)

const watchdogFired = "[PG ID 0 Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"

// afterTimeout is the exit of a job whose ranks 0 and 2 were aborted by their watchdogs, and whose rank 1 was then
// ended by the launcher.
func afterTimeout() Sample {
	return Sample{
		RankExits: []RankExit{
			{Rank: 0, PID: 100, Status: "SIGABRT"}, {Rank: 2, PID: 102, Status: "SIGABRT"},
			{Rank: 1, PID: 101, Status: "SIGTERM"},
		},
		Errors: []ErrorLine{{Rank: 0, Text: watchdogFired}, {Rank: 2, Text: watchdogFired}},
	}
}

func TestTimeoutIsExplainedByTheEarlierLooks(t *testing.T) {
	rules := NewRules()
	look := func(sample Sample, work Work) Judgement { return Judgement{Diagnosis: rules.Stall(sample), Work: work} }
	late := job(inCUDA, asleep, inCUDA).withPending(operation("all_reduce", "0", 7, 0, 1, 2), 0, 2)
	idle := look(late, Work{Activity: Idle, IdleRanks: []int{1}})
	working := look(late, Work{Activity: Working, WorkingRank: &WorkingRank{Rank: 1}})
	arriving := look(late, Work{Activity: Working, WorkingRank: &WorkingRank{Rank: 0}})
	aborts := job(aborting, asleep, aborting).with(func(e *Sample) { e.Errors = afterTimeout().Errors })
	abortingLook := look(aborts, Work{})
	ownError := afterTimeout()
	ownError.RankExits = append([]RankExit{{Rank: 3, PID: 103, Error: "KeyError: 1"}}, ownError.RankExits...)
	segfault := afterTimeout()
	segfault.RankExits = append([]RankExit{{Rank: 3, PID: 103, Status: "SIGSEGV"}}, segfault.RankExits...)

	for _, c := range []struct {
		name  string
		looks []Judgement
		exit  Sample
		want  string
	}{
		{
			"a rank that was stuck", []Judgement{idle, abortingLook}, afterTimeout(),
			"rank-stuck [1] transient: rank 1 never joined all_reduce #7; it is in load (data.py); " +
				"the collective timeout of ranks 0,2 then fired",
		},
		{
			"a rank that was slow", []Judgement{working, idle, abortingLook}, afterTimeout(),
			"rank-stuck [1] transient: rank 1 was healthy but slow, and still at work when the collective timeout " +
				"of ranks 0,2 fired; it is in load (data.py); run stepwatch with --extend-timeouts",
		},
		{
			"a slow rank beside one that has just come to its wait", []Judgement{arriving}, afterTimeout(),
			"rank-stuck [1] transient: rank 1 was healthy but slow",
		},
		{
			"a rank that had stopped working", []Judgement{working, idle, idle, idle}, afterTimeout(),
			"rank-stuck [1] transient: rank 1 never joined",
		},
		{"no look", nil, afterTimeout(), "rank-stuck [1] transient: ranks 0,2 timed out in a collective; rank 1 did"},
		{"a segfault before the timeout", nil, segfault, "rank-died [3]: rank 3 died with SIGSEGV"},
		{"an error before the timeout", []Judgement{idle}, ownError, "crash [3]: rank 3 failed with KeyError"},
	} {
		var memory StallMemory
		for _, judgement := range c.looks {
			if revised := memory.ReviseLook(judgement).Diagnosis; revised.Cause != RankStuck {
				t.Errorf("%s: a look says %s", c.name, describe(revised))
			}
		}
		got := describe(memory.ReviseExit(rules.Crash(c.exit, "exit code 1")).Diagnosis)
		if !strings.HasPrefix(got, c.want) {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}
}

func TestDumpAfterTheDeathOfAPeerIsNoTimeout(t *testing.T) {
	sample := Sample{
		RankExits: []RankExit{{Rank: 1, PID: 101, Status: "SIGKILL"}, {Rank: 0, PID: 100, Status: "SIGTERM"}},
		Errors: []ErrorLine{
			{Rank: 0, Text: "raised the following async exception: NCCL error: remote process exited"},
			{Rank: 0, Text: "Received a dump signal due to a collective timeout from this local rank"},
		},
	}
	if d := NewRules().Crash(sample, "exit code 1"); d.TimedOut != nil || d.Cause != RankDied {
		t.Errorf("the cause is %s, with the timeouts %+v", d.Cause, d.TimedOut)
	}
}
