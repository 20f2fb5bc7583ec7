package machine

import "stepwatch/restart"

// This file follows a job from the approach of its time limit to the decision about a requeue.

// timeLimitState is how far the run has come with its time limit.
type timeLimitState struct {
	// Near is the event that has announced the limit, or nil.
	Near *TimeLimitNear `json:"near,omitempty"`
	// WarnedOfNoProgress means that the user has been told that the job will not be requeued unless it makes a step.
	WarnedOfNoProgress bool `json:"warned_of_no_progress,omitempty"`
	// Asked means that the job has been asked to save. Answer is zero until that request has ended.
	Asked  bool             `json:"asked,omitempty"`
	Answer SaveRequestEnded `json:"answer,omitzero"`
}

// endsAllocation reports whether the attempt is being ended for a requeue.
func (t timeLimitState) endsAllocation() bool { return t.Asked && t.Near.CanRequeue }

// saveIfTimeLimitIsNear asks a running job to save. A job that has made no progress is left alone until it makes some.
func (m *Machine) saveIfTimeLimitIsNear() []Effect {
	limit := &m.state.TimeLimit
	attempt := &m.state.Attempt
	attemptIsEnding := attempt.Exited || m.cancelled() || m.state.Watch.LooksPaused
	if limit.Near == nil || limit.Asked || attemptIsEnding || m.onlyObserves() {
		return nil
	}
	if !m.mayHaveTrained() {
		if limit.WarnedOfNoProgress {
			return nil
		}
		limit.WarnedOfNoProgress = true
		return []Effect{WarnNoProgressBeforeTimeLimit{}}
	}
	limit.Asked = true
	if limit.Near.CanRequeue {
		m.state.Stage = stageSavingForRequeue
	} else {
		m.state.Watch.LooksPaused = true
		attempt.NotifiedUntil = m.state.Clock + noticePeriod
	}
	return []Effect{SaveBeforeTimeLimit{EndsAllocation: limit.Near.CanRequeue}}
}

// whileSaving waits for the job to save before its time limit. The job may exit meanwhile, and that is no failure.
func (m *Machine) whileSaving(event Event) []Effect {
	attempt := &m.state.Attempt
	switch event.(type) {
	case Cancelled: // Lightning answers the signal with a requeue of its own, upon which Slurm sends TERM.
		if attempt.Gone {
			return m.finish(attempt.ExitCode)
		}
		m.state.Stage = stageRunning
	case SaveRequestEnded:
		if attempt.Gone {
			return m.endAllocation()
		}
		m.state.Stage = stageKilling
		attempt.KilledForRequeue = !attempt.Exited
		return []Effect{KillForRequeue{}}
	}
	return nil
}

// mustRequeueNow reports whether a job whose time is up is requeued without waiting for its save, its kill or its next
// attempt. Slurm then kills the remaining processes.
func (m *Machine) mustRequeueNow() bool {
	near := m.state.TimeLimit.Near
	if near == nil || !near.CanRequeue || m.cancelled() || m.onlyObserves() {
		return false
	}
	runIsEnding := m.state.Stage == stageFinished || m.state.Stage == stageCordoning
	return !runIsEnding && m.mayHaveTrained()
}

// mayHaveTrained reports whether some attempt of this run has made steps or saved, or may have made steps unseen.
func (m *Machine) mayHaveTrained() bool {
	return m.state.Attempt.Stepped || m.stepsUnknown() || m.state.HasAdvanced || m.state.TimeLimit.Near.HasSaved
}

// endAllocation decides whether the job is requeued, and finishes the run.
func (m *Machine) endAllocation() []Effect {
	attempt := &m.state.Attempt
	answer := m.state.TimeLimit.Answer
	// A job that exits with 0 on the signal cannot be told from one that has finished. The next allocation will show.
	hasFinished := attempt.Exited && attempt.ExitCode == 0 && !answer.Signalled && !attempt.KilledForRequeue
	if m.cancelled() || hasFinished {
		return m.finish(attempt.ExitCode)
	}
	ledger := restart.Ledger{Policy: m.config.Policy, Budget: m.state.Budget}
	lastAttempt := m.describeAttempt()
	lastAttempt.StepsUnknown = !lastAttempt.Stepped && (lastAttempt.StepsUnknown || m.state.TimeLimit.Near.HasSaved)
	if attempt.Exited && attempt.ExitCode != 0 && !attempt.KilledForRequeue {
		lastAttempt.Assessment = attempt.End.Assessment
	}
	decision := ledger.DecideRequeue(restart.Allocation{
		LastAttempt:     lastAttempt,
		AdvancedEarlier: m.state.HasAdvanced,
		Signalled:       answer.Signalled,
		SavedOnRequest:  answer.Saved,
	})
	m.state.Budget = ledger.Budget
	exitCode := ExitRequeued
	if decision.NoRequeueReason != "" {
		exitCode = ExitNotRequeued
	}
	return append([]Effect{EndAllocation{decision}}, m.finish(exitCode)...)
}
