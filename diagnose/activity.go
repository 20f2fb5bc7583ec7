package diagnose

import "fmt"

// Activity is what a job was doing between two samples.
type Activity int

// The activities.
const (
	// ActivityUnknown is the activity at the first sample, which has nothing to be compared with, and that of a node
	// that cannot compare its samples. It must stay the zero value, so that an answer without an activity never counts
	// as idle.
	ActivityUnknown Activity = iota
	// Idle is a job that shows no sign of work.
	Idle
	// Working is a job that shows a sign of work, although it makes no progress.
	Working
	// Suspended is a job whose ranks are stopped by a signal or held by a debugger.
	Suspended
	// WaitingForUser is a job that waits for a person, or for a reader of its output.
	WaitingForUser
)

// String describes the activity for a log.
func (a Activity) String() string {
	return [...]string{"unknown", "idle", "working", "suspended", "waiting for the user"}[a]
}

// storedActivityNames returns the names under which the activities are stored, by value. They must never change.
func storedActivityNames() []string {
	return []string{"unknown", "idle", "working", "suspended", "waiting-for-user"}
}

// MarshalText returns the name under which the activity is stored.
func (a Activity) MarshalText() ([]byte, error) {
	names := storedActivityNames()
	if a < 0 || int(a) >= len(names) {
		return nil, fmt.Errorf("cannot store activity %d, which has no name", int(a))
	}
	return []byte(names[a]), nil
}

// UnmarshalText reads a name that MarshalText has written.
func (a *Activity) UnmarshalText(text []byte) error {
	for value, name := range storedActivityNames() {
		if name == string(text) {
			*a = Activity(value)
			return nil
		}
	}
	return fmt.Errorf("cannot read activity %q: no activity has that name", text)
}

// Work is the result of comparing a sample with the earlier samples of the same quiet period.
type Work struct {
	Activity Activity `json:"activity,omitzero"`
	// Reason is the strongest sign of work. For an unknown activity, Reason says what has kept a node from judging, or
	// is empty at a first sample.
	Reason string `json:"reason,omitempty"`
	// IdleRanks are the ranks that neither work nor wait for others. Ranks that wait while rank 0 evaluates the model
	// are not among them.
	IdleRanks []int `json:"idle_ranks,omitempty"`
	// WorkingRank is the rank that shows the sign of work, or nil if the sign is outside all ranks.
	WorkingRank *WorkingRank `json:"working_rank,omitempty"`
	// GPUBusyInSameCall means that the only sign of work is the load of a GPU, whose host is still in the same call as
	// at the last look. That is one very long computation, or a kernel that never ends.
	GPUBusyInSameCall bool `json:"gpu_busy_in_same_call,omitempty"`
	// OnlyGPULoadOfWaiters means that the only sign of work is the load of a GPU under a rank that waits for other
	// ranks.
	OnlyGPULoadOfWaiters bool `json:"only_gpu_load_of_waiters,omitempty"`
	// Unawaited is the first sign of work for which no rank of the node waits, or is empty.
	Unawaited string `json:"unawaited,omitempty"`
	// WaitsForOtherNodes means that a rank of the node may wait for the Unawaited work of another node.
	WaitsForOtherNodes bool `json:"waits_for_other_nodes,omitempty"`
}

// WorkingRank is a rank that works, with its location in the program.
type WorkingRank struct {
	Rank     int    `json:"rank"`
	Location string `json:"location,omitempty"`
}
