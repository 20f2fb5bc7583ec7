package machine

import (
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/optional"
	"stepwatch/probes"
	"stepwatch/restart"
)

// Event is something that has happened. An event of an earlier attempt changes nothing. Events are stored in
// evidence files, so their JSON keys must stay.
type Event interface{ attemptNumber() int }

// ForAttempt marks an event with its attempt. Events of the run as a whole leave the number zero.
type ForAttempt struct {
	Attempt int `json:"attempt,omitempty"`
}

func (f ForAttempt) attemptNumber() int { return f.Attempt }

// ProgressKind is a kind of progress. The kinds are ordered from the weakest to the strongest, and their numbers
// are stored in evidence files.
type ProgressKind int

// The kinds of progress.
const (
	// ProgressOutput is new text from the job. Text counts only until the attempt's first real step.
	ProgressOutput ProgressKind = iota
	// ProgressCounter is a counter that moved without a step: a batch, a save, a compilation or a new phase.
	ProgressCounter
	// ProgressRelaunch is a launcher's own restart of its ranks, which then start up again.
	ProgressRelaunch
	// ProgressBar is a progress bar that advanced, and is taken for a step. The bar may count something else, in
	// a program whose real steps stay unseen. So output still counts after a bar, and no busy timeout starts.
	ProgressBar
	// ProgressStep is a real step.
	ProgressStep
)

// Ticked says that time has passed. A tick must come at least every MaxGap.
type Ticked struct{ ForAttempt }

// Checked answers Check.
type Checked struct {
	ForAttempt
	Fault probes.Fault `json:"fault,omitzero"`
	// Avoided means that the node was cordoned before, and that the job is being requeued away from it.
	Avoided bool `json:"avoided,omitempty"`
	// Budget is what earlier runs of the same job have used of the restart budget.
	Budget restart.Budget `json:"budget"`
}

// Faulted says that the hardware under the running job has failed.
type Faulted struct {
	ForAttempt
	Fault probes.Fault `json:"fault,omitzero"`
}

// CordonReserved answers ReserveCordon.
type CordonReserved struct {
	ForAttempt
	// Refusal says why the node may not be cordoned, or is empty.
	Refusal string `json:"refusal,omitempty"`
	// Spare means that the next attempt can run on a spare node instead.
	Spare bool `json:"spare,omitempty"`
}

// LaunchFailed says that the command could not be started. Code is the exit code for that failure.
type LaunchFailed struct {
	ForAttempt
	Code int `json:"code"`
	// Problem says why.
	Problem string `json:"problem,omitempty"`
}

// VisibilityChanged says what the nodes can now see of the attempt.
type VisibilityChanged struct {
	ForAttempt
	Visibility diagnose.Visibility `json:"visibility"`
}

// Progressed says that a counter has changed.
type Progressed struct {
	ForAttempt
	Kind ProgressKind `json:"kind"`
	Rank int          `json:"rank"`
	// Step is the job's step. RankStep is the rank's own step, if the rank has reported one.
	Step     int64                 `json:"step"`
	RankStep optional.Value[int64] `json:"-"`
	// OnlyPrinted marks a step that a line of output has announced, in a job whose optimizer's steps are counted. Such
	// lines go on while every update is skipped.
	OnlyPrinted bool `json:"only_printed,omitempty"`
}

// PhaseChanged gives the timeout that the job's declared phases ask for. A nil Timeout means that no phase does.
type PhaseChanged struct {
	ForAttempt
	Timeout *time.Duration `json:"timeout,omitempty"`
}

// Looked answers Look.
type Looked struct {
	ForAttempt
	Activity diagnose.Activity `json:"activity"`
	// IdleRanks are the live ranks that neither worked nor waited for other ranks.
	IdleRanks  []int               `json:"idle_ranks,omitempty"`
	Assessment diagnose.Assessment `json:"assessment"`
	// GPUBusyInSameCall is as in diagnose.Work.
	GPUBusyInSameCall bool `json:"gpu_busy_in_same_call,omitempty"`
	// RanksWait means that some rank waits for other ranks.
	RanksWait bool `json:"ranks_wait,omitempty"`
}

// NewLooked returns the event for the judgement of a look.
func NewLooked(attempt int, judgement diagnose.Judgement) Looked {
	return Looked{
		ForAttempt:        ForAttempt{attempt},
		Activity:          judgement.Work.Activity,
		IdleRanks:         judgement.Work.IdleRanks,
		Assessment:        judgement.Diagnosis.Assess(),
		GPUBusyInSameCall: judgement.Work.GPUBusyInSameCall,
		RanksWait:         judgement.Diagnosis.HasWaitingRanks(),
	}
}

// Exited says that the command's own process has ended. Its descendants may still be running.
type Exited struct {
	ForAttempt
	Code int `json:"code"`
}

// ProcessesGone says that the attempt has no process left, apart from survivors.
type ProcessesGone struct {
	ForAttempt
	// Survivors counts the processes that outlived SIGKILL.
	Survivors int `json:"survivors,omitempty"`
	// Assessment explains the exit, if the exit was a crash.
	Assessment diagnose.Assessment `json:"assessment"`
	// FailureHidden means that a rank has failed, even if the command has exited with 0.
	FailureHidden bool `json:"failure_hidden,omitempty"`
	// RevisesStall means that Assessment replaces that of the stall for which the job was killed.
	RevisesStall bool `json:"revises_stall,omitempty"`
	// EndedFromOutside means that someone else has ended the job, or has stopped reading its output.
	EndedFromOutside bool                   `json:"ended_from_outside,omitempty"`
	Resume           restart.ResumeEvidence `json:"resume"`
	// CannotRestartReason says why the job cannot be started again from here, or is empty.
	CannotRestartReason string `json:"cannot_restart_reason,omitempty"`
	// HalfWritten lists the checkpoints that were being written when the attempt ended.
	HalfWritten []restart.HalfWritten `json:"half_written,omitempty"`
	// StartedWarm means that the attempt was forked from a standby, on at least one node.
	StartedWarm bool `json:"started_warm,omitempty"`
}

// WithExit returns the event with the judgement of the attempt's exit filled in.
func (e ProcessesGone) WithExit(exit diagnose.ExitJudgement) ProcessesGone {
	e.Assessment = exit.Diagnosis.Assess()
	e.FailureHidden = exit.FailureHidden
	e.RevisesStall = exit.RevisesStall
	e.EndedFromOutside = exit.EndedFromOutside
	return e
}

// Probed answers Probe.
type Probed struct {
	ForAttempt
	Fault probes.Fault `json:"fault,omitzero"`
}

// Cancelled says that the user or the scheduler has told the job to end.
type Cancelled struct {
	ForAttempt
	Signal int `json:"signal"`
}

// Notified says that the job was sent USR1 or USR2, which often means "save and exit".
type Notified struct{ ForAttempt }

// SensingFailed says that a part of stepwatch has failed, so that progress or work may have gone unseen.
type SensingFailed struct{ ForAttempt }

// RestartRequested says that the user has run "stepwatch restart".
type RestartRequested struct{ ForAttempt }

// SavingChanged says that a rescue has begun or ended while a failed rank holds up the end of the job.
type SavingChanged struct {
	ForAttempt
	Saving bool `json:"saving,omitempty"`
}

// TimeLimitNear says that the time of --requeue-before has come.
type TimeLimitNear struct {
	ForAttempt
	// CanRequeue is false if Slurm would refuse a requeue. The job is then only asked to save.
	CanRequeue bool `json:"can_requeue,omitempty"`
	// HasSaved means that the attempt has written a checkpoint, and so has trained even if no step was seen.
	HasSaved bool `json:"has_saved,omitempty"`
}

// SaveRequestEnded answers SaveBeforeTimeLimit.
type SaveRequestEnded struct {
	ForAttempt
	// Signalled means that some process has been sent the signal to save.
	Signalled bool `json:"signalled,omitempty"`
	// Saved means that the signal or a rescue has brought a checkpoint.
	Saved bool `json:"saved,omitempty"`
}

// TimeIsUp says that Slurm may end the job at any moment.
type TimeIsUp struct{ ForAttempt }
