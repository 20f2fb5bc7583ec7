package machine

import (
	"time"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/restart"
)

// Event is something that has happened. One that belongs to an earlier attempt changes nothing.
type Event interface{ attempt() int }

// Of marks an event with its attempt. Events of the run as a whole leave it zero.
type Of struct{ Attempt int }

func (o Of) attempt() int { return o.Attempt }

// Sign is a kind of progress.
type Sign int

// The signs.
const (
	// Output is new text. It counts only until the attempt's first Step.
	Output Sign = iota
	// Activity is a counter that moved, but not a step: a batch, a save, a compile, a phase.
	Activity
	// Relaunch is a launcher's own restart of its ranks, which then start up again.
	Relaunch
	// Bar is taken for a step. But it may be a bar for something else in a program whose real steps we
	// will never see, so it neither ends the use of Output nor starts the busy timeout.
	Bar
	// Step is a real step.
	Step
)

type (
	// Ticked is the passing of time. It must come at least every MaxGap.
	Ticked struct{ Of }
	// Checked answers Check. Fault tells of an unhealthy part, and Avoided means that the job is being
	// moved off a node that was cordoned before.
	Checked struct {
		Of
		Fault   string
		Avoided bool
		// Memory is the ledger of the job's earlier runs.
		Memory restart.Memory
	}
	// Faulted says that the hardware under the running job has failed.
	Faulted struct{ Of }
	// Claimed answers Claim. Refusal says why the node may not be cordoned. Spare means that the next
	// attempt can do without it.
	Claimed struct {
		Of
		Refusal string
		Spare   bool
	}
	// LaunchFailed says that the command could not be started.
	LaunchFailed struct {
		Of
		Code int
	}
	// Progressed says that a counter has changed.
	Progressed struct {
		Of
		Sign Sign
		Rank int
		// Step is the job's, and Own the rank's if it has told of one.
		Step int64
		Own  probes.Optional[int64]
	}
	// PhaseChanged gives the timeout that the job's phases ask for, or nil.
	PhaseChanged struct {
		Of
		Timeout *time.Duration
	}
	// Looked answers Look.
	Looked struct {
		Of
		Activity diagnose.Activity
		// IdleRanks are the live ranks that neither worked nor waited for others.
		IdleRanks []int
		Verdict   diagnose.Verdict
	}
	// Exited says that the command's own process has ended.
	Exited struct {
		Of
		Code int
	}
	// Emptied says that the attempt has no process left, apart from Survivors that cannot be killed.
	Emptied struct {
		Of
		Survivors int
		// Verdict explains the exit, in case it was a crash.
		Verdict diagnose.Verdict
		// Ended means that someone ended the job behind our back, or stopped reading its output.
		Ended bool
		Gains restart.Gains
		// Barred says why the job cannot be started again from here.
		Barred string
	}
	// Probed answers Probe. Fault tells of an unhealthy part.
	Probed struct {
		Of
		Fault string
	}
	// Cancelled says that the user or the scheduler has told the job to end, with this signal.
	Cancelled struct {
		Of
		Signal int
	}
	// Notified says that the job was sent USR1 or USR2, which often means "save and exit".
	Notified struct{ Of }
	// SensingFailed says that a part of stepwatch has failed, so that progress or work may have gone unseen.
	SensingFailed struct{ Of }
	// RestartRequested is the user's wish for a restart now.
	RestartRequested struct{ Of }
)

// Effect is something that the machine's owner must do.
type Effect any

// Trigger is why an attempt is taken to have failed.
type Trigger string

// The triggers.
const (
	Idle       Trigger = "idle"
	Busy       Trigger = "busy"
	Proven     Trigger = "proven"
	SilentRank Trigger = "silent-rank"
	Requested  Trigger = "requested"
	Crashed    Trigger = "crashed"
	Fault      Trigger = "fault" // of the hardware, while the job ran
	Unfit      Trigger = "unfit" // the node, before the first launch
)

// Trouble says what was noticed, and when in the attempt.
type Trouble struct {
	Attempt int
	Trigger Trigger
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
		Trouble
		Left time.Duration
	}
	// Snapshot keeps the last look as the evidence of an incident.
	Snapshot struct{ Trouble }
	// Kill ends the attempt's processes, and is answered by Emptied. Leftovers are those that remain
	// after the command has exited; they get a moment to follow by themselves.
	Kill struct{ Leftovers bool }
	// Release leaves the remaining processes alone, and is answered by Emptied.
	Release struct{}
	// Probe checks the node after a failure.
	Probe struct{ Cause diagnose.Cause }
	// Claim asks for leave to cordon the node.
	Claim struct{}
	// Conclude closes an incident.
	Conclude struct {
		Trouble
		restart.Decision
		// Continues means that another attempt follows.
		Continues bool
	}
	// Finish ends the run.
	Finish struct{ Code int }
)
