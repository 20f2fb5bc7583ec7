package restart

import (
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
)

func TestSequencesOfFailures(t *testing.T) {
	at := func(step int64, gains ResumeEvidence) Failure {
		return Failure{Assessment: diagnose.Assessment{FailureKey: "crash"}, ResumeEvidence: gains, Crashed: true, Stepped: true, Best: step, Last: step}
	}
	with := func(f Failure, change func(*Failure)) Failure { change(&f); return f }
	long := func(f *Failure) { f.Ran = time.Hour }
	hung := func(f *Failure) { f.Crashed, f.Device = false, "GPU 0" }
	epochs := func(before, after int) ResumeEvidence {
		return ResumeEvidence{Epochs: &Epochs{Before: before, After: after, Final: 9}}
	}
	zero, fifty := ResumeEvidence{Origin: new(int64(0))}, ResumeEvidence{Origin: new(int64(50))}
	faulted := func(f *Failure) { f.Cause = diagnose.GPUFault }
	relative := ResumeEvidence{}
	assumed := ResumeEvidence{Origin: new(int64(0)), OriginInferred: true}

	for name, c := range map[string]struct {
		failures []Failure
		want     string
	}{
		"a long run renews the budget":              {[]Failure{at(90, zero), with(at(80, fifty), long), at(70, fifty)}, "restart restart stop"},
		"unless it began from nothing":              {[]Failure{at(90, zero), with(at(80, zero), long)}, "restart stop"},
		"nor does it excuse the same step":          {[]Failure{at(90, zero), with(at(90, fifty), long)}, "restart stop"},
		"another way at the same step":              {[]Failure{at(90, zero), with(at(90, fifty), func(f *Failure) { f.FailureKey, f.Ran = "oom", time.Hour })}, "restart restart"},
		"relative counts blame no GPU":              {[]Failure{with(at(90, zero), hung), with(at(40, ResumeEvidence{Resumed: true}), hung)}, "restart restart"},
		"a resume at the very step":                 {[]Failure{with(at(50, zero), hung), with(Failure{ResumeEvidence: fifty}, hung)}, "restart stop"},
		"nor does a restart that shows no step":     {[]Failure{with(at(50, zero), hung), with(Failure{}, hung)}, "restart stop"},
		"nor an origin that is only assumed":        {[]Failure{with(at(90, assumed), hung), with(at(40, assumed), hung)}, "restart restart"},
		"but the same count then spends the budget": {[]Failure{at(90, assumed), at(90, assumed)}, "restart stop"},
		"relative counts make no GPU fault recur":   {[]Failure{with(at(90, relative), faulted), with(at(40, relative), faulted)}, "restart restart"},
		"the same relative count spends the budget": {[]Failure{at(90, relative), with(at(90, relative), long)}, "restart stop"},
		"but not if something was saved":            {[]Failure{at(90, relative), at(90, ResumeEvidence{Saved: true, SavedLate: true})}, "restart restart"},
		"RETURNN has no cap":                        {[]Failure{at(5, epochs(0, 1)), at(5, epochs(1, 2)), at(5, epochs(2, 3)), at(6, epochs(3, 3))}, "restart restart restart stop"},
		"RETURNN is restarted after a hang":         {[]Failure{with(at(5, epochs(0, 0)), hung)}, "restart"},
		"but not once all epochs are there":         {[]Failure{at(5, epochs(8, 9))}, "stop"},
		"and not when it only does a search":        {[]Failure{with(at(5, ResumeEvidence{Epochs: &Epochs{Final: 9, Unmanaged: "its task is search"}}), hung)}, "stop"},
	} {
		ledger := Ledger{Policy: Policy{MaxRestarts: 1}}
		var got []string
		for _, f := range c.failures {
			got = append(got, string(ledger.Decide(f).Action))
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: %v, want %s", name, got, c.want)
		}
	}
}

func TestTrustHasABound(t *testing.T) {
	ledger := Ledger{Policy: Policy{MaxRestarts: 3}}
	restarts := 0
	for step := int64(100); ledger.Decide(Failure{Stepped: true, Best: step, Last: step}).Action == Restart; step-- {
		restarts++
	}
	if restarts != 3+maxUnproven {
		t.Errorf("a job whose steps cannot be compared was restarted %d times", restarts)
	}
}

// The same failure at the same number stops a job at once only if the number is known to be the same step.
func TestUnknownNumbersGetTheWholeBudget(t *testing.T) {
	for name, gains := range map[string]ResumeEvidence{
		"unnumbered steps":                  {},
		"a resume that the hook cannot see": {Origin: new(int64(0)), OriginInferred: true, Saved: true, SavedLate: true},
		"settings saved at each start":      {Resumed: true, Saved: true},
	} {
		ledger := Ledger{Policy: Policy{MaxRestarts: 3}}
		restarts := 0
		for ledger.Decide(Failure{ResumeEvidence: gains, Stepped: true, Best: 12, Last: 12}).Action == Restart {
			restarts++
		}
		if restarts != 3 {
			t.Errorf("a job with %s was restarted %d times", name, restarts)
		}
	}
}
