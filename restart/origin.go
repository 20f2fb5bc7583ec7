package restart

import "stepwatch/internal/optional"

// OriginEvidence is what a node knows about the point from which an attempt has started. An attempt's origin is the
// number of steps that were done before the attempt's first step.
type OriginEvidence struct {
	// Reported is the origin according to the counter from which the attempt's step numbers come.
	Reported optional.Value[int64]
	// StepsWrap means that the job's step numbers have begun again within one attempt, as with each epoch.
	StepsWrap bool
	// OptimizerSteps is the latest step number if the step numbers come from an optimizer, and 0 otherwise.
	OptimizerSteps int64
	// HookAwaitsFirstStep means that the hook is watching the optimizers, and that no step has been seen yet.
	HookAwaitsFirstStep bool
	// OptimizerResumed means that an optimizer had already counted steps when the hook first saw it.
	OptimizerResumed bool
	// Loaded means that the hook saw some state being loaded.
	Loaded bool
	// NewestLoad is the modification time of the newest file that was loaded, in Unix nanoseconds, or 0.
	NewestLoad int64
	// LoadedUndated means that something without a known time was loaded, such as a stream.
	LoadedUndated bool
	// OriginUnknown means that the hook would not have seen a checkpoint being loaded, as in JAX.
	OriginUnknown bool
	// FirstStart describes the run's first attempt that made a step. It is zero until such an attempt has ended.
	FirstStart StartingPoint
}

// StartingPoint is what an attempt has started from.
type StartingPoint struct {
	// Origin is the attempt's origin, or 0 if the origin is not known.
	Origin int64
	// NewestLoad is as in OriginEvidence.
	NewestLoad int64
	// OwnFormat means that the attempt has written a checkpoint which --checkpoint has seen but the hook has not. The
	// hook would then miss the loading of that checkpoint too.
	OwnFormat bool
}

// Origin returns the attempt's origin. The origin is set only if the attempt's step numbers can be compared with those
// of other attempts. inferred means that the job has not reported an origin, and that 0 is assumed.
func (e OriginEvidence) Origin() (origin optional.Value[int64], inferred bool) {
	if e.StepsWrap {
		return origin, false
	}
	// A file is taken for the job's own checkpoint if it is newer than all that the first attempt has loaded.
	// A fine-tune that starts over loads the same pretrained weights every time.
	loadedCheckpoint := e.NewestLoad > e.FirstStart.NewestLoad
	mayHaveResumed := loadedCheckpoint || e.LoadedUndated || e.OptimizerResumed || e.OriginUnknown

	if e.Reported.Set {
		// If a job has resumed but its first step number has not grown, its numbers are relative to an epoch or
		// an attempt.
		reported := e.Reported.Value
		relative := (reported <= 0 && mayHaveResumed) || (reported <= e.FirstStart.Origin && loadedCheckpoint)
		return optional.Value[int64]{Value: reported, Set: !relative}, false
	}
	// A single step may have served only to create the optimizer's state, before a checkpoint is loaded into it.
	hookWouldSeeLoad := e.OptimizerSteps > 1 || e.HookAwaitsFirstStep
	loadedFromUnknownSource := e.Loaded && e.NewestLoad == 0
	inferred = hookWouldSeeLoad && !mayHaveResumed && !loadedFromUnknownSource && !e.FirstStart.OwnFormat
	return optional.Value[int64]{Set: inferred}, inferred
}
