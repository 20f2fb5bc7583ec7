package restart

import "time"

// longRun is how long an attempt must have been stepping for that alone to be progress.
const longRun = 30 * time.Minute

// ResumeEvidence is what an attempt has started from and left behind.
type ResumeEvidence struct {
	// Origin is the number of steps that were done before its first. It is nil where steps are only
	// counted from the start of the attempt, or of an epoch.
	Origin *int64
	// OriginInferred means that the job has not reported its Origin. Origin is then 0, because the hook saw no
	// checkpoint loaded.
	OriginInferred bool
	// Resumed means that it was seen to load a state.
	Resumed bool
	// Saved means that it wrote a checkpoint, SavedNew one under a new name, and SavedLate one after it
	// had done some work.
	Saved, SavedNew, SavedLate bool
	// Epochs is nil unless the job is RETURNN.
	Epochs *Epochs
}

// Epochs is what RETURNN's rule goes by: it restarts as long as each start leaves a later epoch behind.
type Epochs struct {
	// Before and After are the highest epochs from which training could resume, and Final is the last.
	Before, After, Final int
	// Unmanaged says why the job is not one to restart.
	Unmanaged string
}

// Grew reports whether the attempt has left a later epoch behind.
func (e *Epochs) Grew() bool { return e != nil && e.Unmanaged == "" && e.After > e.Before }

// Unfinished reports whether there is both a new epoch and more to train.
func (e *Epochs) Unfinished() bool { return e.Grew() && e.After < e.Final }

// decide leaves a hang with no new epoch to the general rules, since RETURNN has none for it.
func (e *Epochs) decide(crashed bool) (d Decision, applies bool) {
	switch {
	case e == nil:
		return d, false
	case e.Unmanaged != "":
		return decision(Stop, "RETURNN is not restarted when %s", e.Unmanaged), true
	case e.After >= e.Final:
		return decision(Stop, "all %d epochs are trained", e.Final), true
	case e.Grew():
		return decision(Restart, "restart, since RETURNN has advanced from epoch %d to %d of %d", e.Before, e.After, e.Final), true
	}
	return decision(Stop, "RETURNN has finished no epoch after %d", e.After), crashed
}

// Merge sums up the gains of two nodes, but for their origins.
func (g ResumeEvidence) Merge(other ResumeEvidence) ResumeEvidence {
	g.Resumed, g.Saved = g.Resumed || other.Resumed, g.Saved || other.Saved
	g.SavedNew, g.SavedLate = g.SavedNew || other.SavedNew, g.SavedLate || other.SavedLate
	g.OriginInferred = g.OriginInferred || other.OriginInferred
	if g.Epochs == nil || other.Epochs != nil && other.Epochs.After > g.Epochs.After {
		g.Epochs = other.Epochs
	}
	return g
}
