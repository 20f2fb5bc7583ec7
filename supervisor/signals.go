package supervisor

import (
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/report"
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
		if !r.cancelled {
			r.guardReporting("recording an idle job", r.recordIdlenessAtEnd)
		}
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

// minIdlenessAtEnd is the shortest time without progress that is worth recording when a job is told to end.
const minIdlenessAtEnd = 10 * time.Second

// recordIdlenessAtEnd records that a job was standing still when scancel or the time limit came before its timeout.
// Such a hang gets no incident, and would otherwise count as useful time.
func (r *run) recordIdlenessAtEnd() {
	a := r.attempt
	hasIncident := r.incidents.IsOpen() || r.lastIncident != nil && r.lastIncident.Attempt == r.attemptCount
	if !r.jobIsRunning() || !a.progress.stepped() || hasIncident || r.incidents.LastActivity() != diagnose.Idle {
		return
	}
	quiet := r.machine.Quiet()
	if quiet < minIdlenessAtEnd {
		return
	}
	const format = "the job had been idle for %s when it was told to end; stepwatch analyze shows where it was waiting"
	r.appendEvent(record.Event{
		Kind:         record.Warned,
		Warning:      record.WarningStall,
		Message:      fmt.Sprintf(format, report.Duration(quiet)),
		QuietSeconds: quiet.Seconds(),
	})
}
