package restart

import (
	"fmt"
	"slices"

	"stepwatch/diagnose"
)

// Ledger remembers the failures of one job, and decides what follows each new failure.
type Ledger struct {
	Policy Policy
	Budget Budget
}

// stepNumberRemedy is the remedy for step numbers that cannot be compared between attempts.
const stepNumberRemedy = "pass the global step to stepwatch.beat, or name new checkpoints with --checkpoint"

// Decide records a failure and says what to do about it. The first rule that applies decides.
func (l *Ledger) Decide(failure Failure) Decision {
	comparison := l.Budget.compare(failure)
	// A warm attempt that fails before its first step may have failed because it was forked, so it does not count.
	// The nodes start the next attempt cold.
	warmStartFailed := failure.StartedWarm && !failure.Stepped
	// An attempt also does not count if it may have failed on the half-written checkpoint of the attempt before.
	// A port in use, or a lack of memory, has nothing to do with that checkpoint.
	resumeFailed := len(l.Budget.HalfWritten) > 0 && !failure.Stepped && !failure.Assessment.Transient &&
		l.Policy.MaxRestarts > 0
	if !warmStartFailed && !resumeFailed {
		l.Budget.record(failure, comparison)
	}

	switch {
	case failure.Fault.Found():
		return newDecision(Cordon, "%s", failure.Fault)
	case failure.Survivors > 0:
		return newDecision(Cordon, "a process survived SIGKILL")
	case failure.Cancelled:
		return newDecision(Stop, "the job was told to end")
	case failure.Requested && failure.CannotRestartReason == "":
		return newDecision(Restart, "restart on request")
	case warmStartFailed && failure.CannotRestartReason == "":
		return newDecision(Restart, "the warm start made no step; restarting cold, without spending the budget")
	case resumeFailed && failure.CannotRestartReason == "":
		l.Budget.HalfWritten = nil
		l.Budget.HasSetAside = true
		const reason = "restart without the half-written checkpoint, and without spending the budget"
		return Decision{Action: Restart, Reason: reason, SetAside: true}
	case comparison.hungEarlierOnSameGPU:
		l.Budget.Previous.Device = "" // After the cordon, the same name will mean another GPU.
		const reason = "the job hung again on %s, before step %d, which it had passed"
		return newDecision(Cordon, reason, failure.Assessment.Device, *comparison.previous.LastStep)
	case failure.Assessment.Cause == diagnose.GPUFault && comparison.recurredWithoutProgress:
		return newDecision(Cordon, "CUDA has reported a fault of the hardware twice, with no new progress")
	case failure.CannotRestartReason != "":
		return newDecision(Stop, "%s", failure.CannotRestartReason)
	case l.Policy.MaxRestarts == 0 && failure.Assessment.NoRetryReason == "":
		return newDecision(Stop, "--max-restarts is 0")
	}

	decision, applies := failure.ResumeEvidence.Epochs.decide(failure.Crashed && !failure.Assessment.Transient)
	if !applies || l.Policy.MaxRestarts == 0 {
		decision = l.decideByProgress(failure, comparison)
	}
	// A failure that only warm attempts have had may come from the fork, so the job gets a cold attempt before it is
	// stopped.
	if decision.Action == Stop && failure.StartedWarm && failure.Assessment.FailureKey != failure.LastColdFailureKey {
		const reason = "only warm attempts have failed in this way; restarting cold, without spending the budget"
		return Decision{Action: Restart, Reason: reason, Cold: true}
	}
	if decision.Action == Restart {
		decision.Delay = l.restartDelay(failure.Assessment.ServiceOutage)
	}
	if decision.Delay > 0 {
		decision.Reason += fmt.Sprintf(", in %v", decision.Delay)
	}
	return decision
}

// decideByProgress chooses between a restart and a stop for a job on healthy hardware, and counts the restart.
func (l *Ledger) decideByProgress(failure Failure, comparison comparison) Decision {
	budget := &l.Budget
	savedEarlyTwice := comparison.previous.SavedEarly && budget.Previous.SavedEarly
	stepsAmbiguous := failure.Stepped && !comparison.globalSteps || failure.StepsUnknown
	nothingNew := !failure.ResumeEvidence.SavedNew && !comparison.newBestStep
	budgetSpent := budget.Restarts >= l.Policy.MaxRestarts

	switch {
	case failure.Assessment.NoRetryReason != "":
		return newDecision(Stop, "%s", failure.Assessment.NoRetryReason)
	case failure.Assessment.RetryOnce && comparison.recurredWithoutProgress:
		const reason = "%s again with no new progress, so it is a fault of the program"
		return newDecision(Stop, reason, failure.Assessment.Cause)
	case comparison.repeatedAtSameStep && comparison.globalSteps && !failure.Assessment.ServiceOutage:
		const reason = "the same failure after step %d twice, so it is a fault of the program"
		return newDecision(Stop, reason, failure.LastStep)
	case comparison.progressPossible:
		budget.UnprovenRestarts++
		const reason = "restart %d of %d on trust, since nothing shows whether the job has advanced; " +
			stepNumberRemedy
		return newDecision(Restart, reason, budget.UnprovenRestarts, maxUnprovenRestarts)
	case savedEarlyTwice && nothingNew && !stepsAmbiguous && !failure.Assessment.ServiceOutage:
		return newDecision(Stop, "the job only rewrites its checkpoint at each start, and then fails")
	case budgetSpent && stepsAmbiguous:
		const reason = "no new progress after restart %d of %d, as far as can be seen; " + stepNumberRemedy
		return newDecision(Stop, reason, budget.Restarts, l.Policy.MaxRestarts)
	case budgetSpent:
		return newDecision(Stop, "no new progress after restart %d of %d", budget.Restarts, l.Policy.MaxRestarts)
	}
	budget.Restarts++
	// Clip makes append copy the keys, because copies of the budget share them.
	budget.FailureKeys = append(slices.Clip(budget.FailureKeys), failure.Assessment.FailureKey)
	return newDecision(Restart, "restart %d of %d", budget.Restarts, l.Policy.MaxRestarts)
}
