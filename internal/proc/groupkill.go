package proc

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// groupKillGap is the longest pause within a groupKill. It is also the longest time between the last signal of a
	// groupKill and a death that the groupKill has caused.
	groupKillGap = 5 * time.Second
	// reapEventDelay is how long the keeper may take to report that it has reaped the sender of a signal.
	reapEventDelay = 50 * time.Millisecond
)

// A groupKill is a series of signals with which the job kills its own process group, as a wrapper script does with
// "trap 'kill 0' EXIT". It is a series because a script that traps TERM with "kill 0" signals itself again and again,
// until its stack overflows.
type groupKill struct {
	sender      int // sender is the pid that has sent the first signal.
	firstSignal time.Time
	lastSignal  time.Time
}

// add extends the series by one signal, or begins a new series if the last signal was too long ago.
func (k *groupKill) add(received receivedSignal) (isNewSeries bool) {
	isNewSeries = received.time.Sub(k.lastSignal) > groupKillGap
	if isNewSeries {
		*k = groupKill{sender: received.sender, firstSignal: received.time}
	}
	k.lastSignal = received.time
	return isNewSeries
}

// detectGroupKill reports whether a signal to a process group is the job's way to end its own processes. Such a signal
// says nothing about what the user wants. If the signal is TERM, it is also recorded as a groupKill.
func (t *Tree) detectGroupKill(received receivedSignal) bool {
	if isSentOnBehalfOfUser(received.signal) && !t.killBegun.Load() {
		return false
	}
	if !t.wasSentByJob(received) {
		return false
	}
	if received.signal == unix.SIGTERM {
		t.recordGroupKill(received)
	}
	return true
}

// isSentOnBehalfOfUser reports whether a job that sends sig to its group acts for the user, and is not just cleaning
// up. That holds for the terminal's signals and the user signals: RETURNN sends INT when its time is nearly up.
func isSentOnBehalfOfUser(sig syscall.Signal) bool {
	isTerminalSignal := EndsJob(sig) && sig != unix.SIGTERM
	return isTerminalSignal || sig == unix.SIGUSR1 || sig == unix.SIGUSR2
}

func (t *Tree) recordGroupKill(received receivedSignal) {
	t.mu.Lock()
	isNewSeries := t.lastGroupKill.add(received)
	t.mu.Unlock()
	if isNewSeries {
		t.Processes() // This scan records which processes were still alive.
	}
}

// wasSentByJob reports whether one of the job's processes has sent a signal. A sender that cannot be identified counts
// as outside the job, because a restart must never undo the user's kill.
func (t *Tree) wasSentByJob(received receivedSignal) bool {
	if received.sender == 0 {
		return false
	}
	if t.contains(received.sender) {
		return true
	}
	if _, err := Find(received.sender); err != nil {
		time.Sleep(reapEventDelay)
	}
	// The first walk up from the sender may have met a parent that was just dying of the same signal.
	return t.contains(received.sender)
}

// DiedOfGroupKill reports whether the command has died of the job's own "kill 0". If so, it also returns the pid of the
// last child that the sender of the kill was seen to start, or 0.
func (t *Tree) DiedOfGroupKill() (lastChild int, died bool) {
	if !isClosed(t.exited) {
		return 0, false
	}
	t.mu.Lock()
	kill := t.lastGroupKill
	t.mu.Unlock()
	diedOfSignal := t.status.Signaled() || ExitCode(t.status) == exitCodeOfSignal(unix.SIGTERM)
	if !diedOfSignal || t.exitTime.Sub(kill.lastSignal) > groupKillGap {
		return 0, false
	}
	return t.history.youngestChild(kill.sender), true
}

// EndedBeforeGroupKill reports whether a process was already gone when the job killed its own group.
func (t *Tree) EndedBeforeGroupKill(pid int) bool {
	remembered, _ := t.history.find(pid)
	t.mu.Lock()
	defer t.mu.Unlock()
	return !remembered.reapedByKeeper && remembered.lastSeen.Before(t.lastGroupKill.firstSignal)
}
