package machine

import (
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/optional"
	"stepwatch/probes"
	"stepwatch/restart"
)

// Event is something that has happened. One that belongs to an earlier attempt changes nothing.
type Event interface{ attempt() int }

// ForAttempt marks an event with its attempt. Events of the run as a whole leave it zero.
type ForAttempt struct{ Attempt int }

func (o ForAttempt) attempt() int { return o.Attempt }

// ProgressKind is a kind of progress.
type ProgressKind int

// The signs.
const (
	// ProgressOutput is new text. It counts only until the attempt's first Step.
	ProgressOutput ProgressKind = iota
	// ProgressActivity is a counter that moved, but not a step: a batch, a save, a compile, a phase.
	ProgressActivity
	// ProgressRelaunch is a launcher's own restart of its ranks, which then start up again.
	ProgressRelaunch
	// ProgressBar is taken for a step. But it may be a bar for something else in a program whose real steps we
	// will never see, so it neither ends the use of Output nor starts the busy timeout.
	ProgressBar
	// ProgressStep is a real step.
	ProgressStep
)

type (
	// Ticked is the passing of time. It must come at least every MaxGap.
	Ticked struct{ ForAttempt }
	// Checked answers Check. Fault tells of an unhealthy part, and Avoided means that the job is being
	// moved off a node that was cordoned before.
	Checked struct {
		ForAttempt
		Fault   probes.Fault
		Avoided bool
		// Budget is the ledger of the job's earlier runs.
		Budget restart.Budget
	}
	// Faulted says that the hardware under the running job has failed.
	Faulted struct{ ForAttempt }
	// CordonReserved answers Claim. Refusal says why the node may not be cordoned. Spare means that the next
	// attempt can do without it.
	CordonReserved struct {
		ForAttempt
		Refusal string
		Spare   bool
	}
	// LaunchFailed says that the command could not be started.
	LaunchFailed struct {
		ForAttempt
		Code int
	}
	// Progressed says that a counter has changed.
	Progressed struct {
		ForAttempt
		Kind ProgressKind
		Rank int
		// Step is the job's, and Own the rank's if it has told of one.
		Step     int64
		RankStep optional.Value[int64]
	}
	// PhaseChanged gives the timeout that the job's phases ask for, or nil.
	PhaseChanged struct {
		ForAttempt
		Timeout *time.Duration
	}
	// Looked answers Look.
	Looked struct {
		ForAttempt
		Activity diagnose.Activity
		// IdleRanks are the live ranks that neither worked nor waited for others.
		IdleRanks  []int
		Assessment diagnose.Assessment
	}
	// Exited says that the command's own process has ended.
	Exited struct {
		ForAttempt
		Code int
	}
	// ProcessesGone says that the attempt has no process left, apart from Survivors that cannot be killed.
	ProcessesGone struct {
		ForAttempt
		Survivors int
		// Assessment explains the exit, in case it was a crash.
		Assessment diagnose.Assessment
		// EndedFromOutside means that someone ended the job behind our back, or stopped reading its output.
		EndedFromOutside bool
		Resume           restart.ResumeEvidence
		// CannotRestartReason says why the job cannot be started again from here.
		CannotRestartReason string
	}
	// Probed answers Probe. Fault tells of an unhealthy part.
	Probed struct {
		ForAttempt
		Fault probes.Fault
	}
	// Cancelled says that the user or the scheduler has told the job to end, with this signal.
	Cancelled struct {
		ForAttempt
		Signal int
	}
	// Notified says that the job was sent USR1 or USR2, which often means "save and exit".
	Notified struct{ ForAttempt }
	// SensingFailed says that a part of stepwatch has failed, so that progress or work may have gone unseen.
	SensingFailed struct{ ForAttempt }
	// RestartRequested is the user's wish for a restart now.
	RestartRequested struct{ ForAttempt }
)

// Effect is something that the machine's owner must do.
type Effect any

// Detection says what was noticed, and when in the attempt.
type Detection struct {
	Attempt int
	Trigger diagnose.Trigger
	Quiet   time.Duration // since the last progress
	Stepped bool
	Step    int64
	Ranks   []int // the silent ones
	Code    int   // of a crash
}

type (
	// Check examines the node before the first launch.
	Check struct{}
	// Launch starts the command. A failure is answered by LaunchFailed.
	Launch struct{ Attempt int }
	// Look samples the job and compares it with the previous sample, unless it is Fresh.
	Look struct{ Fresh bool }
	// Warn shows the last look's diagnosis. Left is the time until action, or 0 if none is due.
	Warn struct {
		Detection
		Left time.Duration
	}
	// OpenIncident keeps the last look as the evidence of an incident.
	OpenIncident struct{ Detection }
	// Kill ends the attempt's processes, and is answered by Emptied. Leftovers are those that remain
	// after the command has exited; they get a moment to follow by themselves.
	Kill struct{ Leftovers bool }
	// Release leaves the remaining processes alone, and is answered by Emptied.
	Release struct{}
	// Probe checks the node after a failure.
	Probe struct{ Cause diagnose.Cause }
	// ReserveCordon asks for leave to cordon the node.
	ReserveCordon struct{}
	// CloseIncident closes an incident.
	CloseIncident struct {
		Detection
		restart.Decision
		// Continues means that another attempt follows.
		Continues bool
	}
	// Finish ends the run.
	Finish struct{ Code int }
)
