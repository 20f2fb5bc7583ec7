package machine

import (
	"time"

	"stepwatch/diagnose"
)

// This file warns of a job that works for long without a step. Such a job may be healthy, so nothing is done to it.

// survivedGapFactor multiplies the gaps between steps that the job has survived, since no two evaluations take the
// same time.
const survivedGapFactor = 2

// beginStepGap starts the time without a step again.
func (m *Machine) beginStepGap() {
	m.state.Watch.GapBeganAt = m.state.Clock
	m.state.Watch.WarnedBusy = false
}

// stepGapIsLong reports whether the time without a step deserves a warning that has not been given yet.
func (m *Machine) stepGapIsLong() bool {
	watch := &m.state.Watch
	attempt := &m.state.Attempt
	if watch.WarnedBusy || watch.Reported || attempt.Exited || m.cancelled() {
		return false
	}
	if m.stepsUnknown() { // The job may be making steps that stepwatch cannot see.
		return false
	}
	limit := safetyFactor * m.idleTimeout()
	// Half of the busy timeout applies if that is shorter, unless a phase has declared how long it may take.
	if half := m.config.BusyTimeout / 2; half > 0 && watch.PhaseTimeout == nil && (limit == 0 || half < limit) {
		limit = half
	}
	survived := m.state.LongestStepGap
	if !attempt.Stepped || attempt.Relaunched {
		survived = m.state.SlowestStart
	}
	return limit > 0 && m.stepGap() >= max(limit, survivedGapFactor*survived)
}

// stepGap is the time without a step.
func (m *Machine) stepGap() time.Duration { return m.state.Clock - m.state.Watch.GapBeganAt }

// batchesGoByForLong reports whether counters keep moving in a long gap between steps. Nothing else would make the
// machine look at such a job.
func (m *Machine) batchesGoByForLong() bool {
	countersHaveMoved := m.state.Watch.ProgressAt > m.state.Watch.GapBeganAt
	return countersHaveMoved && m.Quiet() < m.quietBeforeLook() && m.stepGapIsLong()
}

// warnIfBusyForLong gives the one warning of a long gap between steps, after a look.
func (m *Machine) warnIfBusyForLong(e Looked) []Effect {
	batchesGoBy := m.batchesGoByForLong()
	if !m.stepGapIsLong() || e.Activity != diagnose.Working && !batchesGoBy {
		return nil
	}
	m.state.Watch.WarnedBusy = true
	warning := WarnBusy{Detection: m.detect(diagnose.TriggerBusy), BatchesGoBy: batchesGoBy}
	warning.Detection.Quiet = m.stepGap()
	if !batchesGoBy && !m.onlyObserves() {
		_, warning.Left = m.NextDeadline(diagnose.Working)
	}
	return []Effect{warning}
}
