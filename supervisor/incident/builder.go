// Package incident puts an incident together from the judgements of an attempt and the machine's decisions. It is
// pure, and the event loop and a replay share it, so both give the same account of the same evidence. Begin with
// Builder.
package incident

import (
	"cmp"
	"slices"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

// Builder remembers what has been learnt about the current attempt, and holds the incident that is open. The
// incidents that it returns are not redacted yet.
type Builder struct {
	// host is the leader's node, which an incident names unless it blames another node.
	host    string
	attempt int
	// draft is the incident that the last look would become, if the job stayed as it was then.
	draft record.Incident
	// lastWork is the activity that the last look has found.
	lastWork diagnose.Work
	// emptyDraft is the value of draft in a quiet period that has had no look.
	emptyDraft record.Incident
	// memory has what the earlier looks of the quiet period have shown.
	memory diagnose.StallMemory
	// fault is the fault of the hardware that is ending the attempt.
	fault probes.Fault
	// exit explains the end of the attempt's processes, and survivors are those that outlived SIGKILL.
	exit      diagnose.Judgement
	survivors []stacks.Process
	// open is nil between two incidents.
	open *record.Incident
}

// NewBuilder returns a builder for one attempt. The check before the first launch counts as attempt 0.
func NewBuilder(host string, attempt int, now time.Time) *Builder {
	emptyDraft := FromJudgement(host, attempt, diagnose.Judgement{}, now)
	return &Builder{host: host, attempt: attempt, draft: emptyDraft, emptyDraft: emptyDraft}
}

// FromJudgement returns the incident that one look shows, with no trigger and no action.
func FromJudgement(host string, attempt int, judgement diagnose.Judgement, now time.Time) record.Incident {
	incident := record.NewIncident(now, judgement.Diagnosis, judgement.Processes)
	incident.Attempt = attempt
	incident.Host = cmp.Or(judgement.Diagnosis.Node, host)
	incident.Phases = judgement.Phases
	return incident
}

// AddLook takes the judgement of a look, and returns it as the earlier looks of the quiet period have revised it.
func (b *Builder) AddLook(judgement diagnose.Judgement, now time.Time) diagnose.Judgement {
	judgement = b.memory.ReviseLook(judgement)
	b.draft = FromJudgement(b.host, b.attempt, judgement, now)
	b.draft.Work = judgement.Work.Reason
	b.lastWork = judgement.Work
	return judgement
}

// ForgetLook is called when the job advances again. A fault of the hardware can end an attempt without a new look,
// and its incident must not show the stacks of an earlier pause.
func (b *Builder) ForgetLook() {
	b.draft = b.emptyDraft
	b.lastWork = diagnose.Work{}
}

// ForgetStall is called once the job has advanced for so long that its last pause can explain no exit.
func (b *Builder) ForgetStall() { b.memory = diagnose.StallMemory{} }

// AddFault takes the fault of the hardware with which the attempt cannot go on.
func (b *Builder) AddFault(fault probes.Fault) { b.fault = fault }

// AddLaunchFailure takes the reason why the attempt's command could not be started.
func (b *Builder) AddLaunchFailure(problem string) {
	b.exit.Diagnosis = diagnose.ExplainLaunchFailure(problem)
}

// AddEnd takes the judgement of the attempt's exit, and the processes that outlived SIGKILL. It returns that judgement
// as the looks before the exit have revised it. The kernels that the kill has found revise the open incident in turn.
func (b *Builder) AddEnd(exit diagnose.ExitJudgement, survivors []stacks.Process) diagnose.ExitJudgement {
	b.exit = b.memory.ReviseExit(exit.Diagnosis)
	b.survivors = survivors
	exit.Diagnosis = b.exit.Diagnosis
	if b.open == nil {
		return exit
	}
	if revised, changed := b.open.WithKernels(exit.Kernels); changed {
		b.open.Diagnosis = revised
		b.open.Host = cmp.Or(revised.Node, b.open.Host)
		exit.Diagnosis = revised
		exit.RevisesStall = true
	}
	return exit
}

// AddHealth adds the nodes' health to the incident. It returns the fault on which the decision depends, if any.
func (b *Builder) AddHealth(health host.Report, now time.Time) probes.Fault {
	incident := b.Ensure(now)
	incident.Survivors = b.survivors
	b.survivors = nil
	incident.AddHealth(health)
	return cmp.Or(health.Fault(), b.fault)
}

// ExitDiagnosis explains the exit of the attempt's command, whether or not that exit has become an incident.
func (b *Builder) ExitDiagnosis() diagnose.Diagnosis { return b.exit.Diagnosis }

// UnreportedSurvivors returns the processes that outlived SIGKILL, unless an incident lists them.
func (b *Builder) UnreportedSurvivors() []stacks.Process { return b.survivors }

// Warning returns the incident that a stall would become, and opens none.
func (b *Builder) Warning(detection machine.Detection) record.Incident {
	return withDetection(b.draft, detection)
}

// LastActivity returns what the last look of the current quiet period has found. It is unknown without such a look.
func (b *Builder) LastActivity() diagnose.Activity { return b.lastWork.Activity }

// WorkingRank returns the rank that the last look found at work. If the look found none, it returns the first rank that
// waits for no other, or else any rank. The result is nil if the look has seen no rank.
func (b *Builder) WorkingRank() *diagnose.WorkingRank {
	groups := b.draft.Groups
	if b.lastWork.WorkingRank != nil || len(groups) == 0 {
		return b.lastWork.WorkingRank
	}
	group := groups[max(slices.IndexFunc(groups, func(group diagnose.Group) bool { return group.Waits == "" }), 0)]
	return &diagnose.WorkingRank{Rank: group.Ranks[0], Location: group.Location}
}

// Open begins an incident with the last look. The caller may add to the incident until Close.
func (b *Builder) Open(detection machine.Detection, now time.Time) *record.Incident {
	incident := withDetection(b.draft, detection)
	if detection.Trigger == diagnose.TriggerFault {
		// The job was not stalled, so of the look's diagnosis only the stacks mean anything.
		stacksOnly := diagnose.Diagnosis{Culprits: []int{}, Groups: slices.Clone(incident.Groups)}
		incident.Diagnosis = stacksOnly.WithFault(b.fault)
		incident.Time = now
	}
	b.open = &incident
	return b.open
}

// KernelMayHang reports whether the open incident may come from a GPU kernel that does not end. Every look has a cause,
// even a look at a healthy job that is restarted on request. Such a job must keep its GPU, to save on TERM.
func (b *Builder) KernelMayHang() bool {
	if b.open == nil || !b.open.Cause.MayHangOnGPU() || b.open.Proof != "" {
		return false
	}
	switch diagnose.Trigger(b.open.Trigger) {
	case diagnose.TriggerIdle, diagnose.TriggerSilentRank:
		return true
	case diagnose.TriggerBusy:
		return b.lastWork.GPUBusyInSameCall
	default:
		return false
	}
}

// IsOpen reports whether an incident has begun and has yet to be closed.
func (b *Builder) IsOpen() bool { return b.open != nil }

// Ensure returns the open incident, and first opens one with the diagnosis of the exit if none is open. The machine
// opens no incident for a crash or an unhealthy node, because those leave no stacks to look at.
func (b *Builder) Ensure(now time.Time) *record.Incident {
	if b.open == nil {
		b.open = new(FromJudgement(b.host, b.attempt, b.exit, now))
	}
	return b.open
}

// Close returns the finished incident, with the machine's decision.
func (b *Builder) Close(closed machine.CloseIncident, now time.Time) record.Incident {
	incident := *b.Ensure(now)
	b.open = nil
	if incident.Trigger == "" {
		incident = withDetection(incident, closed.Detection)
	}
	incident.Action = record.Action(closed.Decision.Action)
	incident.Reason = closed.Decision.Reason
	return incident
}

// withDetection adds what made the machine act.
func withDetection(incident record.Incident, detection machine.Detection) record.Incident {
	incident.Trigger = string(detection.Trigger)
	incident.SilentRanks = detection.SilentRanks
	if detection.Stepped {
		incident.Step = &detection.Step
	}
	incident.StepsUnknown = detection.StepsUnknown || !detection.Stepped && detection.ExternalLauncher != ""
	if detection.ExternalLauncher != "" && detection.Trigger != diagnose.TriggerCrashed {
		incident.Diagnosis = diagnose.ExplainUnseenRanks(detection.ExternalLauncher)
	}
	if detection.Trigger == diagnose.TriggerCrashed {
		incident.ExitCode = &detection.ExitCode
	} else {
		incident.QuietSeconds = detection.Quiet.Seconds()
	}
	if detection.Trigger == diagnose.TriggerSilentRank {
		incident.Diagnosis = incident.WithSilentRanks(detection.SilentRanks)
	}
	if detection.Trigger != diagnose.TriggerBusy {
		incident.Work = ""
	}
	return incident
}
