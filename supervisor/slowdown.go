package supervisor

import (
	"fmt"
	"time"

	"go.uber.org/zap"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/slowdown"
)

// This file feeds package slowdown, takes the stack samples that it asks for, and reports what it finds.
// Nothing here is passed to package machine, so a slowdown never causes a kill.

const watchingStepRate = "watching the step rate"

// slowdownWatch is the loop's state for finding slowdowns.
type slowdownWatch struct {
	detector *slowdown.Detector
	// hasWarned means that the run has had its one warning. Later slowdowns are only recorded.
	hasWarned bool
	// hasLoggedUsualRate means that the verbose log has been told that slowdowns can be found.
	hasLoggedUsualRate bool
	// isSampling means that a sample of the current attempt is being taken. The next is due at nextSampleAt.
	isSampling   bool
	nextSampleAt time.Time
}

func newSlowdownWatch(timeout time.Duration) slowdownWatch {
	return slowdownWatch{detector: slowdown.NewDetector(timeout)}
}

func (w *slowdownWatch) noteAttempt() {
	w.detector.NoteAttempt()
	w.isSampling = false
}

// watchStepRate takes the counts of each poll.
func (r *run) watchStepRate(now time.Time, counts slowdown.Counts) {
	if !r.machine.Watching() {
		return
	}
	watch := &r.slowdowns
	change := watch.detector.Observe(now, counts)
	switch {
	case change.SlowedDown != nil:
		r.reportSlowdown(*change.SlowedDown)
	case change.ExplainedByEvaluation:
		r.log.debug("few steps, because the job evaluates or saves")
	case !change.SpedUpAt.IsZero():
		r.appendEvent(record.Event{Kind: record.SpedUp, Time: change.SpedUpAt})
		r.log.debug("sped up")
	}
	if rate := watch.detector.UsualRate(); rate > 0 && !watch.hasLoggedUsualRate {
		watch.hasLoggedUsualRate = true
		r.log.debug("usual step rate", zap.Float64("steps_per_second", rate))
	}
	if watch.isSampling || now.Before(watch.nextSampleAt) || r.isNearDeadline() {
		return
	}
	if period, wanted := watch.detector.WantsSample(); wanted {
		r.sampleSlowJob(period)
	}
}

// isNearDeadline reports whether the job is more than half-way to a deadline. Sampling then stops, so that it
// cannot delay the looks that decide about a kill.
func (r *run) isNearDeadline() bool {
	trigger, left := r.machine.NextDeadline(diagnose.Idle)
	return trigger != "" && left < min(r.machine.Quiet(), r.config.Machine.Timeout/2)
}

// sampleSlowJob takes one sample off the loop. period is the average time from one sample to the next.
func (r *run) sampleSlowJob(period time.Duration) {
	watch := &r.slowdowns
	watch.isSampling = true
	r.inBackground(func(a *attempt) func() {
		began := time.Now()
		var sample diagnose.ProfileSample
		r.guardReporting(watchingStepRate, func() { sample = r.rules.ProfileSample(a.onNodes.Snapshot(a.ctx)) })
		// The job is left alone for at least as long as it has been read, on average.
		took := time.Since(began)
		nextAt := time.Now().Add(randomPause(max(period-took, took)))
		return func() {
			watch.isSampling = false
			watch.nextSampleAt = nextAt
			r.guardReporting(watchingStepRate, func() { watch.detector.AddSample(sample) })
		}
	})
}

// reportSlowdown records a slowdown, and warns of the run's first.
func (r *run) reportSlowdown(found slowdown.Slowdown) {
	stored := record.Slowdown{
		Started:   found.Started,
		Rate:      found.Rate,
		UsualRate: found.UsualRate,
		Node:      found.ExtraTime.Node,
		Summary:   describeRates(found.UsualRate, found.Rate) + "; " + found.ExtraTime.Summary,
	}
	if ranks := found.ExtraTime.Ranks; len(ranks) == 1 {
		stored.Rank = &ranks[0]
		stored.Node = r.attempt.onNodes.Ranks()[ranks[0]].Node
	}
	r.appendEvent(record.Event{Kind: record.SlowedDown, Slowdown: &stored})
	r.log.debug("slowed down", jobText("summary", stored.Summary))
	if !r.slowdowns.hasWarned {
		r.slowdowns.hasWarned = true
		r.warnAndNotify(record.WarningSlowdown, stored.Summary)
	}
}

// describeRates gives two rates in the unit that suits the slower one.
func describeRates(usual, slow float64) string {
	if slow >= 1 {
		return fmt.Sprintf("the job has slowed down from %s to %s steps per second", roughly(usual), roughly(slow))
	}
	return fmt.Sprintf("the job has slowed down from %s to %s seconds per step", roughly(1/usual), roughly(1/slow))
}

// roughly writes a positive number with two significant digits, or as a whole number if it is larger.
func roughly(number float64) string {
	if number >= 10 {
		return fmt.Sprintf("%.0f", number)
	}
	return fmt.Sprintf("%.2g", number)
}
