package restart

// If neither the hook nor --checkpoint has watched an attempt's saves, a node searches for checkpoints after that
// attempt. This file judges what the search has found.

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/lazy"
)

var (
	// stateFile matches the name of a file that holds a training's state by itself.
	stateFile = lazy.Compile(`(?i)\.(?:pt|pth|pth\.tar|ckpt|chkpt|safetensors|distcp|msgpack|keras|npz|` +
		`pkl|pickle|h5|eqx)$|^(?:checkpoint|ckpt)[-_]?\d+$`)
	// sourceOrConfigFile matches the names of code and settings, which a job may copy beside its checkpoints.
	sourceOrConfigFile = lazy.Compile(`(?i)\.(?:py|pyc|sh|json|ya?ml|toml|wandb)$`)
	// numberedFolder matches the name of a folder that holds one checkpoint, such as checkpoint-500 or 500.
	numberedFolder = lazy.Compile(`(?i)^\d+$|(?:checkpoint|ckpt|step|epoch|iter)\D*\d`)
	// timestamp matches a date with any time of day, or a Unix time.
	timestamp = lazy.Compile(`20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_.:T ]?\d\d){0,3}|[12]\d{9,}`)
)

// IsNamedLikeCheckpoint reports whether a file is a checkpoint or a part of one, as far as its path can show that.
func IsNamedLikeCheckpoint(path string) bool {
	if stateFile.Matches(filepath.Base(path)) {
		return true
	}
	// Orbax and Transformers give the files in a checkpoint's folder other names.
	isPart := innermostNumberedFolder(path) != "" && (checkpointFileName.Matches(path) || filepath.Ext(path) == ".bin")
	return isPart && !logFileName.Matches(path) && !sourceOrConfigFile.Matches(path)
}

// innermostNumberedFolder returns "" for a path that leads through no such folder.
func innermostNumberedFolder(path string) string {
	for _, folder := range slices.Backward(strings.Split(filepath.Dir(path), "/")) {
		if numberedFolder.Matches(withoutTimestamps(folder)) {
			return withoutTimestamps(folder)
		}
	}
	return ""
}

func withoutTimestamps(name string) string { return timestamp().ReplaceAllString(name, "") }

// FoundCheckpoint is a file that is named like a checkpoint.
type FoundCheckpoint struct {
	Path     string
	Modified time.Time
}

// name tells the checkpoint from the others of its training. It leaves out the run's folder, timestamps and the names
// of a checkpoint's parts, because those may be new each time even if the script starts over.
func (c FoundCheckpoint) name() string {
	file := filepath.Base(c.Path)
	if !stateFile.Matches(file) {
		file = ""
	}
	return filepath.Join(innermostNumberedFolder(c.Path), withoutTimestamps(file))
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
