package restart

import (
	"strings"
	"testing"
)

func TestCheckpointRoot(t *testing.T) {
	for path, want := range map[string]string{
		"/out/checkpoint-500/optimizer.pt":            "/out/checkpoint-500",
		"/out/checkpoint-500/global_step500/state.pt": "/out/checkpoint-500",
		"/out/iter_0001000/mp_rank_00/model.pt":       "/out/iter_0001000",
		"/runs/sft_epoch3/model-300.pt":               "/runs/sft_epoch3/model-300.pt",
		"/runs/3/last.pt":                             "/runs/3/last.pt",
		"/runs/epoch_10_baseline/last.pt":             "/runs/epoch_10_baseline/last.pt",
	} {
		if got := CheckpointRoot(path); got != want {
			t.Errorf("%s belongs to %s, want %s", path, got, want)
		}
	}
}

func TestFolderThatLacksFiles(t *testing.T) {
	siblings := []string{"checkpoint-90", "checkpoint-100", "checkpoint-110", "checkpoint-120", "step-105", "logs"}
	if got := PreviousCheckpointFolder("checkpoint-110", siblings); got != "checkpoint-100" {
		t.Errorf("the previous folder is %q", got)
	}
	previous := strings.Fields("model.safetensors optimizer.pt results.json")
	for names, want := range map[string]bool{
		"model.safetensors":              true,
		"model.safetensors optimizer.pt": false,
		"adapter.safetensors":            false,
	} {
		if LacksStateFiles(strings.Fields(names), previous) != want {
			t.Errorf("whether %q lacks files is not %v", names, want)
		}
	}
}
