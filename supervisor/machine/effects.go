package machine

import (
	"time"

	"stepwatch/diagnose"
	"stepwatch/restart"
)

// Effect is a decision that the machine's owner must carry out. It has one of the types in this file.
type Effect any

// Detection says what made the machine act or warn, and how far the attempt had come.
type Detection struct {
	Attempt int              `json:"attempt"`
	Trigger diagnose.Trigger `json:"trigger"`
	// Quiet is the time since the last progress.
	Quiet time.Duration `json:"quiet,omitempty"`
	// Stepped means that the attempt has made a step, and Step is then its last.
	Stepped bool  `json:"stepped,omitempty"`
	Step    int64 `json:"step,omitempty"`
	// StepsUnknown means that no step has been seen, but that the attempt may have made some.
	StepsUnknown bool `json:"steps_unknown,omitempty"`
	// ExternalLauncher is as in diagnose.Visibility.
	ExternalLauncher string `json:"external_launcher,omitempty"`
	// SilentRanks are the ranks that fell silent while the others advanced, if that was the trigger.
	SilentRanks []int `json:"silent_ranks,omitempty"`
	// ExitCode is the command's, if the trigger was a crash.
	ExitCode int `json:"exit_code,omitempty"`
}

// Check examines the node before the first launch. The answer is Checked.
type Check struct{}

// Launch starts the command. Only a failure is answered, by LaunchFailed.
type Launch struct{ Attempt int }

// Look samples the job, and compares the sample with the previous one. A Fresh look begins a new series, and
// compares with nothing. The answer is Looked.
type Look struct{ Fresh bool }

// Warn shows the last look's diagnosis to the user.
type Warn struct {
	Detection Detection
	// Left is the time until the job would be ended, or 0 if no action is due.
	Left time.Duration
}

// WarnBusy tells the user that the job has been working for long without a step, and where the last look found it.
type WarnBusy struct {
	// Detection has the time without a step as its Quiet.
	Detection Detection
	// BatchesGoBy means that counters other than steps keep moving, which are nearly always those of batches. No
	// timeout ends such a job.
	BatchesGoBy bool
	// Left is the time until the job would be ended, or 0 if no action is due.
	Left time.Duration
}

// WarnNoStep tells the user that the run has shown no step in the time since the attempt's launch.
type WarnNoStep struct{ Elapsed time.Duration }

// OpenIncident begins an incident with the last look, before anything is killed.
type OpenIncident struct{ Detection Detection }

// Kill ends the attempt's processes. The answer is ProcessesGone.
type Kill struct {
	// Leftovers means that the command has exited. The processes that remain get a moment to exit by themselves.
	Leftovers bool
	// Rescue means that a healthy rank is first asked for a checkpoint, if any rank has offered one.
	Rescue bool
}

// SetAside moves checkpoints to where a resume does not find them. The next Launch waits for that.
type SetAside struct{ Checkpoints []restart.HalfWritten }

// WarnNoProgressBeforeTimeLimit tells the user that the job will not be requeued unless it makes a step.
type WarnNoProgressBeforeTimeLimit struct{}

// SaveBeforeTimeLimit asks the job for a checkpoint, by a signal or a rescue. The answer is SaveRequestEnded.
type SaveBeforeTimeLimit struct {
	// EndsAllocation is false if the job goes on afterwards.
	EndsAllocation bool
}

// KillForRequeue ends the attempt's processes without an incident. The answer is ProcessesGone.
type KillForRequeue struct{}

// EndAllocation requeues the job as the run ends, unless the decision says why not.
type EndAllocation struct{ Decision restart.RequeueDecision }

// Release leaves the remaining processes running. The answer is ProcessesGone.
type Release struct{}

// Probe checks the nodes' health after a failure. The answer is Probed.
type Probe struct{ Cause diagnose.Cause }

// ReserveCordon asks whether the job may cordon the blamed nodes. The answer is CordonReserved.
type ReserveCordon struct{}

// CloseIncident gives an incident its decision. A crash has had no OpenIncident, since no stacks were left to show.
type CloseIncident struct {
	Detection Detection
	Decision  restart.Decision
	// Continues means that another attempt follows.
	Continues bool
}

// Finish ends the run with an exit code.
type Finish struct{ Code int }
