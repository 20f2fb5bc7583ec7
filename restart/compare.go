package restart

import (
	"slices"
	"time"
)

// maxUnprovenRestarts limits the restarts in a row after which the job may or may not have advanced. Without a
// limit, a job that never resumes would be restarted for ever.
const maxUnprovenRestarts = 10

// longSteppingTime is how long an attempt must have been stepping for the time alone to count as progress.
const longSteppingTime = 30 * time.Minute

// comparison is what a failure shows when it is compared with the job's earlier failures.
type comparison struct {
	// previous is the failure before this one.
	previous PreviousFailure

	// globalSteps means that the attempt's step numbers count from the start of the whole training. Only such
	// numbers can be compared between attempts.
	globalSteps bool
	// newBestStep means that the attempt reached a higher step number than any earlier attempt.
	newBestStep bool
	// progressProven means that the job is known to have advanced, which renews the budget.
	progressProven bool
	// progressPossible means that there is no proof, but the job may have advanced. The job is then restarted "on
	// trust", which counts against maxUnprovenRestarts and not against the budget.
	progressPossible bool

	// repeatedAtSameStep means that the attempt failed with the same key and at the same step number as the previous
	// attempt, and that no checkpoint suggests that the job advanced between the two.
	repeatedAtSameStep bool
	// recurredWithoutProgress means that a failure with the same key has caused a restart since the last progress.
	recurredWithoutProgress bool
	// hungEarlierOnSameGPU means that the attempt hung on the same GPU as the previous attempt, at a step that the
	// previous attempt had passed. A bug in the program would have hung at the same step, so the GPU is suspect.
	hungEarlierOnSameGPU bool
}

// compare compares a failure with the failures that the budget has recorded.
func (b Budget) compare(failure Failure) comparison {
	resume := failure.ResumeEvidence
	key := failure.Assessment.FailureKey
	result := comparison{previous: b.Previous}

	// The hook misses loads in formats that it does not watch, so an origin that it has only inferred proves nothing.
	originOnlyInferred := resume.OriginInferred && resume.Origin != nil && *resume.Origin == 0
	result.globalSteps = resume.Origin != nil && !originOnlyInferred
	result.newBestStep = failure.Stepped && (b.BestStep == nil || failure.BestStep > *b.BestStep)

	// If the job seems to have started again from step 0, neither a save nor a long attempt proves progress.
	fromScratch := b.Rewound(resume.Origin)
	saved := (resume.SavedNew || resume.SavedLate) && !fromScratch
	steppedLong := failure.SteppingTime >= longSteppingTime && !fromScratch

	checkpointAdvanced := saved && (resume.SavedNew || (!result.globalSteps && resume.Resumed))
	sameStepNumber := failure.Stepped && b.Previous.LastStep != nil && failure.LastStep == *b.Previous.LastStep
	result.repeatedAtSameStep = sameStepNumber && key == b.Previous.FailureKey && !checkpointAdvanced

	trainedFurther := (saved || steppedLong) && !result.repeatedAtSameStep
	result.progressProven = result.newBestStep || resume.Epochs.advanced() || trainedFurther

	// The same failure after the same number of steps, with nothing saved, counts as no progress.
	progressUnknown := failure.Stepped && !result.globalSteps && (saved || !result.repeatedAtSameStep)
	// Without any steps to go by, the job may have advanced if it has rewritten a checkpoint or has worked for long.
	if failure.StepsUnknown && (resume.Saved || failure.ActiveTime >= startupSavePeriod) {
		progressUnknown = true
	}
	result.progressPossible = progressUnknown && !result.progressProven && b.UnprovenRestarts < maxUnprovenRestarts

	noProgress := !result.progressProven && !result.progressPossible
	result.recurredWithoutProgress = noProgress && slices.Contains(b.FailureKeys, key)

	sameGPU := failure.Assessment.Device != "" && failure.Assessment.Device == b.Previous.Device
	if sameGPU && result.globalSteps && b.Previous.LastStep != nil {
		result.hungEarlierOnSameGPU = failure.reachedStep() < *b.Previous.LastStep
	}
	return result
}

// ProvesProgress reports whether the job is known to have advanced in the attempt that has ended with this failure.
func (b Budget) ProvesProgress(failure Failure) bool { return b.compare(failure).progressProven }

// Rewound reports whether an attempt with this origin has started from step 0 although earlier
// attempts had got further, and so has thrown their steps away.
func (b Budget) Rewound(origin *int64) bool {
	return origin != nil && *origin <= 0 && b.BestStep != nil && *b.BestStep > 1
}

// reachedStep returns the highest global step of the attempt. The attempt's origin must be known.
func (f Failure) reachedStep() int64 {
	if f.Stepped {
		return f.BestStep
	}
	return *f.ResumeEvidence.Origin
}
