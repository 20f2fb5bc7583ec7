package restart

import (
	"testing"
	"time"
)

func TestCheckpointActivity(t *testing.T) {
	minute := func(n int64) time.Time { return time.Unix(60*n, 0) }
	saved := ResumeEvidence{Saved: true}
	savedLate := ResumeEvidence{Saved: true, SavedLate: true}
	type activity = CheckpointActivity
	for _, test := range []struct {
		name     string
		activity CheckpointActivity
		want     ResumeEvidence
	}{
		{"nothing", activity{}, ResumeEvidence{}},
		{"a load", activity{HookSawLoad: true}, ResumeEvidence{Resumed: true}},
		{"an early save", activity{HookSaves: 1}, saved},
		{"a late save", activity{HookSaves: 1, HookSawLateSave: true}, savedLate},
		{"a new file", activity{FileWrites: 1, NewFileExists: true}, ResumeEvidence{Saved: true, SavedNew: true}},
		{"two writes", activity{FileWrites: 2}, savedLate},
		{"a write before step 2", activity{FileWrites: 1, LastFileWrite: minute(1), SecondStep: minute(2)}, saved},
		{"a write after step 2", activity{FileWrites: 1, LastFileWrite: minute(3), SecondStep: minute(2)}, savedLate},
		{"an early write without steps", activity{FileWrites: 1, LastFileWrite: minute(9)}, saved},
		{"a late write without steps", activity{FileWrites: 1, LastFileWrite: minute(11)}, savedLate},
	} {
		test.activity.Launched = minute(0)
		if got := test.activity.ResumeEvidence(); got != test.want {
			t.Errorf("%s: got %+v, want %+v", test.name, got, test.want)
		}
	}
}

func TestIsCheckpoint(t *testing.T) {
	patterns := []string{"/out/state-*.bin", "/out/saves"}
	for _, test := range []struct {
		path           string
		writerIsSaving bool
		want           bool
	}{
		{"/run/model.pt", false, true},
		{"/run/model.safetensors.tmp", false, true},
		{"/run/data.ptx", false, false},
		{"/run/checkpoint.log", false, false},
		{"/run/weights", false, false},
		{"/run/weights", true, true},
		{"/run/events.out.tfevents.1", true, false},
		{"/out/state-3.bin", false, true},
		{"/out/state-3.bin.part", false, true},
		{"/out/saves/7/shard0", false, true},
		{"/out/saves/train.log", false, false},
	} {
		if got := IsCheckpoint(test.path, patterns, test.writerIsSaving); got != test.want {
			t.Errorf("IsCheckpoint(%q) with writerIsSaving %v is %v", test.path, test.writerIsSaving, got)
		}
	}
}
