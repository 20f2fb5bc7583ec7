// Package machine makes all of a run's decisions. Time and events go in, and effects come out: it has
// no clock, does no I/O and starts no goroutine.
//
// A run goes through these states, and may leave for finished from any:
//
//	checking → running → emptying → probing → waiting → running
//	    ↓                              ↓
//	 claiming                       claiming
//
// So a launch always follows the Emptied of the attempt before it, and no two attempts overlap.
package machine

import (
	"time"

	"stepwatch/diagnose"
	"stepwatch/restart"
)

// Our own exit codes.
const (
	ExitCordoned = 75
	ExitStalled  = 124
)

const (
	// MaxGap is the most time that is counted between two events. In a longer gap we were suspended
	// or starved, and so most likely was the job.
	MaxGap = 500 * time.Millisecond
	// noticePeriod is how long after USR1 or USR2 an exit is taken for the job's answer to it.
	noticePeriod = 10 * time.Minute
	// lastLook is how long the kill of a job on failed hardware waits for its stacks.
	lastLook = 2 * time.Second
)

// Config holds the limits. A limit of 0 is off.
type Config struct {
	Timeout, StartupTimeout, BusyTimeout time.Duration
	// Linger is how long the processes left by a job that was told to end may be idle.
	Linger time.Duration
	// RaiseTimeout lets idle gaps that the job has survived raise Timeout, and LearnStartup lets
	// earlier starts replace StartupTimeout.
	RaiseTimeout, LearnStartup bool
	PerRank, Observe           bool
	Policy                     restart.Policy
}

type state int

const (
	unborn state = iota
	checking
	waiting
	running
	emptying
	probing
	claiming
	finished
)

// Machine is the state of one run.
type Machine struct {
	config Config
	ledger restart.Ledger
	state  state
	last   time.Duration // the time of the last event
	clock  time.Duration // that time, less what does not count

	launchAt     time.Duration
	cancelledBy  int // a signal
	longestIdle  time.Duration
	slowestStart time.Duration
	attempt
}

// attempt is all that is forgotten at a restart.
type attempt struct {
	number              int
	started             time.Duration
	stepped             bool
	certain             bool // it has stepped, and not only by a Bar
	relaunched          bool // its ranks have been replaced, and have yet to step
	firstStep, lastStep time.Duration
	step                int64
	best                int64

	noticeUntil time.Duration
	exited      bool
	answered    bool // it exited before noticeUntil
	code        int
	trouble     *Detection
	failure     restart.Failure
	decision    restart.Decision // while it is claimed
	watch
}

// New returns a machine whose first event will begin the run.
func New(config Config) *Machine {
	return &Machine{config: config, ledger: restart.Ledger{Policy: config.Policy}}
}

// Watching reports whether the job is running, and nothing has been done to it.
func (m *Machine) Watching() bool { return m.state == running && !m.exited }

// Budget returns what the next run of the same job should know.
func (m *Machine) Budget() restart.Budget { return m.ledger.Budget }

// Handle takes an event that happened at now, on any clock that never runs backwards.
func (m *Machine) Handle(now time.Duration, event Event) []Effect {
	m.clock += min(max(now-m.last, 0), MaxGap)
	m.last = now
	if n := event.attempt(); n != 0 && n != m.number {
		return nil
	}
	switch e := event.(type) {
	case Cancelled:
		m.cancelledBy = e.Signal
		m.excuse()
	case SensingFailed:
		m.excuse()
	case Notified:
		m.noticeUntil, m.answered = m.clock+noticePeriod, m.exited // a signal to the group may reach us last
	case Progressed:
		m.progressed(e)
	case Exited:
		m.exited, m.code, m.answered = true, e.Code, m.clock < m.noticeUntil
	}
	switch m.state {
	case unborn:
		m.state = checking
		return []Effect{Check{}}
	case checking:
		return m.whileChecking(event)
	case claiming:
		if e, ok := event.(CordonReserved); ok {
			return m.claimed(e.Refusal, e.Spare)
		}
	case waiting:
		return m.whileWaiting(event)
	case running:
		return m.whileRunning(event)
	case emptying:
		if e, ok := event.(ProcessesGone); ok {
			return m.emptied(e)
		}
	case probing:
		if e, ok := event.(Probed); ok {
			m.failure.Fault = e.Fault
			return m.decide()
		}
	case finished:
	}
	return nil
}

func (m *Machine) whileChecking(event Event) []Effect {
	e, checked := event.(Checked)
	switch m.ledger.Budget = e.Budget; {
	case m.cancelledBy != 0:
		return m.finish(128 + m.cancelledBy)
	case !checked:
		return nil
	case e.Avoided:
		return m.finish(ExitCordoned)
	case !e.Fault.Found():
		return m.launch()
	}
	m.trouble, m.decision = &Detection{Trigger: diagnose.TriggerUnfit}, restart.Decision{Action: restart.Cordon, Reason: e.Fault.String()}
	if m.config.Observe {
		return m.claimed("--observe", false)
	}
	m.state = claiming
	return []Effect{ReserveCordon{}}
}

// claimed cordons the node if it may. If not, a job that has yet to start is given its chance.
func (m *Machine) claimed(refusal string, spare bool) []Effect {
	switch {
	case refusal == "" && spare && m.cancelledBy == 0:
		m.decision.Reason += "; a spare node takes its place"
		return m.conclude(true)
	case refusal == "":
	case m.trouble.Trigger == diagnose.TriggerUnfit && m.cancelledBy == 0:
		conclusion := CloseIncident{Detection: *m.trouble, Decision: restart.Decision{Action: restart.None, Reason: refusal + ", so the job starts here all the same"}}
		return append([]Effect{conclusion}, m.launch()...)
	default:
		m.decision = restart.Decision{Action: restart.Stop, Reason: m.decision.Reason + "; the node is not cordoned, since " + refusal}
	}
	return m.conclude(false)
}

func (m *Machine) whileWaiting(event Event) []Effect {
	if m.cancelledBy != 0 {
		return m.finish(128 + m.cancelledBy)
	}
	// Only a tick launches, which gives a signal that has killed the job time to reach us too.
	if _, ok := event.(Ticked); !ok || m.clock < m.launchAt {
		return nil
	}
	return m.launch()
}

func (m *Machine) launch() []Effect {
	m.state, m.attempt = running, attempt{number: m.number + 1, started: m.clock, watch: newWatch(m.clock)}
	return []Effect{Launch{Attempt: m.number}}
}

func (m *Machine) whileRunning(event Event) []Effect {
	switch e := event.(type) {
	case LaunchFailed:
		return m.finish(e.Code)
	case PhaseChanged:
		m.phase = e.Timeout
	case RestartRequested:
		m.requested = !m.config.Observe && !m.exited
	case Progressed:
		return nil // there may be thousands at once, and a tick follows
	case Faulted:
		m.faultBy = m.clock + lastLook
	case Looked:
		return m.looked(e)
	case ProcessesGone:
		return m.emptied(e)
	case Exited:
		switch {
		case m.config.Observe:
			m.state = emptying
			return []Effect{Release{}}
		case !m.ending():
			m.state = emptying
			return []Effect{Kill{Leftovers: true}}
		}
		m.excuse() // its children may still be saving: watch them as we did the job
	}
	if m.faultBy != 0 && m.clock >= m.faultBy {
		return m.stall(m.troubleOf(diagnose.TriggerFault), diagnose.Assessment{})
	}
	return m.lookIfDue()
}

// ending reports whether the exit was the job's answer to a signal.
func (m *Machine) ending() bool { return m.cancelledBy != 0 || m.answered }

// stall acts on a look that has found the job stalled.
func (m *Machine) stall(trouble Detection, verdict diagnose.Assessment) []Effect {
	if m.faultBy = 0; trouble.Trigger == diagnose.TriggerFault {
		verdict = diagnose.Diagnosis{Cause: diagnose.GPUFault}.Assess()
	}
	switch {
	case m.config.Observe:
		m.reported = true
		return []Effect{OpenIncident{trouble}, CloseIncident{Detection: trouble, Decision: restart.Decision{Action: restart.None, Reason: "--observe"}}}
	case m.exited:
		m.state = emptying
		return []Effect{Kill{Leftovers: true}}
	}
	m.state, m.trouble = emptying, &trouble
	m.failure = restart.Failure{Assessment: verdict, Requested: trouble.Trigger == diagnose.TriggerRequested}
	return []Effect{OpenIncident{trouble}, Kill{}}
}

func (m *Machine) emptied(e ProcessesGone) []Effect {
	if m.trouble == nil {
		// A crash before the first step is most likely a typo, and its author is waiting to see it.
		typo := !m.stepped && e.Survivors == 0 && !e.Assessment.Transient && !e.Resume.SavedNew && !e.Resume.SavedLate &&
			(!e.Resume.Saved || !m.ledger.Previous.SavedEarly)
		if m.ending() || e.EndedFromOutside || (m.code == 0 || typo) && !e.Resume.Epochs.Unfinished() {
			return m.finish(m.code)
		}
		m.trouble = new(m.troubleOf(diagnose.TriggerCrashed))
		m.failure = restart.Failure{Assessment: e.Assessment, Crashed: true}
	}
	if m.config.Observe {
		return append([]Effect{CloseIncident{Detection: *m.trouble, Decision: restart.Decision{Action: restart.None, Reason: "--observe"}}}, m.finish(m.code)...)
	}
	m.state, m.failure.Survivors, m.failure.ResumeEvidence, m.failure.CannotRestartReason = probing, e.Survivors, e.Resume, e.CannotRestartReason
	return []Effect{Probe{m.failure.Cause}}
}

func (m *Machine) decide() []Effect {
	f := &m.failure
	f.Stepped, f.Best, f.Last, f.Ran, f.Cancelled = m.stepped, m.best, m.step, m.lastStep-m.firstStep, m.cancelledBy != 0
	if m.decision = m.ledger.Decide(*f); m.decision.Action == restart.Cordon {
		m.state = claiming
		return []Effect{ReserveCordon{}}
	}
	return m.conclude(m.decision.Action == restart.Restart)
}

func (m *Machine) conclude(continues bool) []Effect {
	effects := []Effect{CloseIncident{*m.trouble, m.decision, continues}}
	code := ExitStalled
	switch {
	case continues:
		m.state, m.launchAt = waiting, m.clock+m.decision.Delay
		return effects
	case m.decision.Action == restart.Cordon:
		code = ExitCordoned
	case m.trouble.Trigger == diagnose.TriggerCrashed:
		code = m.code
	}
	return append(effects, m.finish(code)...)
}

func (m *Machine) finish(code int) []Effect {
	m.state = finished
	return []Effect{Finish{Code: code}}
}

func (m *Machine) troubleOf(trigger diagnose.Trigger) Detection {
	return Detection{
		Attempt: m.number, Trigger: trigger, Quiet: m.clock - m.progress, Stepped: m.stepped, Step: m.step, Code: m.code,
	}
}
