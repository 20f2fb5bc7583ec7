package node

import (
	"syscall"

	"stepwatch/probes/diagnose"
	"stepwatch/supervisor/proc"
)

// signalOf returns the signal that an exit code stands for, or 0. A wrapper script passes its child's signal
// on in this way.
func signalOf(code int) syscall.Signal {
	if code > 128 && code < 128+32 {
		return syscall.Signal(code - 128)
	}
	return 0
}

// endsJob reports whether a death by this signal means that someone has ended the job, or stopped reading it.
func endsJob(signal syscall.Signal) bool { return proc.Ends(signal) || signal == syscall.SIGPIPE }

// failureBehindTrap finds out whether a job that has died of its own TERM had failed before, and how.
//
// A wrapper with "trap 'kill 0' EXIT" dies of TERM after a success and after a crash alike, so its status
// says nothing. It takes a sign of failure to restart such a job, since it may have finished.
func (a *Attempt) failureBehindTrap(gone []diagnose.Departure) (status string, failed bool) {
	lastCommand, sent := a.tree.SentTERMToItsGroup()
	if !sent {
		return "", false
	}
	if status, failed, _ := a.outcomeBeforeTERM(lastCommand); failed {
		return status, true
	}
	for _, rank := range gone {
		status, failed, known := a.outcomeBeforeTERM(rank.PID)
		if failed {
			return status, true
		}
		if !known && a.tree.EndedBeforeTERM(rank.PID) && (rank.Error != "" || rank.Sudden) {
			return "a failure", true
		}
	}
	return "", false
}

// outcomeBeforeTERM tells how a process has ended, if it did so before the job's own TERM and the kernel says how.
func (a *Attempt) outcomeBeforeTERM(pid int) (status string, failed, known bool) {
	waitStatus, known := a.tree.StatusOf(pid)
	if !known || !a.tree.EndedBeforeTERM(pid) {
		return "", false, false
	}
	code := proc.ExitCode(waitStatus)
	signal := signalOf(code)
	return diagnose.Status(code, signal), code != 0 && !endsJob(signal), true
}
