package record

import (
	"reflect"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/probes"
	"stepwatch/probes/stacks"
)

// incidentWith has one word in the fields that hold the job's text, and another in those that are structure.
func incidentWith(text, structure string) Incident {
	frames := []stacks.Frame{{Function: text, File: "/" + text + "/train.py", Line: 3}}
	call := &stacks.Call{Name: structure, Path: text}
	thread := stacks.Thread{Name: text, Frames: frames, Call: call, Lock: &stacks.Lock{Path: text}}
	return Incident{
		Time: time.Unix(1, 0), Host: structure, Trigger: structure, Action: Action(structure), Reason: text, Work: text,
		Diagnosis: diagnose.Diagnosis{
			Cause: diagnose.Cause(structure), Summary: text, Error: text, Notes: []string{text}, Device: structure,
			Culprits: []int{},
			Groups:   []diagnose.Group{{Frames: frames, Hosts: []string{structure}, Location: text, Doing: text}},
		},
		Phases:    map[int]string{1: text},
		Checks:    []probes.Finding{{Host: structure, Check: structure, Reason: structure, Message: text}},
		Collected: []Collected{{Output: text, Problem: text}},
		Output:    []string{text},
		Processes: []stacks.Process{{Name: text, State: structure, Problem: text, Threads: []stacks.Thread{thread}}},
	}
}

func TestRedactionChangesTextOnlyAndInACopy(t *testing.T) {
	const value = "rank-stuck"
	var redactor secret.Redactor
	redactor.Learn(value)
	original := incidentWith(value, value)
	got := redactedBy(&redactor, original)
	if !reflect.DeepEqual(got, incidentWith(secret.Marker, value)) {
		t.Errorf("got %+v", got)
	}
	if !reflect.DeepEqual(original, incidentWith(value, value)) {
		t.Errorf("the original has become %+v", original)
	}
}
