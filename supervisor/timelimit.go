package supervisor

// This file watches Slurm's time limit. Under --requeue-before it has the job save and requeues it. Without that flag
// it only finds out whether the limit is what has ended the run.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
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
	// The job's time to save ends a quarter of --requeue-before ahead of the limit, and at most maxTimeToEnd ahead.
	maxTimeToEnd = 30 * time.Second
	// minTimeToSave is for a job that makes its first step only just before the limit.
	minTimeToSave = 5 * time.Second
	// timeLimitQueryTimeout is how long the end of a run waits for Slurm to say why the job was signalled.
	timeLimitQueryTimeout = 5 * time.Second
	// noticeBeforeTimeLimit is how long before the limit a signal is taken for the one of sbatch --signal.
	noticeBeforeTimeLimit = 15 * time.Minute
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
	// isReported means that the user has had one of those messages.
	isReported bool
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
			r.handle(machine.TimeLimitNear{CanRequeue: limit.CannotRequeueReason == ""})
		})
		if sleep(r.ctx, time.Until(end)) {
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
			r.postWarning("warning: " + message)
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
			warnOnce("error", err.Error()+"; --requeue-before needs it, and keeps asking")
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
		if !sleep(r.ctx, pause) {
			return limit, false
		}
	}
}

// sleep reports whether the time has passed before ctx has ended.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}

// saveBeforeTimeLimit asks the job for a checkpoint, and answers the machine with SavedBeforeTimeLimit.
func (r *run) saveBeforeTimeLimit(endsAllocation bool) {
	a := r.attempt
	left := time.Until(r.timeLimit.end)
	r.warn(fmt.Sprintf("the time limit is %s away; asking the job to save", report.Duration(left.Round(time.Second))))
	timeout := min(r.config.Cluster.Node.SaveTimeLimit(), max(left-min(left/4, maxTimeToEnd), minTimeToSave))
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	r.timeLimit.stopSaving = cancel
	offersRescue := a.savingReport.OffersRescue
	a.rescuesUnderWay++
	go func() {
		defer cancel()
		a.saving.Lock()
		defer a.saving.Unlock()
		var signal cluster.SignalOutcome
		var rescue *record.Rescue
		guard.Run("asking the job to save", func() {
			defer a.onNodes.EndSaving(!endsAllocation)
			signal, rescue = r.askToSave(ctx, a, offersRescue, endsAllocation)
		})
		r.postFor(a, func() {
			a.rescuesUnderWay--
			if rescue != nil {
				a.rescue = rescue
				r.appendEvent(record.Event{Kind: record.Rescued, Rescue: rescue})
			}
			if !r.cancelled {
				r.warn(r.describeSave(signal, rescue, endsAllocation))
			}
			r.handle(machine.SavedBeforeTimeLimit{
				ForAttempt: a.forAttempt(),
				Signalled:  signal.Signalled > 0,
				Saved:      signal.Saved || rescue.Saved(),
			})
		})
	}()
}

func (r *run) saveSignal() syscall.Signal { return cmp.Or(r.config.SaveSignal, unix.SIGUSR1) }

// askToSave tries the signal, and then a rescue. A handler may do no more than print stacks, so the signal gets only
// half the time if a rescue can follow. It runs off the loop.
func (r *run) askToSave(
	ctx context.Context, a *attempt, offersRescue, endsAllocation bool,
) (cluster.SignalOutcome, *record.Rescue) {
	deadline, _ := ctx.Deadline()
	signalCtx := ctx
	if offersRescue {
		var cancel context.CancelFunc
		signalCtx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	request := node.SaveRequest{Signal: r.saveSignal(), IsDefault: r.config.SaveSignal == 0}
	signal := a.onNodes.SignalToSave(signalCtx, request)
	if signal.Saved || signal.Exited || signal.Writing || !offersRescue || ctx.Err() != nil {
		return signal, nil
	}
	return signal, a.onNodes.Rescue(a.ctx, cluster.RescueOptions{
		Occasion:  restart.RescueOccasion{MayBeRunning: true},
		Timeout:   time.Until(deadline),
		JobGoesOn: !endsAllocation,
	})
}

// describeSave tells the user what the job has saved before its time limit.
func (r *run) describeSave(signal cluster.SignalOutcome, rescue *record.Rescue, endsAllocation bool) string {
	name := unix.SignalName(r.saveSignal())
	var problem string
	switch {
	case rescue.Saved():
		return "rescue: " + report.Rescue(*rescue)
	case signal.Saved:
		return fmt.Sprintf("the job has saved %s on %s", cmp.Or(signal.Path, "a checkpoint"), name)
	case signal.Exited:
		return "the job has exited on " + name + "; no checkpoint was seen, which --checkpoint can help with"
	case signal.Writing:
		return "warning: the job is still saving on " + name + "; it needs a longer --requeue-before"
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
	return "warning: " + problem
}

// endAllocation prepares the requeue that follows the end of the run, or tells the user why there is none.
func (r *run) endAllocation(refusal string) {
	r.saveBudget()
	if refusal != "" {
		r.giveUpAtTimeLimit("the job is not requeued, since " + refusal)
		return
	}
	r.timeLimit.message = "the time limit was near, so the job was ended and requeued"
	r.followUps.Go(func() {
		requeue, err := cordon.PlanRequeue(r.followUpsCtx)
		r.post(func() {
			r.requeue = requeue
			if errors.Is(err, cordon.ErrNotRunning) {
				r.timeLimit.message = "the time limit was near, and the job has left its allocation: " + err.Error()
			} else if err != nil {
				r.warn("warning: " + err.Error())
				r.timeLimit.message = "the time limit was near, so the job was ended; " + err.Error()
			}
		})
	})
}

func (r *run) giveUpAtTimeLimit(reason string) {
	const summary = "the time limit was near, so the job was ended"
	r.timeLimit.message = summary + "; " + reason
	r.notify(diagnose.TimeLimit, record.Incident{Action: record.ActionStop, Reason: reason}, summary)
}

// askIfTimeIsUp finds out whether a signal has to do with the time limit. Slurm is asked at once, because KILL may
// follow TERM before the job has ended.
func (r *run) askIfTimeIsUp(sig syscall.Signal) {
	state := &r.timeLimit
	if state.stopSaving != nil && node.SignalEndsJob(sig) {
		state.stopSaving()
	}
	if cordon.SlurmJobID() == "" || state.askedAbout[sig] || r.isLeaderlessAgent() {
		return
	}
	state.askedAbout[sig] = true
	r.followUps.Go(func() {
		ctx, cancel := context.WithTimeout(r.ctx, timeLimitQueryTimeout)
		defer cancel()
		limit, err := cordon.ReadTimeLimit(ctx)
		if err == nil && limit.Limit > 0 {
			r.post(func() { r.noteSignalNearTimeLimit(sig, limit) })
		}
	})
}

func (r *run) noteSignalNearTimeLimit(sig syscall.Signal, limit cordon.TimeLimit) {
	var remedy string
	if r.config.RequeueBefore == 0 {
		remedy = "; with --requeue-before, stepwatch has the job save in time and requeues it"
	}
	switch {
	case node.SignalEndsJob(sig) && (limit.TimedOut || limit.Left <= 0):
		const format = "Slurm's time limit of %s has ended the run"
		r.timeLimit.message = fmt.Sprintf(format, report.Duration(limit.Limit)) + remedy
		r.reportTimeLimit()
	case limit.IsRunning && limit.Left <= noticeBeforeTimeLimit:
		const format = "the run has ended after %s, which came %s before Slurm's time limit"
		r.timeLimit.noticeMessage = fmt.Sprintf(format, unix.SignalName(sig), report.Duration(limit.Left)) + remedy
	}
}

// reportTimeLimit prints and records that the time limit has ended the run, if that is so and has not been said.
func (r *run) reportTimeLimit() {
	state := &r.timeLimit
	message := cmp.Or(state.message, state.noticeMessage)
	if message == "" || state.isReported || state.message == "" && !r.machine.ToldToExit() {
		return
	}
	state.isReported = true
	r.log.warn(message)
	r.appendEvent(record.Event{Kind: record.TimeLimitReached, Message: message})
}
