package restart

import (
	"testing"
	"time"
)

func TestNamesOfFoundCheckpoints(t *testing.T) {
	for path, want := range map[string]bool{
		"out/last.pt":                                         true,
		"out/model.safetensors":                               true,
		"out/state.pkl":                                       true,
		"out/checkpoint-500/pytorch_model.bin":                true,
		"checkpoints/100/default/d/0f3a":                      true,
		"out/checkpoint_100":                                  true,
		"checkpoints/wandb/run-20261231_0300-x1/run-x1.wandb": false,
		"checkpoints/20261231030000/args.json":                false,
		"checkpoints/notes":                                   false,
		"data/train.bin":                                      false,
		"out/train.log":                                       false,
		"src/checkpoint.py":                                   false,
		"out/checkpoint-500/config.yaml":                      false,
	} {
		if got := IsNamedLikeCheckpoint(path); got != want {
			t.Errorf("%s is named like a checkpoint: %v, want %v", path, got, want)
		}
	}
}

func TestOnlyANameThatNoAttemptHasWrittenIsNew(t *testing.T) {
	launched := time.Unix(1000, 0)
	known := CheckpointNames{}
	for _, attempt := range []struct {
		path           string
		age            time.Duration
		written, isNew bool
	}{
		{"run1/checkpoint-100/model.bin", -time.Hour, false, false},
		{"run1/checkpoint-100/model.bin", time.Minute, true, true},
		{"run1/checkpoint-200/model.bin", time.Minute, true, true},
		{"run2/checkpoint-100/model.bin", time.Minute, true, false}, // The script has started over in a new folder.
		{"config_2026-12-31_03-00-00.pkl", time.Minute, true, true},
		{"config_2026-12-31_03-07-21.pkl", time.Minute, true, false},
		{"checkpoints/100/default/d/0f3a", time.Minute, true, true},
		{"checkpoints/100/default/d/77c1", time.Minute, true, false},
		{"checkpoints/200/default/d/9b02", time.Minute, true, true},
	} {
		found := []FoundCheckpoint{{Path: attempt.path, Modified: launched.Add(attempt.age)}}
		got := known.AddTo(CheckpointActivity{Launched: launched}, found)
		if (got.FileWrites > 0) != attempt.written || got.NewFileExists != attempt.isNew {
			t.Errorf("%+v gives %+v", attempt, got)
		}
	}
}
