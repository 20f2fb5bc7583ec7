package probes

import "testing"

func TestWorstVerdict(t *testing.T) {
	for _, test := range []struct {
		parts []Verdict
		want  Verdict
	}{
		{nil, Unknown},
		{[]Verdict{Healthy, Healthy}, Healthy},
		{[]Verdict{Healthy, Unknown}, Unknown},
		{[]Verdict{Unknown, Unhealthy, Healthy}, Unhealthy},
	} {
		if got := WorstVerdict(test.parts...); got != test.want {
			t.Errorf("%v make the whole %s, want %s", test.parts, got, test.want)
		}
	}
}

func TestTheFirstOfTheWorstFindingsDecides(t *testing.T) {
	findings := []Finding{{Verdict: Healthy}, {Verdict: Unknown, Reason: "first"}, {Verdict: Unknown, Reason: "second"}}
	if got := WorstFinding(findings); got.Reason != "first" {
		t.Errorf("got %v", got)
	}
}
