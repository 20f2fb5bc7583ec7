package diagnose

// Trigger is why an attempt is taken to have failed.
type Trigger string

// The triggers.
const (
	TriggerIdle       Trigger = "idle"
	TriggerBusy       Trigger = "busy"
	TriggerProven     Trigger = "proven"
	TriggerSilentRank Trigger = "silent-rank"
	TriggerRequested  Trigger = "requested"
	TriggerCrashed    Trigger = "crashed"
	TriggerFault      Trigger = "fault" // of the hardware, while the job ran
	TriggerUnfit      Trigger = "unfit" // the node, before the first launch
)
