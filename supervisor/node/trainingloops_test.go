package node

import (
	"reflect"
	"testing"

	"stepwatch/probes/stacks"
)

func TestLoopWhoseVariablesWereNotReadDoesNotCount(t *testing.T) {
	threads := []threadOfProcess{
		{id: 1, frames: []stacks.Frame{{Function: "train_one_epoch", File: "/site-packages/library/engine.py"}}},
		{id: 2, frames: []stacks.Frame{{Function: "train_one_epoch", File: "/code/engine.py", Variables: 7}}},
	}
	got := new(sourceFiles).findTrainingLoops(threads)
	if want := (loopVariables{2: {7}}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
