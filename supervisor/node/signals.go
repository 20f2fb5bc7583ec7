package node

import (
	"os"
	"syscall"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
)

// NotifySignals subscribes c to the signals that Signal passes on.
func NotifySignals(c chan<- os.Signal) { proc.NotifySignals(c) }

// SignalEndsJob reports whether a signal that is passed on tells the job to end.
func SignalEndsJob(sig syscall.Signal) bool { return proc.EndsJob(sig) }

// Signal passes on a signal that stepwatch has received, and reports whether the signal means anything to the job.
// HUP under nohup does not. The receiver may be nil, between attempts.
func (a *Attempt) Signal(sig syscall.Signal) bool {
	if a == nil {
		var noTree *proc.Tree
		return !noTree.IgnoresSignal(sig)
	}
	tree := a.processes.tree
	ignored := tree.IgnoresSignal(sig)
	if !ignored && SignalEndsJob(sig) {
		a.cancelled.Store(true)
	}
	guard.Go("passing on a signal", func() { tree.Forward(sig, a.processes.rankPIDs) })
	return !ignored
}

// Resize passes on a change of the terminal's size.
func (a *Attempt) Resize() { a.output.resize(a.processes.tree.NotifyResize) }
