package restart

import (
	"fmt"
	"testing"

	"stepwatch/internal/optional"
)

func TestOrigin(t *testing.T) {
	reported := func(origin int64) optional.Value[int64] { return optional.Value[int64]{Value: origin, Set: true} }
	pretrained := StartingPoint{NewestLoad: 100}
	type evidence = OriginEvidence
	for _, test := range []struct {
		name     string
		evidence OriginEvidence
		want     string
	}{
		{"nothing is known", evidence{}, "unknown"},
		{"a fresh start", evidence{Reported: reported(0)}, "0"},
		{"a resume", evidence{Reported: reported(40), NewestLoad: 200}, "40"},
		{"numbers that wrap", evidence{Reported: reported(40), StepsWrap: true}, "unknown"},
		{"numbers from 0 after a load", evidence{Reported: reported(0), NewestLoad: 200}, "unknown"},
		{"numbers from 0 after a stream", evidence{Reported: reported(0), LoadedUndated: true}, "unknown"},
		{"numbers from 0 in a used optimizer", evidence{Reported: reported(0), OptimizerResumed: true}, "unknown"},
		{
			"a fine-tune that starts over",
			evidence{Reported: reported(0), NewestLoad: 100, FirstStart: pretrained},
			"0",
		},
		{
			"the same first number after a newer checkpoint",
			evidence{Reported: reported(9), NewestLoad: 200, FirstStart: StartingPoint{Origin: 9}},
			"unknown",
		},
		{"an optimizer and no load", evidence{OptimizerSteps: 2}, "inferred 0"},
		{"a hook and no step yet", evidence{HookAwaitsFirstStep: true}, "inferred 0"},
		{"an optimizer whose loads cannot be seen", evidence{OptimizerSteps: 2, OriginUnknown: true}, "unknown"},
		{"a single step", evidence{OptimizerSteps: 1}, "unknown"},
		{"an optimizer and a checkpoint", evidence{OptimizerSteps: 2, Loaded: true, NewestLoad: 200}, "unknown"},
		{"a load from an unknown source", evidence{OptimizerSteps: 2, Loaded: true}, "unknown"},
		{
			"an optimizer and pretrained weights",
			evidence{OptimizerSteps: 2, Loaded: true, NewestLoad: 100, FirstStart: pretrained},
			"inferred 0",
		},
		{"the job's own format", evidence{OptimizerSteps: 2, FirstStart: StartingPoint{OwnFormat: true}}, "unknown"},
	} {
		origin, inferred := test.evidence.Origin()
		got := "unknown"
		if origin.Set {
			got = fmt.Sprint(origin.Value)
		}
		if inferred {
			got = "inferred " + got
		}
		if got != test.want {
			t.Errorf("%s: the origin is %s, want %s", test.name, got, test.want)
		}
	}
}
