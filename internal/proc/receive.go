package proc

import (
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Signals come to the process as a whole, so these are global.
var (
	// supervisorReceiver is set by Notify.
	supervisorReceiver atomic.Pointer[receiver]
	// latestTree is the tree that was started last.
	latestTree atomic.Pointer[Tree]
)

// Notify subscribes c to the signals that are passed on to the job, less those with which the job only
// cleans up after itself. The supervisor calls it once.
func Notify(c chan<- os.Signal) {
	r, err := newReceiver(func(a arrival) {
		if !shouldPassOn(a) {
			return
		}
		select {
		case c <- a.signal:
		default:
		}
	})
	if err != nil { // there is no descriptor left, so the senders stay unknown
		for _, sig := range endingSignals {
			signal.Notify(c, sig)
		}
		return
	}
	r.catchPassedOn()
	supervisorReceiver.Store(r)
}

// shouldPassOn reports whether a signal that the supervisor has received should go to the event loop. It
// handles TSTP itself.
func shouldPassOn(a arrival) bool {
	t := latestTree.Load()
	switch {
	case a.signal == unix.SIGTSTP: // this is caught only while a tree asks for it
		t.jobControl.suspend(a)
		return false
	case a.fromKernel:
		// An ALRM comes from a timer that was set before our exec, so it is meant for the job. Signals such
		// as XCPU and VTALRM are about our own use of the CPU.
		return Ends(a.signal) || a.signal == unix.SIGALRM
	case t == nil:
		return true
	}
	// A job that aims a signal at us alone wants the run to end, unless we are already killing the job.
	if !t.ending.Load() && t.witness.Load().missed(a) {
		return true
	}
	return !t.noteGroupKill(a)
}

// noteGroupKill reports whether a signal to a process group is the job's way to end its own processes, as
// with "trap 'kill 0' EXIT". Such a signal says nothing about what the user wants.
//
// A job that sends its group one of the terminal's signals or a user signal acts on the user's behalf:
// RETURNN sends INT when its time is nearly up.
func (t *Tree) noteGroupKill(a arrival) bool {
	speaksForUser := a.signal != unix.SIGTERM && Ends(a.signal) || a.signal == unix.SIGUSR1 || a.signal == unix.SIGUSR2
	if speaksForUser && !t.ending.Load() || !t.isSender(a) {
		return false
	}
	if a.signal == unix.SIGTERM {
		t.rememberGroupKill(a)
	}
	return true
}

// A groupKill is a series of signals with which the job kills its process group. A script that traps TERM with
// "kill 0" sends them until its stack overflows.
type groupKill struct {
	sender       int
	began, ended time.Time
}

// groupKillGap is the longest pause within a groupKill, and between its end and a death that it has caused.
const groupKillGap = 5 * time.Second

func (t *Tree) rememberGroupKill(a arrival) {
	t.mu.Lock()
	isNew := a.time.Sub(t.groupKill.ended) > groupKillGap
	if isNew {
		t.groupKill = groupKill{sender: a.sender, began: a.time}
	}
	t.groupKill.ended = a.time
	t.mu.Unlock()
	if isNew {
		t.Processes() // the scan records which processes were still alive
	}
}

// senderPatience is how long the keeper may take to tell that it has reaped the sender of a signal.
const senderPatience = 50 * time.Millisecond

// isSender reports whether one of the job's processes has sent a signal. A sender that cannot be identified
// counts as outside the job, since a restart must never undo the user's kill.
func (t *Tree) isSender(a arrival) bool {
	if a.sender == 0 {
		return false
	}
	if t.contains(a.sender) {
		return true
	}
	if _, err := Find(a.sender); err != nil {
		time.Sleep(senderPatience)
	}
	// The first walk up from the sender may have met a parent that was just dying of the same signal.
	return t.contains(a.sender)
}

// observeOurGroup is the observer of the witness in our own process group.
func (t *Tree) observeOurGroup(a arrival) bool {
	switch a.signal {
	case unix.SIGTTIN, unix.SIGTTOU:
		if a.fromKernel {
			t.jobControl.ourGroupNeedsTerminal()
		}
		return false
	case unix.SIGTSTP, unix.SIGCONT, unix.SIGWINCH, unix.SIGKILL:
		return false
	default:
		if a.fromKernel {
			t.fromTerminal.add(a.signal)
		}
		return !t.noteGroupKill(a)
	}
}

// AwaitSignals returns once the signals that have been sent so far have been handled, and are in the channel
// of Notify if they belong there. A signal that has killed the job is thereby known before that death.
func (t *Tree) AwaitSignals() {
	_, jobWitness := t.jobControl.group()
	jobWitness.catchUp()
	t.witness.Load().catchUp()
	if r := supervisorReceiver.Load(); r != nil {
		r.awaitHandled()
	}
}

// DieIfInterrupted kills this process with INT if the run's exit code stands for that signal. A shell
// shows 130 either way, but it abandons a loop or a script only if its command has died of Ctrl-C. A job
// that has exited with 130 by its own choice has handled the signal, and so the shell goes on.
func DieIfInterrupted(code int) {
	if code != 128+int(unix.SIGINT) {
		return
	}
	if t := latestTree.Load(); t != nil && t.exitedWith(code) {
		return
	}
	raise(syscall.SIGINT)
}
