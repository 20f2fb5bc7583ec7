package supervisor

// This file finds out whether Slurm's time limit is what has ended the run, and says so.

import (
	"cmp"
	"context"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/node"
)

const (
	// timeLimitQueryTimeout is how long the end of a run waits for Slurm to say why the job was signalled.
	timeLimitQueryTimeout = 5 * time.Second
	// sbatchSignalWindow is how long before the limit a signal is assumed to come from sbatch --signal.
	sbatchSignalWindow = 15 * time.Minute
)

// checkSignalAgainstTimeLimit finds out whether a signal has to do with the time limit. Slurm is asked at once, because
// KILL may follow TERM before the job has ended.
func (r *run) checkSignalAgainstTimeLimit(sig syscall.Signal) {
	state := &r.timeLimit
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
	case node.SignalEndsJob(sig) && r.timeLimit.stopSaving != nil && r.timeLimit.message == "":
		r.timeLimit.message = leftBeforeTimeLimit
	case limit.IsRunning && limit.Left <= sbatchSignalWindow:
		const format = "the run has ended after %s, which came %s before Slurm's time limit"
		r.timeLimit.noticeMessage = fmt.Sprintf(format, unix.SignalName(sig), report.Duration(limit.Left)) + remedy
	}
}

// reportTimeLimit prints and records that the time limit has ended the run, if that is so and has not been said.
func (r *run) reportTimeLimit() {
	state := &r.timeLimit
	message := cmp.Or(state.message, state.noticeMessage)
	if message == "" || state.reported != "" || state.message == "" && !r.machine.ToldToExit() {
		return
	}
	state.reported = message
	r.log.warn(message)
	r.appendEvent(record.Event{Kind: record.TimeLimitReached, Message: message})
}
