package proc

import (
	"os"
	"os/signal"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Signals come to the process as a whole, so these variables are global.
var (
	// supervisorReceiver is the receiver that NotifySignals has made, or nil.
	supervisorReceiver atomic.Pointer[signalReceiver]
	// latestTree is the tree that was started last, or nil.
	latestTree atomic.Pointer[Tree]
)

// NotifySignals subscribes c to the signals that must be forwarded to the job. It leaves out the signals with which the
// job only cleans up after itself. The supervisor calls NotifySignals once.
func NotifySignals(c chan<- os.Signal) {
	receiver, err := newSignalReceiver(func(received receivedSignal) {
		if received.signal == unix.SIGTSTP {
			// TSTP is caught only while the job control of a tree asks for it.
			latestTree.Load().jobControl.suspend(received)
			return
		}
		if isForEventLoop(received, latestTree.Load()) {
			select {
			case c <- received.signal:
			default:
			}
		}
	})
	if err != nil {
		// There is no descriptor left for the receiver's pipe, so the senders stay unknown.
		for _, sig := range endingSignals {
			signal.Notify(c, sig)
		}
		return
	}
	receiver.catchForwardedSignals()
	supervisorReceiver.Store(receiver)
}

// isForEventLoop reports whether a signal that the supervisor has received should go to the event loop. The tree is nil
// before the first attempt.
func isForEventLoop(received receivedSignal, t *Tree) bool {
	if received.fromKernel {
		// An ALRM comes from a timer that was set before our exec, so it is meant for the job. Signals such as XCPU and
		// VTALRM are about our own use of the CPU.
		return EndsJob(received.signal) || received.signal == unix.SIGALRM
	}
	if t == nil {
		return true
	}
	// A job that aims a signal at us alone wants the run to end, unless we are already killing the job.
	if !t.killBegun.Load() && t.witness.Load().didNotReceive(received) {
		return true
	}
	return !t.detectGroupKill(received)
}

// onSignalToOurGroup is the signalObserver of the witness in our own process group.
func (t *Tree) onSignalToOurGroup(received receivedSignal) (addToLog bool) {
	switch received.signal {
	case unix.SIGTTIN, unix.SIGTTOU:
		if received.fromKernel {
			t.jobControl.onOurGroupNeedsTerminal()
		}
		return false
	case unix.SIGTSTP, unix.SIGCONT, unix.SIGWINCH, unix.SIGKILL:
		return false
	default:
		if received.fromKernel {
			t.terminalSignals.add(received.signal)
		}
		return !t.detectGroupKill(received)
	}
}

// AwaitSignals returns once all signals that have been sent so far have been handled, and are in the channel of
// NotifySignals if they belong there. The event loop thereby learns of a signal that has killed the job before it
// learns of the exit.
func (t *Tree) AwaitSignals() {
	_, jobWitness := t.jobControl.jobGroupAndWitness()
	jobWitness.catchUp()
	t.witness.Load().catchUp()
	if receiver := supervisorReceiver.Load(); receiver != nil {
		receiver.awaitHandled()
	}
}

// DieIfInterrupted kills this process with INT if the run's exit code stands for that signal. A shell shows 130 either
// way, but the shell abandons a loop or a script only if its command has died of Ctrl-C. A job that has exited with 130
// by its own choice has handled the signal, and so the shell must go on.
func DieIfInterrupted(exitCode int) {
	if exitCode != exitCodeOfSignal(unix.SIGINT) {
		return
	}
	if t := latestTree.Load(); t != nil && t.exitedWith(exitCode) {
		return
	}
	raise(unix.SIGINT)
}
