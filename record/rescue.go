package record

// RescueOutcome says how a rescue has ended.
type RescueOutcome string

// The outcomes of a rescue.
const (
	// RescueSaved means that a rank has written a checkpoint.
	RescueSaved RescueOutcome = "saved"
	// RescueRefused means that no rank's state was known to be right, and RescueFailed that the save has gone wrong.
	RescueRefused RescueOutcome = "refused"
	RescueFailed  RescueOutcome = "failed"
)

// Rescue records how a rescue has ended, in which one rank was to save a checkpoint before the job was killed.
type Rescue struct {
	Outcome RescueOutcome `json:"outcome"`
	// Reason says why nothing was saved.
	Reason string `json:"reason,omitempty"`
	// Rank is the rank that was told to save, or nil if none was.
	Rank *int `json:"rank,omitempty"`
	// Step is the step that was saved, by the job's own count, or nil if that is unknown.
	Step *int64 `json:"step,omitempty"`
	// Path is the new checkpoint, or the folder that holds all its files.
	Path string `json:"path,omitempty"`
	// StepsKept counts the steps between the job's own last checkpoint, or else the attempt's start, and this one.
	StepsKept int64 `json:"steps_kept,omitempty"`
	// Seconds is how long the rescue has taken.
	Seconds float64 `json:"seconds"`
}

// Saved reports whether a checkpoint was written. The receiver may be nil.
func (r *Rescue) Saved() bool { return r != nil && r.Outcome == RescueSaved }
