package slowdown

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"
)

var seeds = flag.Uint64("seeds", 12, "the number of random jobs for each property")

// habits are how a random job trains. They stay the same for the whole run.
type habits struct {
	stepTime time.Duration
	// spread is as in logNormal.
	spread float64
	// stepsPerReport is more than 1 for a job that reports only some of its steps.
	stepsPerReport int
	// After each stepsPerPause steps the job pauses for about pauseTime, in one of the ways of pause.
	stepsPerPause int
	pauseTime     time.Duration
	pauseKind     int
	hasHook       bool

	steps int
}

func randomHabits(j *job) *habits {
	h := &habits{
		stepTime:       j.anyScale(20*time.Millisecond, 30*second),
		spread:         j.random.Float64() * 0.8,
		stepsPerReport: 1,
		pauseTime:      j.anyScale(second, 20*minute),
		pauseKind:      j.random.IntN(3),
		hasHook:        j.random.IntN(2) == 0,
	}
	h.stepsPerPause = 1 + int(j.anyScale(5*second, hour)/h.stepTime)
	if !h.hasHook && h.stepTime < second {
		h.stepsPerReport = 1 + j.random.IntN(50)
	}
	j.hasHook = h.hasHook
	return h
}

// train trains for at least an hour and some reports. slowness multiplies the time of the steps and of rollouts.
func (h *habits) train(j *job, reports int, slowness float64) {
	end := j.now + hour
	for last := h.steps + reports*h.stepsPerReport; j.now < end || h.steps < last; {
		h.steps++
		compute := j.logNormal(h.stepTime, h.spread)
		j.spend(scaled(compute, slowness-1), "read_batch")
		j.loadBatch()
		j.spend(compute, "forward")
		if h.steps%h.stepsPerReport == 0 {
			j.countSteps(int64(h.stepsPerReport))
		}
		if h.steps%h.stepsPerPause == 0 {
			h.pause(j, slowness)
		}
	}
}

func (h *habits) pause(j *job, slowness float64) {
	duration := j.logNormal(h.pauseTime, 0.2)
	switch h.pauseKind {
	case 0:
		j.evaluate(duration, unnamed)
	case 1:
		j.save(duration, unnamed)
	default:
		j.spend(scaled(duration, slowness-1), "read_batch")
		j.spend(duration, "generate_rollouts")
	}
}

func forRandomJobs(t *testing.T, check func(j *job, h *habits) (problem string)) {
	t.Helper()
	t.Parallel()
	for seed := range *seeds {
		j := newJob(seed)
		h := randomHabits(j)
		if problem := check(j, h); problem != "" {
			t.Errorf("seed %d, %+v: %s", seed, *h, problem)
		}
	}
}

func TestAJobThatKeepsItsHabitsNeverSlowsDown(t *testing.T) {
	forRandomJobs(t, func(j *job, h *habits) string {
		for range 8 {
			h.train(j, 50, 1)
			switch j.random.IntN(4) {
			case 0:
				j.restart()
			case 1:
				j.suspend(j.anyScale(second, hour))
			case 2:
				j.spend(j.anyScale(second, hour), "all_reduce")
			}
		}
		if len(j.found) > 0 {
			return fmt.Sprintf("found %+v", j.found)
		}
		return ""
	})
}

func TestALastingSlowdownIsFoundWithItsLine(t *testing.T) {
	forRandomJobs(t, func(j *job, h *habits) string {
		// Long pauses that no count shows lower the usual rate, and can hide a slowdown.
		h.stepsPerPause = max(h.stepsPerPause, 10)
		h.pauseTime = min(h.pauseTime, time.Duration(h.stepsPerPause)*h.stepTime/10)
		h.train(j, 200, 1)
		onset := j.now
		slowness := 3 + 7*j.random.Float64()
		h.train(j, 200, slowness)
		h.train(j, 200, 1)
		if len(j.found) != 1 || j.found[0].reported < onset || j.found[0].ended < j.found[0].reported {
			return fmt.Sprintf("a slowdown by %.1f at %s was found as %+v", slowness, onset, j.found)
		}
		found := j.found[0]
		if found.Rate >= found.UsualRate/2 || !strings.Contains(found.ExtraTime.Summary, "time goes to read_batch") {
			return fmt.Sprintf("a slowdown by %.1f was explained as %+v", slowness, found)
		}
		return ""
	})
}

// The counts come from the job, which can write anything to its page.
func TestAnyCountsGiveOrderlyChanges(t *testing.T) {
	forRandomJobs(t, func(j *job, _ *habits) string {
		for range 30 {
			stepTime := j.anyScale(50*time.Millisecond, 20*second)
			j.train(j.anyScale(second, 30*minute), stepTime)
			switch j.random.IntN(8) {
			case 0:
				j.counts.Steps = j.random.Int64() - j.random.Int64()
			case 1:
				j.counts.Batches = j.random.Int64() - j.random.Int64()
			case 2:
				j.counts.Phase = fmt.Sprint(j.random.IntN(3))
			case 3:
				j.detector.NoteRelaunch()
			}
		}
		var previousEnd time.Duration
		for i, found := range j.found {
			isLast := i == len(j.found)-1
			hasSoundRates := found.Rate > 0 && found.Rate < found.UsualRate/2
			endsInOrder := found.ended >= found.reported || isLast && found.ended == 0
			if !hasSoundRates || !endsInOrder || found.started < previousEnd || found.started > found.reported {
				return fmt.Sprintf("slowdown %d of %+v is out of order", i, j.found)
			}
			previousEnd = found.ended
		}
		return ""
	})
}

func BenchmarkObserve(b *testing.B) {
	j := newJob(1)
	for b.Loop() {
		j.step(0, tick)
	}
}
