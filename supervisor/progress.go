package supervisor

import (
	"syscall"
	"time"

	"go.uber.org/zap"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

// pollProgress hands what has happened on the nodes to the machine. It also tells the machine if a panic may have
// hidden some progress.
func (r *run) pollProgress() {
	if !r.jobIsRunning() {
		return
	}
	guard.Run("reading the job's progress", r.handleJobUpdate)
	if r.panics.anyNewInSensing() {
		r.handle(machine.SensingFailed{ForAttempt: r.attempt.forAttempt()})
	}
}

func (r *run) handleJobUpdate() {
	a := r.attempt
	update := a.onNodes.Poll()
	now := time.Now()
	for _, progress := range update.Progress {
		hadStepped := a.progress.stepped()
		hadSteppedSinceLaunch := a.progress.steppedSinceLaunch()
		a.progress.add(progress, now)
		if !hadStepped && a.progress.stepped() {
			r.appendEvent(record.Event{Kind: record.FirstStep, Step: &progress.Step, Time: now})
			r.log.debug("first step", zap.Int("attempt", a.number), zap.Int64("step", progress.Step))
			r.watchForSlowRank()
		} else if !hadSteppedSinceLaunch && a.progress.steppedSinceLaunch() {
			r.appendEvent(record.Event{Kind: record.Progressed, Step: &progress.Step, Time: now})
		}
		if progress.Kind == machine.ProgressRelaunch {
			r.noteRelaunch(now)
		}
		r.handle(progress)
	}
	if !sameTimeout(update.Phase, a.phaseTimeout) {
		a.phaseTimeout = update.Phase
		r.handle(machine.PhaseChanged{ForAttempt: a.forAttempt(), Timeout: update.Phase})
	}
	a.stepSource = update.Source
	r.guardReporting(watchingStepRate, func() { r.watchStepRate(now, update.Counts) })
	r.handleSurvey(update.Survey)
	r.handleWarmUpdate(update.Warm)
	a.origin = update.Origin
	r.guardReporting("checking where the job resumed", r.recordOriginWhenSettled)
	a.savingReport = update.Saving
	if update.Saving.WantsRescue {
		r.rescueAfterFailure()
	}
	if update.NaNLoss != nil {
		r.guardReporting("reporting a loss that is NaN", func() { r.warnOfNaNLoss(*update.NaNLoss) })
	}
	if update.FatalFault.Found() && !a.faultSeen {
		a.faultSeen = true
		r.incidents.AddFault(update.FatalFault)
		r.handle(machine.Faulted{ForAttempt: a.forAttempt(), Fault: update.FatalFault})
	}
	if update.Signal != 0 {
		r.handlePeerSignal(update.Signal)
	}
}

// noteRelaunch records that the launcher has replaced its ranks. Several nodes may report one relaunch, so a report
// is ignored if no step has come since the last one.
func (r *run) noteRelaunch(now time.Time) {
	a := r.attempt
	r.warnOfRescueBeforeRelaunch()
	if !a.progress.steppedSinceLaunch() {
		return
	}
	r.guardReporting("checking where the job resumed", r.recordOrigin)
	r.appendEvent(record.Event{Kind: record.Progressed, Step: a.progress.step, Time: a.progress.lastStepAt})
	r.appendEvent(record.Event{Kind: record.Relaunched, Time: now})
	a.progress.noteRelaunch()
	r.slowdowns.detector.NoteRelaunch()
	a.originRecorded = false
}

func sameTimeout(a, b *time.Duration) bool {
	if a == nil || b == nil {
		return a == b
	}
	return *a == *b
}

// handlePeerSignal takes a signal that the scheduler has sent to a peer. If one peer is told to end, all peers end.
func (r *run) handlePeerSignal(sig syscall.Signal) {
	switch {
	case !node.SignalEndsJob(sig):
		r.handle(machine.Notified{})
	case !r.cancelled:
		r.handleSignal(sig)
	}
}
