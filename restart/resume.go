package restart

// ResumeEvidence is what a node saw of the checkpoints that one attempt loaded and saved.
type ResumeEvidence struct {
	// Origin is the number of steps that were done before the attempt's first step. Origin is nil if the job counts
	// its steps only from the start of the attempt, or of an epoch.
	Origin *int64 `json:"origin,omitempty"`
	// OriginInferred means that the job did not report its Origin. Origin is then 0, because the hook saw no
	// checkpoint being loaded.
	OriginInferred bool `json:"origin_inferred,omitempty"`
	// Resumed means that the attempt was seen to load a checkpoint.
	Resumed bool `json:"resumed,omitempty"`
	// NewestLoad is the modification time of the newest file that it loaded, in Unix nanoseconds, or 0.
	NewestLoad int64 `json:"newest_load,omitempty"`
	// HookSawSave means that the attempt wrote a checkpoint in a format that the hook watches.
	HookSawSave bool `json:"hook_saw_save,omitempty"`
	// Saved means that the attempt wrote a checkpoint.
	Saved bool `json:"saved,omitempty"`
	// SavedNew means that the attempt wrote a checkpoint under a new name.
	SavedNew bool `json:"saved_new,omitempty"`
	// SavedLate means that the attempt wrote a checkpoint after it had trained for a while, and not only as it started.
	SavedLate bool `json:"saved_late,omitempty"`
	// Epochs is nil unless the job is RETURNN.
	Epochs *Epochs `json:"epochs,omitempty"`
}

// Merge combines the evidence of two nodes. The result keeps the receiver's Origin.
func (e ResumeEvidence) Merge(other ResumeEvidence) ResumeEvidence {
	e.OriginInferred = e.OriginInferred || other.OriginInferred
	e.Resumed = e.Resumed || other.Resumed
	e.NewestLoad = max(e.NewestLoad, other.NewestLoad)
	e.HookSawSave = e.HookSawSave || other.HookSawSave
	e.Saved = e.Saved || other.Saved
	e.SavedNew = e.SavedNew || other.SavedNew
	e.SavedLate = e.SavedLate || other.SavedLate
	if e.Epochs == nil || (other.Epochs != nil && other.Epochs.After > e.Epochs.After) {
		e.Epochs = other.Epochs
	}
	return e
}
