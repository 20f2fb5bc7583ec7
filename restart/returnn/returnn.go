// Package returnn finds the epoch from which a training with the RETURNN framework could resume. Package restart
// compares that epoch before and after an attempt. Begin with Training.
package returnn

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Training is what the hook reads from the configuration of a running RETURNN.
type Training struct {
	// Model is the absolute path to which RETURNN appends the epoch to name a checkpoint. Model is empty if the
	// training saves nothing.
	Model string `json:"model"`
	// Epochs is the number of epochs in the whole training.
	Epochs int `json:"epochs"`
	// UnmanagedReason says why RETURNN's own manager would not restart this job. It is empty for an ordinary training.
	UnmanagedReason string `json:"unmanaged"`
	// Resubmits means that RETURNN stops before Slurm's time limit, so that Sisyphus submits the job again.
	Resubmits bool `json:"resubmits"`
}

// checkpointSuffixes has one row for each of RETURNN's backends. The checkpoint "MODEL.NNN" is complete if a file
// exists for every suffix of one row.
var checkpointSuffixes = [][]string{
	{".pt", ".opt.pt"}, // PyTorch
	{".index"},         // TensorFlow
	{".orbax/_CHECKPOINT_METADATA", ".opt.orbax/_CHECKPOINT_METADATA"}, // Orbax
	{""}, // a checkpoint in a single file
}

// LatestEpoch returns the highest epoch that has a complete checkpoint, or 0. The call can hang on a file server.
func (t Training) LatestEpoch() int {
	dir, model := filepath.Split(t.Model)
	entries, _ := os.ReadDir(dir)
	latest := 0
	// The highest epochs usually sort last, so going backwards saves a look at the files of the other epochs.
	for _, entry := range slices.Backward(entries) {
		afterModel, isOfModel := strings.CutPrefix(entry.Name(), model+".")
		number, extension, _ := strings.Cut(strings.TrimPrefix(afterModel, "pretrain."), ".")
		epoch, err := strconv.Atoi(number)
		if !isOfModel || err != nil || epoch <= latest || epoch > t.Epochs {
			continue
		}
		if isComplete(dir + strings.TrimSuffix(entry.Name(), "."+extension)) {
			latest = epoch
		}
	}
	return latest
}

// isComplete reports whether a checkpoint, which is named without a suffix, has all the files of some backend.
func isComplete(checkpoint string) bool {
	isMissing := func(suffix string) bool {
		_, err := os.Stat(checkpoint + suffix)
		return err != nil
	}
	for _, suffixes := range checkpointSuffixes {
		if !slices.ContainsFunc(suffixes, isMissing) {
			return true
		}
	}
	return false
}
