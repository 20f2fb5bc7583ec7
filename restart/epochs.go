package restart

// Epochs is the input to RETURNN's own restart rule: restart for as long as each attempt saves a later epoch.
// The methods accept a nil receiver, which stands for a job that is not RETURNN.
type Epochs struct {
	// Before is the highest epoch from which the training could resume when the attempt started.
	Before int `json:"before,omitempty"`
	// After is the highest epoch from which the training can resume now that the attempt has ended.
	After int `json:"after,omitempty"`
	// Final is the number of epochs in the whole training.
	Final int `json:"final,omitempty"`
	// UnmanagedReason says why RETURNN's own manager would not restart this job. It is empty for an ordinary training.
	UnmanagedReason string `json:"unmanaged,omitempty"`
}

// advanced reports whether the attempt saved a later epoch than the one from which it started.
func (e *Epochs) advanced() bool {
	return e != nil && e.UnmanagedReason == "" && e.After > e.Before
}

// Unfinished reports whether the attempt saved a new epoch, and more epochs remain to be trained.
func (e *Epochs) Unfinished() bool {
	return e.advanced() && e.After < e.Final
}

// decide applies RETURNN's rule. RETURNN has no rule for a hang that leaves no new epoch, so the general rules
// decide that case, and applies is false.
func (e *Epochs) decide(crashed bool) (decision Decision, applies bool) {
	switch {
	case e == nil:
		return Decision{}, false
	case e.UnmanagedReason != "":
		return newDecision(Stop, "RETURNN is not restarted when %s", e.UnmanagedReason), true
	case e.After >= e.Final:
		return newDecision(Stop, "all %d epochs are trained", e.Final), true
	case e.advanced():
		const reason = "restart, since RETURNN has advanced from epoch %d to %d of %d"
		return newDecision(Restart, reason, e.Before, e.After, e.Final), true
	case crashed:
		return newDecision(Stop, "RETURNN has finished no epoch after epoch %d", e.After), true
	}
	return Decision{}, false
}
