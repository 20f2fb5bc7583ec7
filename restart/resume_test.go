package restart

import (
	"reflect"
	"testing"
)

func TestMergeKeepsWhatAnyNodeHasSeen(t *testing.T) {
	leader := ResumeEvidence{Origin: new(int64(50)), Resumed: true, Epochs: &Epochs{After: 1}}
	agent := ResumeEvidence{Origin: new(int64(0)), Saved: true, SavedNew: true, Epochs: &Epochs{After: 2}}
	want := ResumeEvidence{Origin: leader.Origin, Resumed: true, Saved: true, SavedNew: true, Epochs: agent.Epochs}
	if got := leader.Merge(agent).Merge(ResumeEvidence{}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
