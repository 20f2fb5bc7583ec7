package node

import (
	"os"
	"syscall"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
)

// Notify subscribes c to the signals that Signal passes on.
func Notify(c chan<- os.Signal) { proc.Notify(c) }

// Ends reports whether a signal that is passed on tells the job to end.
func Ends(sig syscall.Signal) bool { return proc.Ends(sig) }

// Signal passes on a signal that stepwatch has received, and reports whether the signal means anything to the job.
// HUP under nohup does not. The receiver may be nil, between attempts.
func (a *Attempt) Signal(sig syscall.Signal) bool {
	if a == nil {
		var noTree *proc.Tree
		return !noTree.Deaf(sig)
	}
	tree := a.processes.tree
	ignored := tree.Deaf(sig)
	if !ignored && Ends(sig) {
		a.cancelled.Store(true)
	}
	guard.Go("passing on a signal", func() { tree.Forward(sig, a.processes.rankPIDs) })
	return !ignored
}

// Resize passes on a change of the terminal's size.
func (a *Attempt) Resize() { a.output.resize(a.processes.tree.Resized) }
