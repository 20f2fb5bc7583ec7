package supervisor

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

// mayMeanNewWindowSize includes SIGCONT, because the window may have changed while stepwatch was stopped.
func mayMeanNewWindowSize(sig syscall.Signal) bool {
	return sig == unix.SIGWINCH || sig == unix.SIGCONT
}

// handleSignal passes a signal on to the job, and tells the machine what the signal means.
func (r *run) handleSignal(sig syscall.Signal) {
	if mayMeanNewWindowSize(sig) {
		if r.attempt != nil && r.attempt.onNodes.Local() != nil {
			r.attempt.onNodes.Local().Resize()
		}
		return
	}
	if concernsJob := r.nodes.Signal(sig); !concernsJob {
		return
	}
	name := diagnose.DescribeExit(0, sig)
	r.appendEvent(record.Event{Kind: record.Signalled, Message: "received " + name})
	r.checkSignalAgainstTimeLimit(sig)
	switch {
	case node.SignalEndsJob(sig):
		r.cancelled = true
		r.cancelPendingLaunch(sig)
		if r.timeLimit.stopSaving != nil {
			r.timeLimit.stopSaving()
		}
		r.handle(machine.Cancelled{Signal: int(sig)})
	case r.launching == nil && !r.jobIsRunning():
		r.warn(fmt.Sprintf("%s came between two attempts, and reached nobody", name))
	default:
		r.handle(machine.Notified{})
	}
}
