// Package machine decides when to launch, look, warn, kill and finish. Time and events go in, and effects come
// out. The machine has no clock, does no I/O and starts no goroutine.
//
// A run goes through these stages, and may finish from any of them:
//
//	checking → running → killing → probing → backoff → running
//
// A job whose processes have all exited skips killing. If checking or probing finds a bad node, the run goes to
// cordoning. From there it usually finishes. It goes on to backoff if a spare takes the node's place, and to running if
// the job has yet to start and the cordon is refused.
//
// Before Slurm's time limit, a running job goes to saving, and from there to killing. The run then finishes.
//
// A launch always follows the ProcessesGone of the attempt before it, and no two attempts overlap.
//
// Begin with events.go and effects.go, and then with Machine.Handle. The transcripts in testdata show whole runs.
package machine

import (
	"time"

	"stepwatch/diagnose"
	"stepwatch/restart"
)

// The exit codes for a run that stepwatch has ended.
const (
	ExitCordoned    = 75
	ExitRequeued    = 75
	ExitNotRequeued = 124
	ExitStalled     = 124
)

const (
	// MaxGap is the most time that is counted between two events. In a longer gap stepwatch was suspended or
	// starved of CPU, and most likely the job was too.
	MaxGap = 500 * time.Millisecond
	// noticePeriod is how long after USR1 or USR2 an exit is taken for the job's answer to that signal.
	noticePeriod = 10 * time.Minute
	// faultLookTimeout is how long the kill of a job on failed hardware waits for a look at its stacks.
	faultLookTimeout = 2 * time.Second
)

// Config holds the user's settings. A timeout of 0 is off.
type Config struct {
	// Timeout is the longest that the job may be idle. StartupTimeout replaces it before the first step.
	Timeout        time.Duration `json:"timeout"`
	StartupTimeout time.Duration `json:"startup_timeout"`
	// BusyTimeout is the longest that the job may work without progress.
	BusyTimeout time.Duration `json:"busy_timeout"`
	// LeftoverTimeout is how long leftovers may be idle, after the command has been told to end and has exited.
	LeftoverTimeout time.Duration `json:"leftover_timeout"`
	// RaiseTimeout lets the idle times that the job has survived raise Timeout.
	RaiseTimeout bool `json:"raise_timeout,omitempty"`
	// LearnStartup lets the times that earlier attempts took to start shorten StartupTimeout.
	LearnStartup bool `json:"learn_startup,omitempty"`
	// PerRank makes one silent, idle rank a stall even while the others advance.
	PerRank bool `json:"per_rank,omitempty"`
	// Observe means that stalls are reported, and nothing is killed, restarted or cordoned.
	Observe bool           `json:"observe,omitempty"`
	Policy  restart.Policy `json:"policy"`
}

// Machine makes the decisions of one run.
type Machine struct {
	config Config
	state  State
}

// New returns a machine whose first event will begin the run.
func New(config Config) *Machine { return Restore(config, State{}) }

// Watching reports whether the job is running, and nothing has been done to it.
func (m *Machine) Watching() bool { return m.state.Stage == stageRunning && !m.state.Attempt.Exited }

// IsUneventful reports whether the job is running and gives no reason to look: it is not quiet, and no rank lags.
func (m *Machine) IsUneventful() bool {
	watch := &m.state.Watch
	return m.Watching() && !watch.HasSample && !watch.Looking && !watch.DeadlinesReset && watch.FaultDeadline == 0
}

// MayBeTimingOut reports whether the recent progress may be a side effect of a collective timeout: the output that
// reports the timeout, or a step after an aborted collective. The last looks are then needed to explain the exit.
func (m *Machine) MayBeTimingOut() bool { return m.state.Clock < m.state.Watch.MayTimeOutUntil }

// Budget returns what the next attempt, or the next run of the same job, should know of the attempts so far.
func (m *Machine) Budget() restart.Budget {
	budget := m.state.Budget
	attempt := &m.state.Attempt
	if len(attempt.End.HalfWritten) > 0 && !budget.HasSetAside {
		budget.HalfWritten = attempt.End.HalfWritten
	}
	// A job that requeues itself ends by Slurm's TERM, so the ledger has not been told of that attempt's steps.
	hasRequeuedItself := m.state.TimeLimit.Asked && m.cancelled()
	if hasRequeuedItself && attempt.Stepped && (budget.BestStep == nil || attempt.BestStep > *budget.BestStep) {
		budget.BestStep = new(attempt.BestStep)
	}
	return budget
}

// Handle takes an event that happened at the time now, on any clock that never runs backwards.
func (m *Machine) Handle(now time.Duration, event Event) []Effect {
	m.state.Clock += min(max(now-m.state.LastEventAt, 0), MaxGap)
	m.state.LastEventAt = now
	if number := event.attemptNumber(); number != 0 && number != m.state.Attempt.Number {
		return nil
	}
	m.noteEvent(event)
	if _, timeIsUp := event.(TimeIsUp); timeIsUp && m.mustRequeueNow() {
		return m.endAllocation()
	}

	switch m.state.Stage {
	case stageNew:
		m.state.Stage = stageChecking
		return []Effect{Check{}}
	case stageChecking:
		return m.whileChecking(event)
	case stageRunning:
		return m.whileRunning(event)
	case stageSavingForRequeue:
		return m.whileSaving(event)
	case stageKilling:
		if e, ok := event.(ProcessesGone); ok {
			return m.processesGone(e)
		}
	case stageProbing:
		if e, ok := event.(Probed); ok {
			return m.probed(e)
		}
	case stageCordoning:
		if e, ok := event.(CordonReserved); ok {
			return m.cordonReserved(e)
		}
	case stageBackoff:
		return m.whileBackingOff(event)
	case stageFinished:
	}
	return nil
}

// noteEvent updates the state for the events that matter in every stage.
func (m *Machine) noteEvent(event Event) {
	attempt := &m.state.Attempt
	switch e := event.(type) {
	case Cancelled:
		m.state.CancelSignal = e.Signal
		m.resetDeadlines()
	case SensingFailed:
		m.resetDeadlines()
	case Notified:
		attempt.NotifiedUntil = m.state.Clock + noticePeriod
		// A signal to the whole process group may reach stepwatch only after the job has exited on it.
		attempt.ExitedAfterNotice = attempt.Exited
	case SavingChanged:
		m.state.Watch.LooksPaused = e.Saving
		m.resetDeadlines()
	case TimeLimitNear:
		m.state.TimeLimit.Near = &e
	case SaveRequestEnded:
		m.state.TimeLimit.Answer = e
		m.state.Watch.LooksPaused = false
		m.resetDeadlines()
		if !e.Signalled {
			attempt.NotifiedUntil = 0
		}
	case ProcessesGone:
		attempt.Gone = true
		attempt.End = e
		// If this attempt has trained, the earlier half-written checkpoints have not blocked its resume.
		if attempt.Stepped || m.stepsUnknown() && (e.Resume.Saved || len(e.HalfWritten) > 0) {
			m.state.Budget.HalfWritten = nil
			m.state.Budget.HasSetAside = false
		}
	case Progressed:
		m.progressed(e)
	case VisibilityChanged:
		m.visibilityChanged(e)
	case Exited:
		attempt.Exited = true
		attempt.ExitCode = e.Code
		attempt.ExitedAfterNotice = m.state.Clock < attempt.NotifiedUntil
	}
}

func (m *Machine) cancelled() bool { return m.state.CancelSignal != 0 }

// ToldToExit reports whether an exit of the command is the job's answer to a signal, and so is no failure.
func (m *Machine) ToldToExit() bool { return m.cancelled() || m.state.Attempt.ExitedAfterNotice }

func (m *Machine) whileChecking(event Event) []Effect {
	e, checked := event.(Checked)
	if checked {
		m.state.Budget = e.Budget
	}
	switch {
	case m.cancelled():
		return m.finishCancelled()
	case !checked:
		return nil
	case e.Avoided:
		return m.finish(ExitCordoned)
	case !e.Fault.Found():
		return m.launch()
	}
	m.state.Attempt.Detection = Detection{Trigger: diagnose.TriggerUnfit}
	m.state.Attempt.Decision = restart.Decision{Action: restart.Cordon, Reason: e.Fault.String()}
	if m.config.Observe {
		return m.cordonReserved(CordonReserved{Refusal: "--observe"})
	}
	m.state.Stage = stageCordoning
	return []Effect{ReserveCordon{}}
}

func (m *Machine) whileBackingOff(event Event) []Effect {
	if m.cancelled() {
		return m.finishCancelled()
	}
	// Only a tick launches. That gives a signal which has killed the job time to reach stepwatch too.
	_, isTick := event.(Ticked)
	if !isTick || m.state.Clock < m.state.NextLaunchAt {
		return nil
	}
	return m.launch()
}

func (m *Machine) launch() []Effect {
	now := m.state.Clock
	m.state.Budget = m.Budget()
	m.state.Stage = stageRunning
	m.state.Attempt = attemptState{Number: m.state.Attempt.Number + 1, StartedAt: now}
	m.state.Watch = watchState{ProgressAt: now, ActiveAt: now, GapBeganAt: now, Ranks: map[int]rankState{}}
	return []Effect{Launch{Attempt: m.state.Attempt.Number}}
}

func (m *Machine) whileRunning(event Event) []Effect {
	watch := &m.state.Watch
	switch e := event.(type) {
	case LaunchFailed:
		return m.launchFailed(e)
	case PhaseChanged:
		watch.PhaseTimeout = e.Timeout
		m.beginStepGap()
	case RestartRequested:
		watch.RestartRequested = !m.onlyObserves() && !m.state.Attempt.Exited
	case Progressed:
		return nil // Thousands of these events may come at once, and a tick follows them.
	case Faulted:
		watch.FaultDeadline = m.state.Clock + faultLookTimeout
	case Looked:
		return m.looked(e)
	case ProcessesGone:
		return m.processesGone(e)
	case Exited:
		if m.onlyObserves() {
			m.state.Stage = stageKilling
			return []Effect{Release{}}
		}
		if !m.ToldToExit() {
			m.state.Stage = stageKilling
			return []Effect{Kill{Leftovers: true, Rescue: e.Code != 0 && m.state.Attempt.Stepped}}
		}
		// The command's children may still be saving, so they are watched as the job was.
		m.resetDeadlines()
	}
	if watch.FaultDeadline != 0 && m.state.Clock >= watch.FaultDeadline {
		return m.killAttempt(m.detect(diagnose.TriggerFault), diagnose.Assessment{})
	}
	if effects := m.saveIfTimeLimitIsNear(); len(effects) > 0 || watch.LooksPaused {
		return effects
	}
	return append(m.warnIfNoStep(), m.lookIfDue()...)
}

func (m *Machine) finish(code int) []Effect {
	m.state.Stage = stageFinished
	return []Effect{Finish{Code: code}}
}

// finishCancelled ends a run that is cancelled while no command runs, with a shell's exit code for that signal.
func (m *Machine) finishCancelled() []Effect { return m.finish(128 + m.state.CancelSignal) }
