package supervisor

import (
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// holdsItsRate trains for long enough to have a usual rate under the timeout of newSlowdownFixture.
func holdsItsRate(j *fakeJob) { j.train(100) }

func slowsDown(j *fakeJob) { j.trainAtPace(45, 4*time.Second) }

func newSlowdownFixture(t *testing.T, scripts ...script) *fixture {
	f := newFixture(t, scripts...)
	f.config.Machine.Timeout = 30 * time.Second
	return f
}

func TestEverySlowdownIsRecordedAndOnlyTheFirstIsWarnedOf(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newSlowdownFixture(t, func(j *fakeJob) {
			holdsItsRate(j)
			slowsDown(j)
			holdsItsRate(j)
			j.fail("RuntimeError: on purpose")
		}, func(j *fakeJob) {
			slowsDown(j)
			j.exit(0)
		})
		f.lead(0)
		f.wantPrinted("warning: the job has slowed down from 1 to 4 seconds per step; " +
			"the other ranks wait for rank 1; the extra time goes to load (train.py:10) (100% of ")
		if count := strings.Count(f.printed, "slowed down"); count != 1 {
			t.Errorf("the run has warned %d times", count)
		}

		first, second := f.record.Attempts[0].Slowdowns, f.record.Attempts[1].Slowdowns
		if len(first) != 1 || len(second) != 1 || !second[0].Ended.IsZero() {
			t.Fatalf("the slowdowns are %+v and %+v", first, second)
		}
		got := first[0]
		startsOnTime := (got.Started.Sub(f.record.Started) - 100*time.Second).Abs() < 15*time.Second
		endsOnTime := (got.Ended.Sub(f.record.Started) - 280*time.Second).Abs() < 15*time.Second
		if !startsOnTime || !endsOnTime || *got.Rank != 1 || got.Node != "gpu-17" || math.Abs(got.Rate-0.25) > 0.01 {
			t.Errorf("the slowdown is %+v", got)
		}
	})
}

func TestTheStacksOfASteadyJobAreNeverRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newSlowdownFixture(t, func(j *fakeJob) {
			j.train(600)
			j.exit(0)
		})
		f.lead(0)
		if snapshots := f.nodes.current.snapshots; snapshots > 1 || f.printed != "" {
			t.Errorf("the stacks were read %d times, and the run has printed %q", snapshots, f.printed)
		}
	})
}

func TestAHangWhileASlowdownIsSampledIsEndedOnTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newSlowdownFixture(t, func(j *fakeJob) {
			holdsItsRate(j)
			j.trainAtPace(25, 4*time.Second)
		}, finishes)
		f.lead(0)
		f.wantReplays(
			"incident-0001: rank-stuck, rank 1, trigger idle, action restart",
			"pause-0001: no incident",
			"end: no incident, exit code 0",
		)
		if quiet := f.record.Incidents[0].QuietSeconds; quiet < 30 || quiet > 32 {
			t.Errorf("the hang was ended after %g s", quiet)
		}
		if strings.Contains(f.printed, "slowed down") {
			t.Errorf("the run has printed %s", f.printed)
		}
	})
}

func TestRatesAreWrittenInTheUnitOfTheSlowOne(t *testing.T) {
	got := describeRates(2310.4, 9.96) + "\n" + describeRates(4, 1.0/150)
	const want = "the job has slowed down from 2310 to 10 steps per second\n" +
		"the job has slowed down from 0.25 to 150 seconds per step"
	if got != want {
		t.Errorf("got\n%s", got)
	}
}
