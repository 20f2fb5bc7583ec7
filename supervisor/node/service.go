package node

// This file declares the calls that a leader makes on a node. service_local.go carries them out.

import (
	"context"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

// Service is all that a leader can ask of one node. LocalService is the node on which this process runs, and
// transport.Client is a node at the other end of a connection.
//
// A leader gives every call a context with a deadline, and the call returns when that context ends. Work that has
// begun goes on even then. A leader repeats a call whose answer was lost, and that repetition does no work twice.
type Service interface {
	// Status returns the state of the node's current attempt, whichever attempt that is.
	Status(ctx context.Context, call StatusCall) (Status, error)
	// Launch starts the node's own command for the next attempt, provided that the previous attempt is over.
	Launch(ctx context.Context, call Call) error
	// Look samples the node's processes.
	Look(ctx context.Context, call LookCall) (LookReply, error)
	// Pace asks the node's ranks how many collectives they have issued, and returns the answers by rank.
	Pace(ctx context.Context, call Call) (map[int]diagnose.PythonState, error)
	// Collect runs the --collect command for some of the node's processes.
	Collect(ctx context.Context, call CollectCall) ([]record.Collected, error)
	// BeginRescue lists the node's ranks that offer a rescue. The processes that wait for one wait until EndSaving.
	BeginRescue(ctx context.Context, call Call) (RescueOffers, error)
	// Rescue has one of those ranks save a checkpoint.
	Rescue(ctx context.Context, call RescueCall) (RescueReply, error)
	// SignalToSave signals the node's processes that handle the signal, at its first call, and says how far they are.
	SignalToSave(ctx context.Context, call SaveCall) (SaveProgress, error)
	// EndSaving follows BeginRescue and SignalToSave.
	EndSaving(ctx context.Context, call EndSavingCall) error
	// Kill begins to end the node's processes. A later Status tells when they are gone.
	Kill(ctx context.Context, call KillCall) error
	// Release leaves the node's remaining processes running.
	Release(ctx context.Context, call Call) error
	// Probe checks the node's health after a failure.
	Probe(ctx context.Context, call ProbeCall) (host.Report, error)
	// Signal passes on a signal that the leader has received. A signal is for the job, and so for any attempt.
	Signal(ctx context.Context, call SignalCall) error
	// Dismiss lets the node's agent exit.
	Dismiss(ctx context.Context, call DismissCall) error
}

// Call identifies a call.
type Call struct {
	// Attempt is the attempt that the call is for. A node refuses a call for another attempt than its current one.
	Attempt int
	// ID is the same in a call and its repetitions, and differs between calls.
	ID uint64
	// Cold means that a Launch must not use the standby.
	Cold bool
}

// StatusCall is the argument of Service.Status.
type StatusCall struct {
	// Wait is how long the node may hold back its answer, to wait for a change of state. Progress is no such change.
	Wait time.Duration
	// After is the Sequence of the last status that the caller has, or 0. Only a change since that status counts.
	After uint64
}

// LookCall is the argument of Service.Look.
type LookCall struct {
	Call Call
	// Fresh begins a new series of looks, so the sample is not compared with earlier samples.
	Fresh bool
	// SnapshotOnly means that the sample has no effect on later looks.
	SnapshotOnly bool
	// Reduce asks for only the part of the sample that the diagnosis needs.
	Reduce bool
	// AskNCCL is set for only one node of a look, because NCCL's status service answers for the whole job.
	AskNCCL bool
}

// LookReply is the result of Service.Look.
type LookReply struct {
	Sample diagnose.Sample
	// WholeSample means that Sample is exactly what Work was judged from.
	WholeSample bool
	Work        diagnose.Work
	// Launching means that there is no sample, because the command has yet to start.
	Launching bool
	// Status was taken after the sample, so that a step during a look outranks the look. Status is zero for a snapshot.
	Status Status
}

// CollectCall is the argument of Service.Collect.
type CollectCall struct {
	Call    Call
	Request CollectRequest
}

// RescueCall is the argument of Service.Rescue.
type RescueCall struct {
	Call    Call
	Request RescueRequest
}

// SaveCall is the argument of Service.SignalToSave.
type SaveCall struct {
	Call    Call
	Request SaveRequest
}

// EndSavingCall is the argument of Service.EndSaving.
type EndSavingCall struct {
	Call Call
	// JobGoesOn means that the job is not about to be ended, so its ranks may need a rescue later.
	JobGoesOn bool
}

// KillCall is the argument of Service.Kill.
type KillCall struct {
	Call Call
	// Leftovers means that the job has exited, and only what it has left behind is ended.
	Leftovers bool
	// DumpKernels means that a GPU kernel may hang, so the node first finds out which kernels its ranks are running.
	DumpKernels bool
	// RunDir is the run directory in which the node saves the stacks of its last sample, or empty.
	RunDir string
}

// ProbeCall is the argument of Service.Probe.
type ProbeCall struct {
	Call Call
	// Cause is the diagnosis of the failure, if there is one yet.
	Cause diagnose.Cause
	// Stepped means that the job has made a step before the failure.
	Stepped bool
}

// SignalCall is the argument of Service.Signal.
type SignalCall struct {
	Call   Call
	Signal syscall.Signal
}

// DismissCall is the argument of Service.Dismiss.
type DismissCall struct {
	Call Call
	// Exit is the code with which the agent exits. If Exit is nil, the agent exits as its own command has.
	Exit *ExitCode
}

// ExitCode is a struct, because gob decodes a pointer to the number 0 as nil.
type ExitCode struct{ Code int }

// Status is the state of a node's attempt, with the progress since the node's previous status.
type Status struct {
	Attempt int
	// Sequence numbers the node's statuses from 1. A status with a higher Sequence has a newer state.
	Sequence uint64
	// Time is when the status was taken, by the node's clock.
	Time time.Time

	Progress ProgressReport
	// ProgressUnread means that the node has failed to read the job's progress.
	ProgressUnread bool
	// Steps counts the steps in all statuses of the attempt so far, this one included.
	Steps int
	// EarlierStep is the newest step of an earlier status, or nil. It is for a leader that has missed that status.
	EarlierStep *machine.Progressed

	// FatalFault is a fault of the hardware with which the attempt cannot go on.
	FatalFault probes.Fault
	// CancelledBy is the signal that has told the job to end, or 0.
	CancelledBy syscall.Signal
	// Notices counts the signals that warn the job of its end, which are USR1 and USR2.
	Notices int
	// LaunchBlocked means that the attempt was given up while its launch hung. The command may yet start.
	LaunchBlocked bool
	// Exit is nil until the command has exited.
	Exit *ExitCode
	// Result is nil until the last process has ended.
	Result *AttemptResult
}

// NewSteps counts the steps that no earlier status has had.
func (s *Status) NewSteps() int {
	count := 0
	for _, progress := range s.Progress.Events {
		if progress.Kind >= machine.ProgressBar {
			count++
		}
	}
	return count
}
