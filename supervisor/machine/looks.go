package machine

import (
	"slices"
	"time"

	"stepwatch/diagnose"
)

// This file decides when to look at the job, and what follows from a look. Only a look that began after a
// deadline, and that found no reason to wait longer, ends an attempt as stalled.

const (
	// minLookInterval leaves enough time between two looks for there to be something to compare.
	minLookInterval = 250 * time.Millisecond
	// Looks are at most shortLookInterval apart until the job has been quiet for longQuiet, and at most
	// longLookInterval after that.
	shortLookInterval = 2 * time.Second
	longLookInterval  = 10 * time.Second
	longQuiet         = 2 * time.Minute
	// A short timeout shortens these times: the first look comes within a fifth of the timeout, and further looks are
	// at most a quarter of the timeout apart.
	firstLookDivisor    = 5
	lookIntervalDivisor = 4
	// collectiveTimeoutWindow is how long an exit may still be due to a collective timeout, after a look has found
	// ranks that wait for others.
	collectiveTimeoutWindow = 2 * time.Minute
)

// lookIfDue emits Look if something calls for a look, and no look is under way.
func (m *Machine) lookIfDue() []Effect {
	watch := &m.state.Watch
	if watch.Looking {
		return nil
	}
	quiet := m.Quiet()
	sinceLook := m.state.Clock - watch.LookEndedAt
	unusuallyQuiet := quiet >= m.quietBeforeLook()
	var due bool
	switch {
	case watch.RestartRequested, watch.FaultDeadline != 0:
		due = true
	case unusuallyQuiet:
		if watch.SeriesFollowsLaggingRanks {
			// That series has seen the other ranks train, so it would take their present work for a repetition.
			watch.SeriesFollowsLaggingRanks = false
			watch.HasSample = false
		}
		due = !watch.HasSample || sinceLook >= m.lookInterval(quiet)
	case len(m.laggingRanks()) > 0:
		due = !watch.HasSample || sinceLook >= max(m.idleTimeout()/lookIntervalDivisor, minLookInterval)
		watch.SeriesFollowsLaggingRanks = watch.SeriesFollowsLaggingRanks || due
	case m.batchesGoByForLong():
		due = true
	case watch.LookBeganAt < watch.ProgressAt: // The job advances again, so the series of looks is over.
		watch.HasSample = false
	}
	if !due {
		return nil
	}
	look := Look{Fresh: !watch.HasSample}
	watch.Looking = true
	watch.HasSample = true
	watch.LookBeganAt = m.state.Clock
	return []Effect{look}
}

// quietBeforeLook is how long the job must have been quiet for the looks to begin.
func (m *Machine) quietBeforeLook() time.Duration {
	return m.fitIntoTimeouts(max(safetyFactor*m.usualGap(), shortLookInterval), firstLookDivisor)
}

// lookInterval is the time between two looks at a job that has been quiet for the given time.
func (m *Machine) lookInterval(quiet time.Duration) time.Duration {
	overdue := slices.ContainsFunc(m.deadlines(), func(d deadline) bool { return m.state.Clock >= d.at })
	switch {
	case overdue:
		return minLookInterval
	case quiet > longQuiet:
		return m.fitIntoTimeouts(longLookInterval, lookIntervalDivisor)
	}
	return m.fitIntoTimeouts(shortLookInterval, lookIntervalDivisor)
}

// fitIntoTimeouts shortens an interval to at most each timeout divided by divisor.
func (m *Machine) fitIntoTimeouts(interval time.Duration, divisor time.Duration) time.Duration {
	for _, timeout := range []time.Duration{m.idleTimeout(), m.busyTimeout()} {
		if timeout > 0 {
			interval = min(interval, timeout/divisor)
		}
	}
	return max(interval, minLookInterval)
}

// looked takes the answer to a look. Work moves the idle deadline on, and a deadline that has passed ends the attempt.
func (m *Machine) looked(e Looked) []Effect {
	watch := &m.state.Watch
	if !watch.Looking {
		return nil
	}
	watch.Looking = false
	watch.LookEndedAt = m.state.Clock
	if watch.LooksPaused {
		return nil
	}
	if e.RanksWait {
		watch.MayTimeOutUntil = m.state.Clock + collectiveTimeoutWindow
	}
	if watch.FaultDeadline != 0 {
		return m.killAttempt(m.detect(diagnose.TriggerFault), e.Assessment)
	}
	if watch.RestartRequested {
		return m.killAttempt(m.detect(diagnose.TriggerRequested), e.Assessment)
	}

	switch e.Activity {
	case diagnose.Suspended:
		m.resetDeadlines()
		return nil
	case diagnose.WaitingForUser:
		warning := m.warnOnce(0)
		m.resetDeadlines()
		return warning
	case diagnose.ActivityUnknown:
		m.noteProof(e.Assessment.Proof)
		return m.warnIfBusyForLong(e)
	case diagnose.Working:
		if m.hasBegunTraining() && watch.ActiveAt > watch.ProgressAt {
			m.learnIdleTime()
		}
		if !watch.GPUBusyInSameCall {
			watch.CPUActiveAt = watch.ActiveAt
		}
		watch.GPUBusyInSameCall = e.GPUBusyInSameCall && watch.LookBeganAt >= watch.ProgressAt
		watch.ActiveAt = m.state.Clock
		watch.Proof = ""
	case diagnose.Idle:
		m.noteProof(e.Assessment.Proof)
	}
	return m.checkDeadlines(e)
}

// noteProof starts the confirmation of a new proof. A look that began before the last progress proves nothing.
func (m *Machine) noteProof(proof string) {
	watch := &m.state.Watch
	if proof != watch.Proof && watch.LookBeganAt >= watch.ProgressAt {
		watch.Proof = proof
		watch.ProofSince = watch.LookBeganAt
	}
}

// checkDeadlines ends the attempt or warns, after a look that has found the job idle or working.
func (m *Machine) checkDeadlines(e Looked) []Effect {
	watch := &m.state.Watch
	for _, d := range m.deadlines() {
		if watch.LookBeganAt >= d.at {
			return m.killAttempt(m.detect(d.trigger), e.Assessment)
		}
	}

	silent := m.markSilentRanks(e.IdleRanks)
	if len(silent) > 0 {
		detection := m.detect(diagnose.TriggerSilentRank)
		detection.SilentRanks = silent
		detection.Quiet = m.state.Clock - watch.Ranks[silent[0]].ProgressAt
		if m.config.PerRank {
			return m.killAttempt(detection, e.Assessment)
		}
		return []Effect{Warn{Detection: detection}}
	}

	timeout := m.idleTimeout()
	idle := m.state.Clock - watch.ActiveAt
	if timeout > 0 && idle >= timeout/2 && idle < timeout {
		return m.warnOnce(timeout - idle)
	}
	return m.warnIfBusyForLong(e)
}

// laggingRanks returns the ranks that have made no progress for half the timeout, while other ranks have.
func (m *Machine) laggingRanks() []int {
	timeout := m.idleTimeout()
	if timeout == 0 || !m.state.Attempt.Stepped {
		return nil
	}
	var lagging []int
	for number, rank := range m.state.Watch.Ranks {
		if !rank.Reported && m.state.Watch.ProgressAt-rank.ProgressAt >= timeout/2 {
			lagging = append(lagging, number)
		}
	}
	slices.Sort(lagging)
	return lagging
}

// markSilentRanks returns the lagging ranks that have now been idle for the whole timeout, and marks them as
// reported. A lagging rank that the look did not find idle gets a new deadline.
func (m *Machine) markSilentRanks(idleRanks []int) []int {
	watch := &m.state.Watch
	idleRanks = slices.Sorted(slices.Values(idleRanks))
	var silent []int
	for _, number := range m.laggingRanks() {
		rank := watch.Ranks[number]
		_, isIdle := slices.BinarySearch(idleRanks, number)
		if !isIdle {
			rank.ActiveAt = m.state.Clock
		} else if watch.ProgressAt-rank.ActiveAt >= m.idleTimeout() {
			rank.Reported = true
			silent = append(silent, number)
		}
		watch.Ranks[number] = rank
	}
	return silent
}

// warnOnce gives the one warning of a quiet period. left is the time until the job would be ended, or 0.
func (m *Machine) warnOnce(left time.Duration) []Effect {
	watch := &m.state.Watch
	if watch.Warned || watch.Reported || m.state.Attempt.Exited {
		return nil
	}
	watch.Warned = true
	if m.onlyObserves() {
		left = 0
	}
	return []Effect{Warn{Detection: m.detect(diagnose.TriggerIdle), Left: left}}
}
