package machine

import (
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/launcher"
)

// This file turns the job's progress into deadlines. A deadline never kills by itself: looks.go does, after a look.

const (
	// proofConfirmation is how long the proof of a deadlock must hold before the job is ended.
	proofConfirmation = 10 * time.Second
	// stepsAfterTimeout is how long a rank may go on stepping after its watchdog has aborted its collective.
	stepsAfterTimeout = 5 * time.Second
	// safetyFactor multiplies the times that the job has been seen to need: its gap between steps, its longest idle
	// time, and its start-up.
	safetyFactor = 3
)

// progressed moves the deadlines on, and learns how long the job usually takes.
func (m *Machine) progressed(e Progressed) {
	attempt := &m.state.Attempt
	watch := &m.state.Watch
	now := m.state.Clock
	if e.Kind == ProgressOutput && attempt.MadeRealStep && !attempt.Relaunched {
		return
	}
	if e.Kind == ProgressRelaunch {
		attempt.Relaunched = true
		clear(watch.Ranks)
	}
	if attempt.Stepped && !attempt.Relaunched && m.state.Stage == stageRunning {
		if gap := now - watch.ProgressAt; gap > 0 {
			copy(watch.RecentGaps[1:], watch.RecentGaps[:])
			watch.RecentGaps[0] = gap
		}
		m.learnIdleTime()
	}
	if e.Kind >= ProgressBar {
		m.stepped(e)
	}
	if e.Rank != launcher.NoRank {
		watch.Ranks[e.Rank] = rankState{ProgressAt: now, ActiveAt: now}
	}
	if e.Kind != ProgressCounter && !e.OnlyPrinted {
		m.beginStepGap()
	}
	if e.Kind != ProgressOutput {
		watch.MayTimeOutUntil = min(watch.MayTimeOutUntil, now+stepsAfterTimeout)
	}
	watch.ProgressAt = now
	watch.ActiveAt = now
	watch.GPUBusyInSameCall = false
	watch.DeadlinesReset = false
	watch.Proof = ""
	watch.Warned = false
	watch.Reported = false
}

// stepped notes a step, or an advance of a progress bar.
func (m *Machine) stepped(e Progressed) {
	attempt := &m.state.Attempt
	now := m.state.Clock
	if attempt.Stepped && !attempt.Relaunched && !e.OnlyPrinted {
		m.state.LongestStepGap = max(m.state.LongestStepGap, now-m.state.Watch.GapBeganAt)
	}
	if !attempt.Stepped {
		attempt.Stepped = true
		attempt.FirstStepAt = now
		attempt.BestStep = e.Step
		m.state.SlowestStart = max(m.state.SlowestStart, now-attempt.StartedAt)
	}
	attempt.MadeRealStep = attempt.MadeRealStep || e.Kind == ProgressStep
	attempt.Relaunched = false
	attempt.LastStep = e.Step
	attempt.LastStepAt = now
	attempt.BestStep = max(attempt.BestStep, e.Step)
}

// learnIdleTime notes that the job has survived the idle time which has just ended. Time in a declared phase
// teaches nothing, because the phase had its own timeout.
func (m *Machine) learnIdleTime() {
	if m.state.Watch.PhaseTimeout == nil {
		m.state.LongestIdle = max(m.state.LongestIdle, m.state.Clock-m.state.Watch.ActiveAt)
	}
}

// usualGap is the time between two signs of progress. It leaves out the two longest of the recent gaps, so that a
// hang right after an evaluation is found as fast as any other hang.
func (m *Machine) usualGap() time.Duration {
	const leftOut = 2
	gaps := m.state.Watch.RecentGaps
	slices.Sort(gaps[:])
	return gaps[len(gaps)-1-leftOut]
}

// resetDeadlines starts all deadlines again, as if every rank had just made progress.
func (m *Machine) resetDeadlines() {
	watch := &m.state.Watch
	now := m.state.Clock
	watch.ProgressAt = now
	watch.ActiveAt = now
	watch.GapBeganAt = now
	watch.GPUBusyInSameCall = false
	watch.DeadlinesReset = true
	watch.Proof = ""
	for number, rank := range watch.Ranks {
		watch.Ranks[number] = rankState{ProgressAt: now, ActiveAt: now, Reported: rank.Reported}
	}
}

// idleTimeout is the longest that the job may now be idle, or 0 for no limit.
func (m *Machine) idleTimeout() time.Duration {
	attempt := &m.state.Attempt
	timeout := m.config.Timeout
	if m.config.RaiseTimeout {
		timeout = max(timeout, safetyFactor*m.state.LongestIdle)
	}
	switch {
	case attempt.Exited:
		return max(m.config.LeftoverTimeout, minLookInterval)
	case m.state.Watch.PhaseTimeout != nil:
		return *m.state.Watch.PhaseTimeout
	case m.hasBegunTraining():
		return timeout
	case m.config.LearnStartup && m.state.SlowestStart > 0 && timeout > 0:
		return max(timeout, min(safetyFactor*m.state.SlowestStart, m.config.StartupTimeout))
	}
	return m.config.StartupTimeout
}

// busyTimeout is the longest that the job may now work without progress, or 0 for no limit.
func (m *Machine) busyTimeout() time.Duration {
	phaseTimeout := m.state.Watch.PhaseTimeout
	switch {
	case m.config.BusyTimeout == 0:
		return 0
	case !m.state.Attempt.MadeRealStep: // stepwatch may be unable to see this program's steps at all.
		return 0
	case m.cancelled() || m.state.Attempt.Exited: // A job that saves before its end may take its time.
		return 0
	case phaseTimeout == nil:
		return m.config.BusyTimeout
	case *phaseTimeout == 0:
		return 0
	}
	return max(m.config.BusyTimeout, *phaseTimeout)
}

// oneCallTimeout is the longest that the host may now wait in one call for a busy GPU, or 0 for no limit. A job whose
// steps are unknown, or are longer than the timeout, may have kernels that take any time.
func (m *Machine) oneCallTimeout() time.Duration {
	timeout := m.idleTimeout()
	attempt := &m.state.Attempt
	hasShortSteps := attempt.MadeRealStep && !attempt.Relaunched && m.usualGap() < timeout
	if !m.state.Watch.GPUBusyInSameCall || !hasShortSteps {
		return 0
	}
	return safetyFactor * timeout
}

// deadline is a time after which a look can end the attempt.
type deadline struct {
	trigger diagnose.Trigger
	at      time.Duration
}

// deadlines lists the deadlines that are in force, in the order in which their triggers take precedence.
func (m *Machine) deadlines() []deadline {
	watch := &m.state.Watch
	if watch.Reported {
		return nil
	}
	var all []deadline
	if watch.Proof != "" {
		all = append(all, deadline{diagnose.TriggerProven, watch.ProofSince + proofConfirmation})
	}
	if timeout := m.idleTimeout(); timeout > 0 {
		all = append(all, deadline{diagnose.TriggerIdle, watch.ActiveAt + timeout})
	}
	if timeout := m.oneCallTimeout(); timeout > 0 {
		all = append(all, deadline{diagnose.TriggerBusy, watch.CPUActiveAt + timeout})
	}
	if timeout := m.busyTimeout(); timeout > 0 {
		all = append(all, deadline{diagnose.TriggerBusy, watch.ProgressAt + timeout})
	}
	return all
}

// Quiet returns the time since the last progress, or since the deadlines last began again.
func (m *Machine) Quiet() time.Duration { return m.state.Clock - m.state.Watch.ProgressAt }

// TimeLeft returns the time until a job that keeps an activity would be ended. due is false if it never would.
func (m *Machine) TimeLeft(activity diagnose.Activity) (left time.Duration, due bool) {
	trigger, left := m.NextDeadline(activity)
	return left, trigger != "" && !m.onlyObserves()
}

// NextDeadline returns the first deadline that a job would meet if its activity stayed the same, and the time until
// then. The trigger is empty if there is no deadline. A job that is not idle meets only the busy timeout.
func (m *Machine) NextDeadline(activity diagnose.Activity) (trigger diagnose.Trigger, left time.Duration) {
	if m.state.Stage != stageRunning {
		return "", 0
	}
	for _, d := range m.deadlines() {
		applies := activity == diagnose.Idle || d.trigger == diagnose.TriggerBusy
		until := max(d.at-m.state.Clock, 0)
		if applies && (trigger == "" || until < left) {
			trigger = d.trigger
			left = until
		}
	}
	return trigger, left
}

// PassedDeadline reports whether the current quiet period has had its incident already, as under Config.Observe.
func (m *Machine) PassedDeadline() bool { return m.state.Watch.Reported }
