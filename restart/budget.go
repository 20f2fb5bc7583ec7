package restart

// Budget is all that a Ledger remembers. The budget is stored, so that it outlasts a requeue.
type Budget struct {
	// BestStep is the highest step of all attempts, or nil if no attempt has stepped.
	BestStep *int64 `json:"best_step"`
	// Restarts counts the restarts since the last new progress. Policy.MaxRestarts is its limit.
	Restarts int `json:"restarts"`
	// FailureKeys has the key of the failure behind each of those restarts.
	FailureKeys []string `json:"ways"`
	// Previous is the latest failure, not counting restarts that the user asked for.
	Previous PreviousFailure `json:"previous"`
	// UnprovenRestarts counts the restarts "on trust" since the last new progress. Such a restart does not spend the
	// budget, because nothing showed whether the job had advanced.
	UnprovenRestarts int `json:"unproven_restarts,omitempty"`
	// HalfWritten lists the checkpoints that attempts have left half written, until a later attempt makes a step.
	HalfWritten []HalfWritten `json:"half_written,omitempty"`
	// HasSetAside means that the job has had its restart without those checkpoints, and has made no step since.
	HasSetAside bool `json:"has_set_aside,omitempty"`
	// PreviousAllocation is nil unless a run of the job has been ended before its time limit.
	PreviousAllocation *AllocationStart `json:"previous_allocation,omitempty"`
}

// PreviousFailure is the part of a failure with which the next failure is compared.
type PreviousFailure struct {
	FailureKey string `json:"way"`
	// LastStep is the attempt's last step, or nil if the attempt made no step.
	LastStep *int64 `json:"last_step"`
	// SavedEarly means that the attempt wrote checkpoints only as it started.
	SavedEarly bool `json:"saved_early"`
	// Device is the GPU on which the attempt hung. Device is not stored with the budget, because the job may be on
	// another node when the budget is read again.
	Device string `json:"-"`
}

// record updates the budget with what a failure has shown. It does not count a restart, since none is decided yet.
func (b *Budget) record(failure Failure, comparison comparison) {
	if comparison.newBestStep {
		b.BestStep = &failure.BestStep
	}
	if comparison.progressProven {
		b.Restarts = 0
		b.UnprovenRestarts = 0
		b.FailureKeys = nil
	}
	if failure.Requested {
		return
	}
	b.Previous = PreviousFailure{
		FailureKey: failure.Assessment.FailureKey,
		SavedEarly: failure.ResumeEvidence.Saved && !failure.ResumeEvidence.SavedLate,
		Device:     failure.Assessment.Device,
	}
	if failure.Stepped {
		b.Previous.LastStep = &failure.LastStep
	}
}
