package supervisor

import (
	"math"
	"slices"
	"testing"
	"time"

	"stepwatch/internal/optional"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

func TestTheStepRateFallsOnceAStepIsOverdue(t *testing.T) {
	start := time.Unix(1000, 0)
	at := func(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }
	var meter rateMeter
	for second := range 5 {
		meter.progressAt = at(second)
		meter.addStep(int64(10*second), at(second))
	}
	for seconds, want := range map[int]float64{4: 10, 8: 40 / 7.9} {
		if step, rate := meter.read(at(seconds)); *step != 40 || math.Abs(rate-want) > 1e-9 {
			t.Errorf("after %d s the step is %d and the rate %v, want %v", seconds, *step, rate, want)
		}
	}

	meter.addStep(0, at(9))
	if step, rate := meter.read(at(9)); *step != 0 || rate != 0 {
		t.Errorf("a counter that has begun again has step %d and rate %v", *step, rate)
	}
}

func TestRanksThatLagComeFirst(t *testing.T) {
	ranks := []record.RankStatus{
		{Rank: 0, Step: new(int64(9)), QuietSeconds: 1.5},
		{Rank: 1, Step: new(int64(8)), QuietSeconds: 0.1},
		{Rank: 2, Step: new(int64(9)), QuietSeconds: 30},
		{Rank: 3},
	}
	slices.SortFunc(ranks, laggingFirst)
	var order []int
	for _, rank := range ranks {
		order = append(order, rank.Rank)
	}
	if !slices.Equal(order, []int{2, 3, 1, 0}) {
		t.Errorf("the order is %v", order)
	}
}

func TestPrintedStepAfterARelaunchIsNotTheFirstStepOfTheNewRanks(t *testing.T) {
	beat := func(step int64) machine.Progressed {
		return machine.Progressed{Kind: machine.ProgressStep, Step: step, RankStep: optional.FromPointer(&step)}
	}
	tracker := progressTracker{ranks: map[int]*rateMeter{}}
	tracker.add(beat(5000), time.Unix(1, 0))
	tracker.noteRelaunch()
	tracker.add(machine.Progressed{Kind: machine.ProgressStep, Step: 5000}, time.Unix(2, 0))
	tracker.add(beat(3001), time.Unix(3, 0))
	if got := tracker.firstStepSinceLaunchAt.Unix(); got != 3 {
		t.Errorf("the new ranks have made their first step at second %d, want 3", got)
	}
}
