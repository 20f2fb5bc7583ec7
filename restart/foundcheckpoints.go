package restart

// This file judges the files that a search has found after an attempt whose saves nothing has watched.

import (
	"path/filepath"
	"time"

	"stepwatch/internal/lazy"
)

var (
	// A file with one of these extensions may hold a training's state, though only a search takes it for a checkpoint.
	stateFileName  = lazy.Compile(`(?i)\.(?:pkl|pickle|h5|eqx)$`)
	sourceFileName = lazy.Compile(`(?i)\.(?:py|pyc|sh|lock|ya?ml)$`)
	// numberedFolder matches the name of a folder that holds one checkpoint, such as checkpoint-500 or 500.
	numberedFolder = lazy.Compile(`(?i)^\d+$|(?:checkpoint|ckpt|step|epoch|iter)\D*\d`)
)

// IsNamedLikeCheckpoint reports whether a file, or a folder on its path, has a name that suggests a checkpoint.
func IsNamedLikeCheckpoint(path string) bool {
	isNamed := checkpointFileName.Matches(path) || stateFileName.Matches(path) ||
		numberedFolder.Matches(filepath.Base(filepath.Dir(path))) && filepath.Ext(path) == ".bin"
	return isNamed && !logFileName.Matches(path) && !sourceFileName.Matches(path)
}

// FoundCheckpoint is a file that is named like a checkpoint.
type FoundCheckpoint struct {
	Path     string
	Modified time.Time
}

// name tells the checkpoint from the others of its training. It leaves out the run's folder, because a script that
// starts over may write the same checkpoints into a new folder each time.
func (c FoundCheckpoint) name() string {
	folder := filepath.Base(filepath.Dir(c.Path))
	if !numberedFolder.Matches(folder) {
		folder = ""
	}
	return filepath.Join(folder, filepath.Base(c.Path))
}

// CheckpointNames holds the names of the checkpoints that the earlier attempts of a run have written.
type CheckpointNames map[string]bool

// AddTo adds the files that were written during an attempt to that attempt's activity, and remembers their names.
func (known CheckpointNames) AddTo(activity CheckpointActivity, found []FoundCheckpoint) CheckpointActivity {
	for _, file := range found {
		if file.Modified.Before(activity.Launched) {
			continue
		}
		activity.FileWrites = max(activity.FileWrites, 1)
		activity.NewFileExists = activity.NewFileExists || !known[file.name()]
		if file.Modified.After(activity.LastFileWrite) {
			activity.LastFileWrite = file.Modified
		}
		known[file.name()] = true
	}
	return activity
}
