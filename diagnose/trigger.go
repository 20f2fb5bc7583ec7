package diagnose

// Trigger is what made stepwatch take an attempt to have failed.
type Trigger string

// The triggers.
const (
	// TriggerIdle is a job that has made no progress, and shown no sign of work, for the timeout.
	TriggerIdle Trigger = "idle"
	// TriggerBusy is a job that shows signs of work, but has made no progress for as long as a working job may.
	TriggerBusy Trigger = "busy"
	// TriggerProven is a job of which the evidence proves that it can never go on.
	TriggerProven Trigger = "proven"
	// TriggerSilentRank is a rank that has stopped making progress while the other ranks advance.
	TriggerSilentRank Trigger = "silent-rank"
	// TriggerRequested is a request for a restart.
	TriggerRequested Trigger = "requested"
	// TriggerCrashed is a command that has exited with an error.
	TriggerCrashed Trigger = "crashed"
	// TriggerFault is a fault of the hardware while the job ran.
	TriggerFault Trigger = "fault"
	// TriggerUnfit is a node that has failed its health check before the first attempt.
	TriggerUnfit Trigger = "unfit"
)
