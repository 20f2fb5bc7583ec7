package machine

import (
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/launcher"
)

const (
	// confirmation is how long a proof must hold.
	confirmation = 10 * time.Second
	// margin multiplies what the job has been seen to need: its usual gap, its idle gaps, its starts.
	margin = 3

	// Looks are at least minPause apart, so that there is something to compare. They are at most
	// shortPause apart until the job has been quiet for longQuiet, and then longPause.
	minPause   = 250 * time.Millisecond
	shortPause = 2 * time.Second
	longPause  = 10 * time.Second
	longQuiet  = 2 * time.Minute
)

// watch decides when to look at a running attempt, and when it has stalled. A timer never kills: only
// a look that began after a deadline, and found nothing that excuses the job, does.
type watch struct {
	progress time.Duration    // the last progress
	active   time.Duration    // the last progress or work
	gaps     [8]time.Duration // between the last signs of progress
	phase    *time.Duration
	ranks    map[int]*rank

	sampling   bool // there is a sample to compare the next with
	looking    bool
	lookBegan  time.Duration
	lookEnded  time.Duration
	proof      string
	proofSince time.Duration

	faultBy          time.Duration // when a fault ends the attempt even without a look; 0 if there is none
	requested        bool
	warned, reported bool // in this quiet stretch
}

// rank follows one rank while others advance.
type rank struct {
	progress, active time.Duration
	reported         bool
}

func newWatch(now time.Duration) watch {
	return watch{progress: now, active: now, ranks: map[int]*rank{}}
}

func (m *Machine) progressed(e Progressed) {
	if e.Kind == ProgressOutput && m.certain && !m.relaunched {
		return
	}
	if e.Kind == ProgressRelaunch {
		m.relaunched = true
		clear(m.ranks)
	}
	if m.stepped && !m.relaunched && m.state == running {
		if gap := m.clock - m.progress; gap > 0 {
			copy(m.gaps[1:], m.gaps[:])
			m.gaps[0] = gap
		}
		m.longestIdle = max(m.longestIdle, m.survived())
	}
	if e.Kind >= ProgressBar {
		m.certain = m.certain || e.Kind == ProgressStep
		if !m.stepped {
			m.stepped, m.firstStep, m.best, m.slowestStart = true, m.clock, e.Step, max(m.slowestStart, m.clock-m.started)
		}
		m.step, m.best, m.lastStep, m.relaunched = e.Step, max(m.best, e.Step), m.clock, false
	}
	if e.Rank != launcher.NoRank && m.ranks != nil {
		if m.ranks[e.Rank] == nil {
			m.ranks[e.Rank] = new(rank)
		}
		*m.ranks[e.Rank] = rank{progress: m.clock, active: m.clock}
	}
	m.progress, m.active, m.proof, m.warned, m.reported = m.clock, m.clock, "", false, false
}

// usualGap leaves out the two longest, so that a hang right after an evaluation is found as fast as any.
func (m *Machine) usualGap() time.Duration {
	gaps := m.gaps
	slices.Sort(gaps[:])
	return gaps[len(gaps)-3]
}

// survived is the idle time that has just ended, unless a phase had allowed for it.
func (m *Machine) survived() time.Duration {
	if m.phase != nil {
		return 0
	}
	return m.clock - m.active
}

// excuse starts all deadlines again.
func (m *Machine) excuse() {
	m.progress, m.active, m.proof = m.clock, m.clock, ""
	for _, r := range m.ranks {
		r.progress, r.active = m.clock, m.clock
	}
}

// limit is the longest that the job may now be idle, or 0.
func (m *Machine) limit() time.Duration {
	c := m.config
	timeout := c.Timeout
	if c.RaiseTimeout {
		timeout = max(timeout, margin*m.longestIdle)
	}
	switch {
	case m.exited:
		return max(c.Linger, minPause)
	case m.phase != nil:
		return *m.phase
	case m.stepped && !m.relaunched:
		return timeout
	case c.LearnStartup && m.slowestStart > 0 && timeout > 0:
		return max(timeout, min(margin*m.slowestStart, c.StartupTimeout))
	}
	return c.StartupTimeout
}

// busyLimit is the longest that the job may now work without progress, or 0. Of a program that has
// shown no step we know too little, and one that is saving before its end may take its time.
func (m *Machine) busyLimit() time.Duration {
	if !m.certain || m.cancelledBy != 0 || m.exited || m.config.BusyTimeout == 0 || m.phase != nil && *m.phase == 0 {
		return 0
	}
	if m.phase != nil {
		return max(m.config.BusyTimeout, *m.phase)
	}
	return m.config.BusyTimeout
}

// deadline is a time at which a look could end the attempt.
type deadline struct {
	trigger diagnose.Trigger
	at      time.Duration
}

func (m *Machine) deadlines() (all []deadline) {
	if m.reported {
		return nil
	}
	if m.proof != "" {
		all = append(all, deadline{diagnose.TriggerProven, m.proofSince + confirmation})
	}
	if limit := m.limit(); limit > 0 {
		all = append(all, deadline{diagnose.TriggerIdle, m.active + limit})
	}
	if limit := m.busyLimit(); limit > 0 {
		all = append(all, deadline{diagnose.TriggerBusy, m.progress + limit})
	}
	return all
}

// TimeLeft returns the time until a job that stays as it is would be ended, if it would.
func (m *Machine) TimeLeft() (left time.Duration, due bool) {
	for _, d := range m.deadlines() {
		if !due || d.at-m.clock < left {
			left, due = max(d.at-m.clock, 0), true
		}
	}
	return left, due && m.state == running && !m.config.Observe
}

// within shortens a pause so that it fits into every limit the given number of times.
func (m *Machine) within(pause time.Duration, times time.Duration) time.Duration {
	for _, limit := range []time.Duration{m.limit(), m.busyLimit()} {
		if limit > 0 {
			pause = min(pause, limit/times)
		}
	}
	return max(pause, minPause)
}

// laggards returns the ranks that have been silent for so long that they need watching.
func (m *Machine) laggards() (ranks []int) {
	limit := m.limit()
	for number, r := range m.ranks {
		if limit > 0 && m.stepped && !r.reported && m.progress-r.progress >= limit/2 {
			ranks = append(ranks, number)
		}
	}
	slices.Sort(ranks)
	return ranks
}

func (m *Machine) lookIfDue() []Effect {
	if m.looking {
		return nil
	}
	quiet, pause := m.clock-m.progress, m.clock-m.lookEnded
	var due bool
	switch {
	case m.requested, m.faultBy != 0:
		due = true
	case quiet >= m.within(max(margin*m.usualGap(), shortPause), 5):
		usual := shortPause
		if quiet > longQuiet {
			usual = longPause
		}
		overdue := slices.ContainsFunc(m.deadlines(), func(d deadline) bool { return m.clock >= d.at })
		due = !m.sampling || pause >= m.within(usual, 4) || overdue && pause >= minPause
	case len(m.laggards()) > 0:
		due = !m.sampling || pause >= max(m.limit()/4, minPause)
	case m.lookBegan < m.progress:
		m.sampling = false
	}
	if !due {
		return nil
	}
	look := Look{Fresh: !m.sampling}
	m.looking, m.sampling, m.lookBegan = true, true, m.clock
	return []Effect{look}
}

func (m *Machine) looked(e Looked) []Effect {
	if !m.looking {
		return nil
	}
	m.looking, m.lookEnded = false, m.clock
	if m.faultBy != 0 {
		return m.stall(m.troubleOf(diagnose.TriggerFault), e.Assessment)
	}
	if m.requested {
		return m.stall(m.troubleOf(diagnose.TriggerRequested), e.Assessment)
	}
	switch e.Activity {
	case diagnose.Suspended:
		m.excuse()
		return nil
	case diagnose.WaitingForUser:
		warnings := m.warn(0)
		m.excuse()
		return warnings
	case diagnose.Working:
		if m.stepped && m.active > m.progress {
			m.longestIdle = max(m.longestIdle, m.survived())
		}
		m.active, m.proof = m.clock, ""
	case diagnose.Idle, diagnose.ActivityUnknown:
		if e.Assessment.Proof != m.proof && m.lookBegan >= m.progress {
			m.proof, m.proofSince = e.Assessment.Proof, m.lookBegan
		}
	}
	if e.Activity == diagnose.ActivityUnknown {
		return nil
	}
	for _, d := range m.deadlines() {
		if m.lookBegan >= d.at {
			return m.stall(m.troubleOf(d.trigger), e.Assessment)
		}
	}
	if silent := m.silentRanks(e.IdleRanks); len(silent) > 0 {
		trouble := m.troubleOf(diagnose.TriggerSilentRank)
		trouble.Ranks, trouble.Quiet = silent, m.clock-m.ranks[silent[0]].progress
		if m.config.PerRank {
			return m.stall(trouble, e.Assessment)
		}
		return []Effect{Warn{Detection: trouble}}
	}
	if limit, idle := m.limit(), m.clock-m.active; limit > 0 && idle >= limit/2 && idle < limit {
		return m.warn(limit - idle)
	}
	return nil
}

// silentRanks returns the laggards that have newly been idle for the whole limit, while others advance.
func (m *Machine) silentRanks(idle []int) (silent []int) {
	idle = slices.Sorted(slices.Values(idle))
	for _, number := range m.laggards() {
		r := m.ranks[number]
		if _, isIdle := slices.BinarySearch(idle, number); !isIdle {
			r.active = m.clock
		} else if m.progress-r.active >= m.limit() {
			r.reported, silent = true, append(silent, number)
		}
	}
	return silent
}

func (m *Machine) warn(left time.Duration) []Effect {
	if m.warned || m.reported || m.exited {
		return nil
	}
	m.warned = true
	if m.config.Observe {
		left = 0
	}
	return []Effect{Warn{m.troubleOf(diagnose.TriggerIdle), left}}
}
