package machine

import (
	"cmp"

	"stepwatch/diagnose"
	"stepwatch/restart"
)

// This file follows a failed attempt from the kill to the decision about what comes next.

// detect describes the attempt as it is now.
func (m *Machine) detect(trigger diagnose.Trigger) Detection {
	attempt := &m.state.Attempt
	quiet := m.Quiet()
	if m.stepsUnknown() { // The job may have made steps for as long as it has worked.
		quiet = m.state.Clock - m.state.Watch.ActiveAt
	}
	return Detection{
		Attempt:          attempt.Number,
		Trigger:          trigger,
		Quiet:            quiet,
		Stepped:          attempt.Stepped,
		Step:             attempt.LastStep,
		StepsUnknown:     m.stepsUnknown(),
		ExternalLauncher: attempt.Visibility.ExternalLauncher,
		ExitCode:         attempt.ExitCode,
	}
}

// killAttempt kills a job that has stalled, runs on failed hardware, or is to be restarted on request.
func (m *Machine) killAttempt(detection Detection, assessment diagnose.Assessment) []Effect {
	m.state.Watch.FaultDeadline = 0
	if m.onlyObserves() {
		m.state.Watch.Reported = true
		return []Effect{OpenIncident{detection}, CloseIncident{Detection: detection, Decision: m.observedDecision()}}
	}
	m.state.Stage = stageKilling
	if m.state.Attempt.Exited {
		return []Effect{Kill{Leftovers: true}}
	}
	if detection.Trigger == diagnose.TriggerFault {
		assessment = diagnose.Diagnosis{Cause: diagnose.GPUFault}.Assess()
	}
	m.state.Attempt.Detection = detection
	m.state.Attempt.Assessment = assessment
	return []Effect{OpenIncident{detection}, Kill{Rescue: m.state.Attempt.Stepped && !m.cancelled()}}
}

// processesGone finishes a run whose job has ended for good, and has the nodes probed after any other end.
func (m *Machine) processesGone(end ProcessesGone) []Effect {
	attempt := &m.state.Attempt
	if m.state.TimeLimit.endsAllocation() {
		return m.endAllocation()
	}
	endedByItself := attempt.Detection.Trigger == ""
	if endedByItself {
		if !m.isFailure(end) {
			return m.finish(attempt.ExitCode)
		}
		attempt.Detection = m.detect(diagnose.TriggerCrashed)
	}
	if endedByItself || end.RevisesStall {
		attempt.Assessment = end.Assessment
	}
	if m.onlyObserves() {
		closed := CloseIncident{Detection: attempt.Detection, Decision: m.observedDecision()}
		return append([]Effect{closed}, m.finish(attempt.ExitCode)...)
	}
	if endedByItself && !m.consultsRestartPolicy(end) {
		attempt.Decision = restart.Decision{Action: restart.Stop, Reason: m.whyNoRestart()}
		return m.closeIncident(false)
	}
	m.state.Stage = stageProbing
	return []Effect{Probe{Cause: attempt.Assessment.Cause}}
}

// isFailure reports whether a job that has ended by itself gets an incident. A command that has loaded no framework
// and fails in its first attempt gets none.
func (m *Machine) isFailure(end ProcessesGone) bool {
	attempt := &m.state.Attempt
	switch {
	case m.ToldToExit() || end.EndedFromOutside:
		return false
	case m.consultsRestartPolicy(end):
		return true
	case attempt.ExitCode == 0:
		return end.FailureHidden
	}
	return attempt.Visibility.HasFramework || m.isRestart()
}

// isRestart reports whether the attempt follows a failure, in this run or before a requeue.
func (m *Machine) isRestart() bool {
	return m.state.Attempt.Number > 1 || m.state.Budget.Previous.FailureKey != ""
}

// consultsRestartPolicy reports whether the restart policy is asked about a job that has ended by itself.
func (m *Machine) consultsRestartPolicy(end ProcessesGone) bool {
	mayHaveFailedToResume := len(m.state.Budget.HalfWritten) > 0 && m.state.Attempt.ExitCode != 0
	if end.Resume.Epochs.Unfinished() || mayHaveFailedToResume {
		return true
	}
	rewroteCheckpointTwice := end.Resume.Saved && m.state.Budget.Previous.SavedEarly
	hasGotPastStart := m.state.Attempt.Stepped || m.stepsUnknown() || end.Resume.SavedNew || end.Resume.SavedLate
	errorIsKnown := end.Assessment.Transient || end.Assessment.NeedsExplaining
	// A failure before the first step is most likely a typo, and the user is waiting to see the error.
	likelyTypo := !hasGotPastStart && !rewroteCheckpointTwice && end.Survivors == 0 && !errorIsKnown && !end.StartedWarm
	return m.state.Attempt.ExitCode != 0 && !likelyTypo
}

// whyNoRestart explains the end of a job about which the restart policy is not asked.
func (m *Machine) whyNoRestart() string {
	attempt := &m.state.Attempt
	if attempt.ExitCode == 0 {
		return "the command has exited with 0, so it is not restarted; " +
			"to pass a failure on, start your script with set -e -o pipefail"
	}
	return cmp.Or(attempt.Assessment.NoRetryReason, "it has failed before its first step, so it is not restarted")
}

// launchFailed ends the run. If this launch was a restart, the failure gets an incident, because the user has last been
// told that the job would go on.
func (m *Machine) launchFailed(e LaunchFailed) []Effect {
	attempt := &m.state.Attempt
	if !m.isRestart() || m.cancelled() {
		return m.finish(e.Code)
	}
	attempt.ExitCode = e.Code
	attempt.Detection = m.detect(diagnose.TriggerCrashed)
	attempt.Decision = restart.Decision{Action: restart.Stop, Reason: "the command cannot be started again"}
	return m.closeIncident(false)
}

// probed asks the restart ledger what to do, now that the nodes have been probed.
func (m *Machine) probed(e Probed) []Effect {
	attempt := &m.state.Attempt
	ledger := restart.Ledger{Policy: m.config.Policy, Budget: m.state.Budget}
	failure := m.describeAttempt()
	failure.Fault = e.Fault
	attempt.Decision = ledger.Decide(failure)
	var setAside []Effect
	if attempt.Decision.SetAside {
		setAside = []Effect{SetAside{Checkpoints: m.state.Budget.HalfWritten}}
	}
	m.state.HasAdvanced = m.state.HasAdvanced || m.state.Budget.ProvesProgress(failure)
	m.state.Budget = ledger.Budget
	if !attempt.End.StartedWarm {
		m.state.LastColdFailureKey = attempt.Assessment.FailureKey
	}

	if attempt.Decision.Action == restart.Cordon {
		m.state.Stage = stageCordoning
		return []Effect{ReserveCordon{}}
	}
	return append(m.closeIncident(attempt.Decision.Action == restart.Restart), setAside...)
}

// describeAttempt tells the restart policy how far the attempt has come, and how it has ended.
func (m *Machine) describeAttempt() restart.Failure {
	attempt := &m.state.Attempt
	return restart.Failure{
		Assessment:          attempt.Assessment,
		ResumeEvidence:      attempt.End.Resume,
		Stepped:             attempt.Stepped,
		StepsUnknown:        m.stepsUnknown(),
		ActiveTime:          m.state.Watch.ActiveAt - attempt.StartedAt,
		BestStep:            attempt.BestStep,
		LastStep:            attempt.LastStep,
		SteppingTime:        attempt.LastStepAt - attempt.FirstStepAt,
		Crashed:             attempt.Detection.Trigger == diagnose.TriggerCrashed,
		Requested:           attempt.Detection.Trigger == diagnose.TriggerRequested,
		Cancelled:           m.cancelled(),
		StartedWarm:         attempt.End.StartedWarm,
		LastColdFailureKey:  m.state.LastColdFailureKey,
		Survivors:           attempt.End.Survivors,
		CannotRestartReason: attempt.End.CannotRestartReason,
	}
}

// cordonReserved cordons the node if the job may do that. If not, a job that has yet to start is launched on this
// node, and any other job is stopped.
func (m *Machine) cordonReserved(e CordonReserved) []Effect {
	attempt := &m.state.Attempt
	if e.Refusal == "" {
		continues := e.Spare && !m.cancelled()
		if continues {
			attempt.Decision.Reason += "; a spare node takes its place"
		}
		return m.closeIncident(continues)
	}
	if attempt.Detection.Trigger == diagnose.TriggerUnfit && !m.cancelled() {
		decision := restart.Decision{Action: restart.None, Reason: e.Refusal + ", so the job starts here all the same"}
		closed := CloseIncident{Detection: attempt.Detection, Decision: decision}
		return append([]Effect{closed}, m.launch()...)
	}
	reason := attempt.Decision.Reason + "; the node is not cordoned, since " + e.Refusal
	attempt.Decision = restart.Decision{Action: restart.Stop, Reason: reason}
	return m.closeIncident(false)
}

// closeIncident announces the decision, and then either waits for the next launch or finishes the run.
func (m *Machine) closeIncident(continues bool) []Effect {
	attempt := &m.state.Attempt
	effects := []Effect{CloseIncident{Detection: attempt.Detection, Decision: attempt.Decision, Continues: continues}}
	switch {
	case continues:
		m.state.Stage = stageBackoff
		m.state.NextLaunchAt = m.state.Clock + attempt.Decision.Delay
		return effects
	case attempt.Decision.Action == restart.Cordon:
		return append(effects, m.finish(ExitCordoned)...)
	case attempt.Detection.Trigger == diagnose.TriggerCrashed:
		return append(effects, m.finish(attempt.ExitCode)...)
	}
	return append(effects, m.finish(ExitStalled)...)
}
