package restart

import (
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"

	"stepwatch/diagnose"
)

// Ledger remembers the failures of one job, and decides what follows each new failure.
type Ledger struct {
	Policy Policy
	Budget Budget
}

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
	// A job is not given up for a failure that it may have only because it was forked.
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

// restartDelay returns the wait before the restart that was just counted. By default the first restart since the
// last new progress is immediate, and the later ones wait 2 s, 4 s and so on, up to five minutes. After an
// outage of a service the waits are 5 s, 20 s, 80 s and five minutes, since a rate limit lasts for minutes.
func (l *Ledger) restartDelay(serviceOutage bool) time.Duration {
	if l.Policy.Backoff != nil {
		return *l.Policy.Backoff
	}
	firstDelay := 2 * time.Second
	multiplier := 2.0
	delayedRestarts := l.Budget.Restarts + l.Budget.UnprovenRestarts - 1
	if serviceOutage {
		firstDelay = 5 * time.Second
		multiplier = 4
		delayedRestarts = max(delayedRestarts+1, 1)
	}
	delays := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstDelay),
		backoff.WithMultiplier(multiplier),
		backoff.WithMaxInterval(5*time.Minute),
		backoff.WithRandomizationFactor(0),
		backoff.WithMaxElapsedTime(0),
		backoff.WithClockProvider(stoppedClock{}),
	)
	const doublingsToMaxInterval = 10
	var delay time.Duration
	for range min(delayedRestarts, doublingsToMaxInterval) {
		delay = delays.NextBackOff()
	}
	return delay
}

// stoppedClock keeps the backoff library from reading the real clock.
type stoppedClock struct{}

func (stoppedClock) Now() time.Time { return time.Time{} }
