package supervisor

// This file has a healthy rank save a checkpoint before a failed job is ended.

import (
	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/machine"
)

// noOfferReason is the reason for a job that runs with --rescue, and in which no rank has offered a rescue.
const noOfferReason = "no rank has offered one; --rescue supports only Lightning and Hugging Face's Trainer, " +
	"so call stepwatch.on_rescue"

// rescueBeforeKill makes a rescue if the job offers one. The loop then calls kill.
func (r *run) rescueBeforeKill(kill func()) {
	a := r.attempt
	if !a.savingReport.OffersRescue {
		if r.config.Cluster.Node.RescuesTrainers {
			r.noteRescue(&record.Rescue{Outcome: record.RescueRefused, Reason: noOfferReason})
		}
		kill()
		return
	}
	situation := r.rescueContextOfCrash()
	if r.incidents.IsOpen() {
		stall := r.ensureIncident()
		trigger := diagnose.Trigger(stall.Trigger)
		situation = restart.RescueContext{Diagnosis: stall.Diagnosis, Node: stall.Host}
		situation.MayBeRunning = trigger == diagnose.TriggerRequested || trigger == diagnose.TriggerSilentRank
		if trigger == diagnose.TriggerRequested { // Every look has a cause and culprits, even in a healthy job.
			situation.Diagnosis = diagnose.Diagnosis{}
		}
	}
	r.rescue(situation, kill)
}

// rescueAfterFailure makes a rescue while a rank that has failed, or its launcher, holds up the end of the job.
func (r *run) rescueAfterFailure() {
	a := r.attempt
	if a.rescuesUnderWay > 0 || !r.machine.Watching() {
		return
	}
	situation := r.rescueContextOfCrash()
	r.handle(machine.SavingChanged{ForAttempt: a.forAttempt(), Saving: true})
	r.rescue(situation, func() { r.handle(machine.SavingChanged{ForAttempt: a.forAttempt()}) })
}

// rescueContextOfCrash describes a crash, which has no diagnosis yet. If a collective has timed out, the last look
// knows for which ranks it has waited.
func (r *run) rescueContextOfCrash() restart.RescueContext {
	look := r.lookSinceLastStep()
	return restart.RescueContext{Diagnosis: look.Diagnosis, Node: look.Host, RankHasFailed: true}
}

// lookSinceLastStep returns what the last look has found, or the zero value if the job has made a step since.
func (r *run) lookSinceLastStep() record.Incident {
	look := r.incidents.Warning(machine.Detection{})
	if look.Time.Before(r.attempt.progress.lastStepAt) {
		return record.Incident{}
	}
	return look
}

// rescue makes a rescue off the loop, after any rescue that is under way. The loop then calls next.
func (r *run) rescue(situation restart.RescueContext, next func()) {
	a := r.attempt
	if a.rescue == nil && a.rescuesUnderWay == 0 {
		r.log.warn("asking a healthy rank to save a checkpoint")
	}
	a.rescuesUnderWay++
	options := cluster.RescueOptions{Context: situation, Timeout: r.config.Cluster.Node.SaveTimeLimit()}
	go func() {
		a.saveRequestMu.Lock()
		defer a.saveRequestMu.Unlock()
		var outcome *record.Rescue
		guard.Run("rescuing a checkpoint", func() {
			defer a.onNodes.EndSaving(false)
			outcome = a.onNodes.Rescue(a.ctx, options)
		})
		r.postFor(a, func() {
			a.rescuesUnderWay--
			r.noteRescue(outcome)
			next()
		})
	}()
}

// noteRescue records the outcome of a rescue, which may be nil. It prints nothing.
func (r *run) noteRescue(outcome *record.Rescue) {
	if outcome == nil {
		return
	}
	r.attempt.rescue = outcome
	r.appendEvent(record.Event{Kind: record.RescueEnded, Rescue: outcome})
}

// warnOfRescueBeforeRelaunch prints the last rescue when a launcher has replaced its ranks, since no incident will.
func (r *run) warnOfRescueBeforeRelaunch() {
	if a := r.attempt; a.rescue != nil {
		r.warn("rescue: " + report.Rescue(*a.rescue))
		a.rescue = nil
	}
}
