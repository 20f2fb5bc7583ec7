package restart

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
)

// crashAt returns a crash after a step, with some changes applied to it.
func crashAt(step int64, resume ResumeEvidence, changes ...func(*Failure)) Failure {
	failure := Failure{ResumeEvidence: resume, Crashed: true, Stepped: true, BestStep: step, LastStep: step}
	failure.Assessment.FailureKey = "crash"
	for _, change := range changes {
		change(&failure)
	}
	return failure
}

func afterAnHour(failure *Failure) { failure.SteppingTime = time.Hour }
func outOfMemory(failure *Failure) { failure.Assessment.FailureKey = "oom" }
func cudaFault(failure *Failure)   { failure.Assessment.Cause = diagnose.GPUFault }

func hungOnGPU(failure *Failure) {
	failure.Crashed = false
	failure.Assessment.Device = "GPU 0"
}

func hangBeforeFirstStep(resume ResumeEvidence) Failure {
	failure := Failure{ResumeEvidence: resume}
	hungOnGPU(&failure)
	return failure
}

func TestSequencesOfFailures(t *testing.T) {
	epochs := func(before, after int) ResumeEvidence {
		return ResumeEvidence{Epochs: &Epochs{Before: before, After: after, Final: 9}}
	}
	fromZero := ResumeEvidence{Origin: new(int64(0))}
	fromFifty := ResumeEvidence{Origin: new(int64(50))}
	relative := ResumeEvidence{}
	inferred := ResumeEvidence{Origin: new(int64(0)), OriginInferred: true}
	search := ResumeEvidence{Epochs: &Epochs{Final: 9, UnmanagedReason: "its task is search"}}

	check := func(name, want string, failures ...Failure) {
		t.Helper()
		ledger := Ledger{Policy: Policy{MaxRestarts: 1}}
		var got []string
		for _, failure := range failures {
			got = append(got, string(ledger.Decide(failure).Action))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: %v, want %s", name, got, want)
		}
	}
	check("a long attempt renews the budget", "restart restart stop",
		crashAt(90, fromZero), crashAt(80, fromFifty, afterAnHour), crashAt(70, fromFifty))
	check("a long attempt from step 0 does not renew the budget", "restart stop",
		crashAt(90, fromZero), crashAt(80, fromZero, afterAnHour))
	check("a long attempt does not excuse the same failure at the same step", "restart stop",
		crashAt(90, fromZero), crashAt(90, fromFifty, afterAnHour))
	check("another kind of failure at the same step is no repeat", "restart restart",
		crashAt(90, fromZero), crashAt(90, fromFifty, afterAnHour, outOfMemory))

	unknownSteps := func(resume ResumeEvidence, activeTime time.Duration) Failure {
		failure := Failure{ResumeEvidence: resume, Crashed: true, StepsUnknown: true, ActiveTime: activeTime}
		failure.Assessment.FailureKey = "crash"
		return failure
	}
	check("unknown steps with nothing saved spend the budget", "restart stop",
		unknownSteps(relative, time.Minute), unknownSteps(relative, time.Minute))
	savedNew := unknownSteps(ResumeEvidence{Saved: true, SavedNew: true}, time.Minute)
	check("unknown steps with new checkpoints renew the budget", strings.Repeat("restart ", 19)+"restart",
		slices.Repeat([]Failure{savedNew}, 20)...)
	check("unknown steps after long work get a limited trust", strings.Repeat("restart ", 11)+"stop",
		slices.Repeat([]Failure{unknownSteps(relative, time.Hour)}, 12)...)

	check("an earlier hang on the same GPU blames the GPU", "restart cordon",
		crashAt(90, fromZero, hungOnGPU), crashAt(60, fromFifty, hungOnGPU))
	check("relative step numbers blame no GPU", "restart restart",
		crashAt(90, fromZero, hungOnGPU), crashAt(40, ResumeEvidence{Resumed: true}, hungOnGPU))
	check("a hang right after resuming at the same step blames no GPU", "restart stop",
		crashAt(50, fromZero, hungOnGPU), hangBeforeFirstStep(fromFifty))
	check("a restart that shows no step blames no GPU", "restart stop",
		crashAt(50, fromZero, hungOnGPU), hangBeforeFirstStep(relative))
	check("an inferred origin blames no GPU", "restart restart",
		crashAt(90, inferred, hungOnGPU), crashAt(40, inferred, hungOnGPU))
	check("a second CUDA fault without progress blames the GPU", "restart cordon",
		crashAt(90, fromZero, cudaFault), crashAt(60, fromFifty, cudaFault))
	check("a second CUDA fault is excused if the job may have advanced", "restart restart",
		crashAt(90, relative, cudaFault), crashAt(40, relative, cudaFault))

	check("the same number after an inferred origin spends the budget", "restart stop",
		crashAt(90, inferred), crashAt(90, inferred))
	check("the same relative number spends the budget", "restart stop",
		crashAt(90, relative), crashAt(90, relative, afterAnHour))
	check("the same relative number is excused by a checkpoint", "restart restart",
		crashAt(90, relative), crashAt(90, ResumeEvidence{Saved: true, SavedLate: true}))

	check("RETURNN is restarted while it saves new epochs", "restart restart restart stop",
		crashAt(5, epochs(0, 1)), crashAt(5, epochs(1, 2)), crashAt(5, epochs(2, 3)), crashAt(6, epochs(3, 3)))
	check("RETURNN is restarted after a hang", "restart", crashAt(5, epochs(0, 0), hungOnGPU))
	check("RETURNN is not restarted once all epochs are trained", "stop", crashAt(5, epochs(8, 9)))
	check("RETURNN is not restarted when it only does a search", "stop", crashAt(5, search, hungOnGPU))
}

func TestRestartsOnTrustAreLimitedAndWaitEverLonger(t *testing.T) {
	ledger := Ledger{Policy: Policy{MaxRestarts: 3}}
	var delays []time.Duration
	for step := int64(100); ; step-- {
		decision := ledger.Decide(Failure{Stepped: true, BestStep: step, LastStep: step})
		if decision.Action != Restart {
			break
		}
		delays = append(delays, decision.Delay)
	}
	if len(delays) != 3+maxUnprovenRestarts {
		t.Errorf("a job whose steps cannot be compared was restarted %d times", len(delays))
	}
	if got := fmt.Sprint(delays); got != "[0s 2s 4s 8s 16s 32s 1m4s 2m8s 4m16s 5m0s 5m0s 5m0s 5m0s]" {
		t.Errorf("the delays are %s", got)
	}
}

// The same failure at the same number stops a job at once only if the number is known to be the same step.
func TestUnknownNumbersGetTheWholeBudget(t *testing.T) {
	for name, resume := range map[string]ResumeEvidence{
		"unnumbered steps":              {},
		"a resume that the hook missed": {Origin: new(int64(0)), OriginInferred: true, Saved: true, SavedLate: true},
		"settings saved at each start":  {Resumed: true, Saved: true},
	} {
		ledger := Ledger{Policy: Policy{MaxRestarts: 3}}
		restarts := 0
		failure := Failure{ResumeEvidence: resume, Stepped: true, BestStep: 12, LastStep: 12}
		for ledger.Decide(failure).Action == Restart {
			restarts++
		}
		if restarts != 3 {
			t.Errorf("a job with %s was restarted %d times", name, restarts)
		}
	}
}

// An origin of 0 and a fixed delay of 0 mean something else than their absence, so they must be stored.
func TestStoredForms(t *testing.T) {
	const emptyBudget = `{"best_step":null,"restarts":0,"ways":null,` +
		`"previous":{"way":"","last_step":null,"saved_early":false}}`
	for want, value := range map[string]any{
		`{}`:                      Failure{},
		`{"resume":{"origin":0}}`: Failure{ResumeEvidence: ResumeEvidence{Origin: new(int64(0))}},
		`{"backoff_ns":0}`:        Policy{Backoff: new(time.Duration(0))},

		emptyBudget: Budget{
			Previous: PreviousFailure{Device: "GPU 0"},
		},
	} {
		if got, err := json.Marshal(value); err != nil || string(got) != want {
			t.Errorf("%+v is stored as %s (%v), want %s", value, got, err, want)
		}
	}
}

func TestAServiceGetsTimeToRecover(t *testing.T) {
	ledger := Ledger{Policy: Policy{MaxRestarts: 5}}
	var got []string
	for range 6 {
		// The same step again is no fault of the program here.
		failure := crashAt(7, ResumeEvidence{Origin: new(int64(5))})
		failure.Assessment.ServiceOutage = true
		decision := ledger.Decide(failure)
		got = append(got, fmt.Sprint(decision.Action, " ", decision.Delay))
	}
	const want = "restart 5s, restart 20s, restart 1m20s, restart 5m0s, restart 5m0s, stop 0s"
	if strings.Join(got, ", ") != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func TestAWarmAttemptThatMakesNoStepLeavesTheBudgetAsItWas(t *testing.T) {
	fromZero := ResumeEvidence{Origin: new(int64(0))}
	ledger := Ledger{Policy: Policy{MaxRestarts: 1}}
	ledger.Decide(crashAt(5, fromZero))
	before := fmt.Sprintf("%+v", ledger.Budget)
	failedStart := Failure{Crashed: true, StartedWarm: true}
	failedStart.Assessment.NoRetryReason = "a ModuleNotFoundError does not go away"
	if decision := ledger.Decide(failedStart); decision.Action != Restart || decision.Delay != 0 {
		t.Errorf("a failed warm start gives %+v", decision)
	}
	if after := fmt.Sprintf("%+v", ledger.Budget); after != before {
		t.Errorf("the budget has changed from %s to %s", before, after)
	}
	warmCrash := crashAt(5, fromZero, func(failure *Failure) { failure.StartedWarm = true })
	warmCrash.LastColdFailureKey = "oom"
	if decision := ledger.Decide(warmCrash); decision.Action != Restart || !decision.Cold {
		t.Errorf("a crash that no cold attempt has had gives %+v", decision)
	}
	warmCrash.LastColdFailureKey = "crash"
	if decision := ledger.Decide(warmCrash); decision.Action != Stop {
		t.Errorf("the same crash after a warm start gives %+v", decision)
	}
}
