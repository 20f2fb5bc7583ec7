package supervisor

// This file carries out --requeue-before: it watches Slurm's time limit, has the job save, and requeues it.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

const (
	// timeLimitPeriod is the longest time between two readings of the limit, which can be changed while the job runs.
	timeLimitPeriod = 10 * time.Minute
	// timeLimitRetryPeriod follows a reading that has failed.
	timeLimitRetryPeriod = 30 * time.Second
	// minTimeToSave is for a job that makes its first step only just before the limit.
	minTimeToSave        = 5 * time.Second
	endedBeforeTimeLimit = "the time limit was near, so the job was ended"
	leftBeforeTimeLimit  = "the time limit was near, and the job has requeued itself or has been cancelled"
)

// timeLimit is what the loop knows about Slurm's time limit.
type timeLimit struct {
	// end is when the limit passes. It is set once the time of --requeue-before has come.
	end time.Time
	// stopSaving ends the wait for the job's checkpoint. It is nil until the job has been asked for one.
	stopSaving context.CancelFunc
	// askedAbout has the signals after which Slurm has been asked about the limit.
	askedAbout map[syscall.Signal]bool
	// message says how the limit has ended the run, or is empty.
	message string
	// noticeMessage is the message if the run ends soon after a signal that came shortly before the limit.
	noticeMessage string
	// reported is the one of those two messages that the user has had, or is empty.
	reported string
}

// watchTimeLimit tells the machine when the time of --requeue-before has come, and when the limit is about to pass.
func (r *run) watchTimeLimit() {
	before := r.config.RequeueBefore
	if before == 0 {
		return
	}
	guard.Go("watching the time limit", func() {
		limit, isNear := r.awaitTimeLimit(before)
		if !isNear {
			return
		}
		end := time.Now().Add(limit.Left)
		r.post(func() {
			if r.attempt != nil && r.attempt.savingReport.ResubmitsItself {
				r.warn("the time limit is near; RETURNN is set to stop for its resubmission, so it is not requeued")
				return
			}
			r.timeLimit.end = end
			r.handle(machine.TimeLimitNear{
				CanRequeue: limit.CannotRequeueReason == "",
				HasSaved:   r.attempt != nil && r.attempt.savingReport.HasSaved,
			})
		})
		if guard.Sleep(r.ctx, time.Until(end)-shutdownMargin(limit.Left)/2) {
			r.post(func() { r.handle(machine.TimeIsUp{}) })
		}
	})
}

// awaitTimeLimit returns the limit once it is at most the given time away. isNear is false if the run ends first.
func (r *run) awaitTimeLimit(before time.Duration) (limit cordon.TimeLimit, isNear bool) {
	warned := map[string]bool{}
	warnOnce := func(kind, message string) {
		if !warned[kind] && r.ctx.Err() == nil {
			warned[kind] = true
			r.post(func() { r.warnAndNotify(record.WarningTimeLimit, message) })
		}
	}
	var readAt time.Time
	for {
		latest, err := cordon.ReadTimeLimit(r.ctx)
		pause := timeLimitPeriod
		if err == nil {
			limit = latest
			readAt = time.Now()
		} else { // The last reading still holds, unless someone has changed the limit.
			warnOnce("error", err.Error()+"; --requeue-before needs that limit, so stepwatch will try again")
			pause = timeLimitRetryPeriod
		}
		if limit.CannotRequeueReason != "" {
			warnOnce("requeue", "the job will only be asked to save, and not requeued: "+limit.CannotRequeueReason)
		}
		if limit.Limit > 0 && limit.Limit <= before {
			const format = "--requeue-before %s leaves no time to train within the time limit of %s, and is ignored"
			warnOnce("short", fmt.Sprintf(format, report.Duration(before), report.Duration(limit.Limit)))
		} else if limit.Limit > 0 {
			left := limit.Left - time.Since(readAt)
			if left <= before {
				limit.Left = left
				return limit, true
			}
			pause = min(pause, max(left-before, time.Second)) // Slurm counts in whole seconds.
		}
		if !guard.Sleep(r.ctx, pause) {
			return limit, false
		}
	}
}

// shutdownMargin returns how much of the remaining time is reserved for the kill and the requeue.
func shutdownMargin(left time.Duration) time.Duration { return min(left/4, 30*time.Second) }

// saveBeforeTimeLimit asks the job for a checkpoint, and answers the machine with SaveRequestEnded.
func (r *run) saveBeforeTimeLimit(endsAllocation bool) {
	a := r.attempt
	left := time.Until(r.timeLimit.end)
	r.warn(fmt.Sprintf("the time limit is %s away; asking the job to save", report.Duration(left.Round(time.Second))))
	timeout := min(r.config.Cluster.Node.SaveTimeLimit(), max(left-shutdownMargin(left), minTimeToSave))
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	r.timeLimit.stopSaving = cancel
	var rescueOptions *cluster.RescueOptions
	if a.savingReport.OffersRescue {
		rescueOptions = &cluster.RescueOptions{Context: r.rescueContextOfTimeLimit(), JobGoesOn: !endsAllocation}
	}
	a.rescuesUnderWay++
	go func() {
		defer cancel()
		a.saveRequestMu.Lock()
		defer a.saveRequestMu.Unlock()
		var signal cluster.SignalOutcome
		var rescue *record.Rescue
		guard.Run("asking the job to save", func() {
			defer a.onNodes.EndSaving(!endsAllocation)
			signal, rescue = r.askToSave(ctx, a, rescueOptions)
		})
		// A job that makes no more steps may be about to finish, and nothing is gained by ending it early.
		if endsAllocation && signal.Signalled == 0 && !rescue.Saved() {
			guard.Run("waiting for the job's end", func() { a.onNodes.AwaitStep(ctx) })
		}
		r.postFor(a, func() {
			a.rescuesUnderWay--
			r.noteRescue(rescue)
			hasFinished := signal.Signalled == 0 && a.exitCode != nil && *a.exitCode == 0
			if !r.cancelled && !hasFinished {
				r.reportSave(r.describeSave(signal, rescue, endsAllocation))
			}
			r.handle(machine.SaveRequestEnded{
				ForAttempt: a.forAttempt(),
				Signalled:  signal.Signalled > 0,
				Saved:      signal.Saved || rescue.Saved(),
			})
		})
	}()
}

func (r *run) saveSignal() syscall.Signal { return cmp.Or(r.config.SaveSignal, unix.SIGUSR1) }

// rescueContextOfTimeLimit describes a job that is probably healthy. It may also be in a deadlock that has yet to be
// acted on.
func (r *run) rescueContextOfTimeLimit() restart.RescueContext {
	situation := restart.RescueContext{MayBeRunning: true}
	if lastLook := r.lookSinceLastStep(); lastLook.Proof != "" {
		situation.Diagnosis = lastLook.Diagnosis
	}
	return situation
}

// askToSave tries the signal, and then a rescue, unless rescueOptions is nil. A handler may do no more than print
// stacks, so the rescue comes after half the time. If the rescue saves nothing, the signal gets the rest. askToSave
// runs off the loop.
func (r *run) askToSave(
	ctx context.Context, a *attempt, rescueOptions *cluster.RescueOptions,
) (signal cluster.SignalOutcome, rescue *record.Rescue) {
	request := node.SaveRequest{Signal: r.saveSignal(), IsDefaultSignal: r.config.SaveSignal == 0}
	if rescueOptions == nil {
		return a.onNodes.SignalToSave(ctx, request), nil
	}
	deadline, _ := ctx.Deadline()
	firstHalf, cancel := context.WithTimeout(ctx, time.Until(deadline)/2)
	defer cancel()
	signal = a.onNodes.SignalToSave(firstHalf, request)
	hasAnswered := signal.Saved || signal.Writing || signal.Exited
	if !hasAnswered && ctx.Err() == nil {
		rescueOptions.Timeout = time.Until(deadline)
		rescue = a.onNodes.Rescue(a.ctx, *rescueOptions)
	}
	mayStillSave := signal.Signalled > 0 || signal.UnreachableNode != ""
	if mayStillSave && firstHalf.Err() != nil && !rescue.Saved() {
		signal = a.onNodes.SignalToSave(ctx, request)
	}
	return signal, rescue
}

func (r *run) reportSave(description string, isProblem bool) {
	if isProblem {
		r.warnAndNotify(record.WarningTimeLimit, description)
	} else {
		r.warn(description)
	}
}

// describeSave says what the job has saved before its time limit, and whether that is a problem.
func (r *run) describeSave(
	signal cluster.SignalOutcome, rescue *record.Rescue, endsAllocation bool,
) (description string, isProblem bool) {
	name := unix.SignalName(r.saveSignal())
	var problem string
	switch {
	case rescue.Saved():
		return "rescue: " + report.Rescue(*rescue), false
	case signal.UnreachableNode != "":
		return "cannot tell whether the job has saved, since " + signal.UnreachableNode + " does not answer", true
	case signal.Saved:
		return fmt.Sprintf("the job has saved %s on %s", cmp.Or(signal.Path, "a checkpoint"), name), false
	case signal.FoundPath != "" && !signal.Writing:
		const format = "%s has been written since %s; name the job's own checkpoints with --checkpoint"
		return fmt.Sprintf(format, signal.FoundPath, name), false
	case signal.Exited:
		return "the job has exited on " + name + "; " +
			"no checkpoint was seen; if it wrote one, name it with --checkpoint", false
	case signal.Writing:
		return "the job is still saving on " + name + "; it needs a longer --requeue-before", true
	case rescue != nil:
		problem = "rescue: " + report.Rescue(*rescue)
	case signal.Signalled > 0:
		problem = "the job handles " + name + ", but no checkpoint was seen in time"
	default:
		problem = "the job neither handles " + name + " nor offers a rescue"
	}
	if endsAllocation {
		problem += "; it will go on from its last checkpoint, and do the steps since then again"
	}
	return problem, true
}

// endAllocation prepares the requeue that follows the end of the run, or tells the user why there is none.
func (r *run) endAllocation(decision restart.RequeueDecision) {
	r.saveBudget()
	if decision.NoRequeueReason != "" {
		reason := "the job is not requeued, since " + decision.NoRequeueReason
		r.timeLimit.message = endedBeforeTimeLimit + "; " + reason
		r.runOnIncident(r.incidentOfMissingRequeue(reason))
		return
	}
	r.timeLimit.message = endedBeforeTimeLimit + " for a requeue"
	if decision.Warning != "" {
		r.warnAndNotify(record.WarningTimeLimit, decision.Warning)
	}
	r.followUps.Go(func() {
		requeue, err := cordon.PlanRequeue(r.followUpsCtx)
		if err != nil && !errors.Is(err, cordon.ErrNotRunning) {
			r.runOnIncident(r.incidentOfMissingRequeue(err.Error()))
		}
		r.post(func() {
			r.requeue = requeue
			if errors.Is(err, cordon.ErrNotRunning) {
				r.timeLimit.message = leftBeforeTimeLimit
			} else if err != nil {
				r.timeLimit.message = endedBeforeTimeLimit + "; " + err.Error()
			}
		})
	})
}

func (r *run) incidentOfMissingRequeue(reason string) record.Incident {
	return r.newUnstoredIncident(causeTimeLimit, endedBeforeTimeLimit, record.ActionStop, reason)
}
