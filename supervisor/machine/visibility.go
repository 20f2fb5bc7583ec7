package machine

import (
	"time"

	"stepwatch/restart"
)

// This file handles jobs that stepwatch cannot fully see, or cannot kill.

const (
	// A run without any step is warned of after noStepWarningTime, or after noStepWarningTimeouts times the timeout if
	// that is shorter.
	noStepWarningTime     = 10 * time.Minute
	noStepWarningTimeouts = 5
)

// visibilityChanged starts the deadlines again if a script goes on after its container or its submitted job has ended.
func (m *Machine) visibilityChanged(e VisibilityChanged) {
	attempt := &m.state.Attempt
	if attempt.Visibility.ExternalLauncher != "" && e.Visibility.ExternalLauncher == "" {
		m.resetDeadlines()
	}
	attempt.Visibility = e.Visibility
}

// stepsUnknown reports whether the attempt may be making steps, although none has been seen.
func (m *Machine) stepsUnknown() bool {
	return m.state.Attempt.Visibility.StepsUnknown && !m.state.Attempt.Stepped
}

// hasBegunTraining reports whether the attempt's start-up is over.
func (m *Machine) hasBegunTraining() bool {
	attempt := &m.state.Attempt
	return (attempt.Stepped || attempt.Visibility.InTrainingLoop) && !attempt.Relaunched
}

// onlyObserves reports whether the attempt must be neither killed nor restarted.
func (m *Machine) onlyObserves() bool {
	return m.config.Observe || m.state.Attempt.Visibility.ExternalLauncher != ""
}

// observedDecision is the decision about every incident of an attempt that is only observed.
func (m *Machine) observedDecision() restart.Decision {
	if m.config.Observe {
		return restart.Decision{Action: restart.None, Reason: "--observe"}
	}
	reason := "stepwatch cannot end the ranks that " + m.state.Attempt.Visibility.ExternalLauncher + " has started"
	return restart.Decision{Action: restart.None, Reason: reason}
}

// warnIfNoStep gives the one warning of a run in which no step has been seen. A phase with a timeout shows that the job
// talks to stepwatch, and says how long it may take.
func (m *Machine) warnIfNoStep() []Effect {
	attempt := &m.state.Attempt
	limit := noStepWarningTime
	if m.config.Timeout > 0 {
		limit = min(limit, noStepWarningTimeouts*m.config.Timeout)
	}
	elapsed := m.state.Clock - attempt.StartedAt
	runHasStepped := attempt.Stepped || m.state.SlowestStart > 0
	isOver := attempt.Exited || m.cancelled()
	if elapsed < limit || runHasStepped || m.state.WarnedNoStep || isOver || m.state.Watch.PhaseTimeout != nil {
		return nil
	}
	m.state.WarnedNoStep = true
	return []Effect{WarnNoStep{Elapsed: elapsed}}
}
