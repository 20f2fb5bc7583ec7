package restart

// This file decides whether a job that has reached its time limit gets another allocation.

import "fmt"

// Allocation describes how far a job has come before its time limit.
type Allocation struct {
	// LastAttempt describes the attempt that the time limit has ended. It has an Assessment only if it has exited
	// with an error.
	LastAttempt Failure
	// AdvancedEarlier means that an earlier attempt of this allocation has made new progress.
	AdvancedEarlier bool
	// Signalled means that the job has handled the signal which asks it to save.
	Signalled bool
	// SavedOnRequest means that the signal or a rescue has brought a checkpoint.
	SavedOnRequest bool
}

// AllocationStart is what an allocation's last attempt has started from. If the next allocation starts from the same
// point, all steps in between are lost.
type AllocationStart struct {
	// Origin and NewestLoad are as in ResumeEvidence.
	Origin     *int64 `json:"origin,omitempty"`
	NewestLoad int64  `json:"newest_load,omitempty"`
	// Saved means that the allocation has written a checkpoint.
	Saved bool `json:"saved,omitempty"`
}

func (s AllocationStart) isSameAs(other AllocationStart) bool {
	if s.Origin != nil && other.Origin != nil {
		return *s.Origin == *other.Origin
	}
	return s.NewestLoad != 0 && s.NewestLoad == other.NewestLoad
}

// RequeueDecision says whether a job gets another allocation.
type RequeueDecision struct {
	// NoRequeueReason is empty if the job is requeued.
	NoRequeueReason string
	// Warning is set if the job is requeued although nothing shows that it has advanced.
	Warning string
}

// DecideRequeue records the end of an allocation, and says whether the job is requeued.
func (l *Ledger) DecideRequeue(allocation Allocation) RequeueDecision {
	attempt := allocation.LastAttempt
	resume := &attempt.ResumeEvidence
	resume.Saved = resume.Saved || allocation.SavedOnRequest
	resume.SavedLate = resume.SavedLate || allocation.SavedOnRequest
	start := AllocationStart{Origin: resume.Origin, NewestLoad: resume.NewestLoad, Saved: resume.Saved}
	// If the hook has not seen the job's checkpoints being written, it would not see them being loaded either.
	if (resume.Saved || allocation.Signalled) && !resume.HookSawSave {
		start.NewestLoad = 0
		if resume.OriginInferred {
			start.Origin = nil
		}
	}
	// A job that starts over each time can train for long, and can rewrite its checkpoint too.
	if start.Origin == nil && start.NewestLoad == 0 {
		resume.SavedLate = false
		attempt.SteppingTime = 0
	}
	previous := l.Budget.PreviousAllocation
	l.Budget.PreviousAllocation = &start

	comparison := l.Budget.compare(attempt)
	attempt.Requested = true // This keeps record from storing the time limit as the previous failure.
	l.Budget.record(attempt, comparison)

	refuse := func(reason string) RequeueDecision { return RequeueDecision{NoRequeueReason: reason} }
	hasSameStart := previous != nil && start.isSameAs(*previous) && !resume.Epochs.advanced()
	switch {
	case attempt.Assessment.NoRetryReason != "" && !allocation.SavedOnRequest:
		return refuse("it failed when it was asked to save: " + attempt.Assessment.NoRetryReason)
	case hasSameStart && previous.Saved:
		return refuse("it has not resumed from the checkpoint of its previous allocation")
	case hasSameStart && !start.Saved:
		return refuse("it has started where its previous allocation did, and has again written no checkpoint")
	case comparison.progressProven || allocation.AdvancedEarlier || hasSameStart:
		return RequeueDecision{}
	case comparison.progressPossible:
		l.Budget.UnprovenRestarts++
		const format = "requeue %d of %d on trust, since nothing shows whether the job has advanced; " +
			stepNumberRemedy
		return RequeueDecision{Warning: fmt.Sprintf(format, l.Budget.UnprovenRestarts, maxUnprovenRestarts)}
	case l.Budget.UnprovenRestarts >= maxUnprovenRestarts:
		const format = "its progress could not be checked in %d allocations in a row; " + stepNumberRemedy
		return refuse(fmt.Sprintf(format, maxUnprovenRestarts))
	}
	return refuse("it has made no new progress in this allocation")
}
