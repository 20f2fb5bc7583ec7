package restart

import (
	"path/filepath"
	"slices"
	"time"

	"stepwatch/internal/lazy"
)

// startupSavePeriod is how long after the launch a job that shows no steps may be saving what it has just loaded.
const startupSavePeriod = 10 * time.Minute

// CheckpointActivity is what a node has seen of an attempt's checkpoints, through the hook and through the files that
// match --checkpoint.
type CheckpointActivity struct {
	// Launched is when the attempt started.
	Launched time.Time
	// SecondStep is when the attempt's step number first changed. It is zero if the number never did.
	SecondStep time.Time

	// HookSawLoad means that the hook saw some state being loaded.
	HookSawLoad bool
	// HookSaves counts the checkpoints that the hook saw being saved.
	HookSaves int
	// HookSawLateSave means that one of those checkpoints was saved after some steps.
	HookSawLateSave bool

	// FileWrites counts the changes to the files that match --checkpoint.
	FileWrites int
	// LastFileWrite is the time of the newest of those changes.
	LastFileWrite time.Time

	// NewFileExists means that a checkpoint was written under a new name, and that the file is still there.
	NewFileExists bool
}

// ResumeEvidence sums up the activity. It leaves the origin and the epochs for the caller to fill in.
func (a CheckpointActivity) ResumeEvidence() ResumeEvidence {
	trainingSince := a.SecondStep
	if trainingSince.IsZero() {
		trainingSince = a.Launched.Add(startupSavePeriod)
	}
	return ResumeEvidence{
		Resumed:   a.HookSawLoad,
		Saved:     a.HookSaves > 0 || a.FileWrites > 0,
		SavedNew:  a.NewFileExists,
		SavedLate: a.HookSawLateSave || a.FileWrites > 1 || a.LastFileWrite.After(trainingSince),
	}
}

var (
	checkpointFileName = lazy.Compile(
		`(?i)\.(?:pt|pth|ckpt|chkpt|safetensors|distcp|msgpack|keras|npz)\b|checkpoint|ckpt|tempstate`)
	logFileName = lazy.Compile(`(?i)\.(?:log|out|err|txt|csv|jsonl|lock)$|tfevents`)
)

// IsCheckpoint reports whether a file that the job is writing is a checkpoint. path is absolute, and so are patterns,
// which come from --checkpoint. writerIsSaving means that the hook has seen the file's writer enter torch.save.
func IsCheckpoint(path string, patterns []string, writerIsSaving bool) bool {
	matchesPath := func(pattern string) bool { return matchesCheckpointPattern(pattern, path) }
	if slices.ContainsFunc(patterns, matchesPath) && !logFileName.Matches(path) {
		return true
	}
	name := filepath.Base(path)
	return !logFileName.Matches(name) && (writerIsSaving || checkpointFileName.Matches(name))
}

// matchesCheckpointPattern also accepts a file inside a folder that matches, and a temporary name that begins as a
// match.
func matchesCheckpointPattern(pattern, path string) bool {
	for ; path != "/" && path != "."; path = filepath.Dir(path) {
		if matched, _ := filepath.Match(pattern+"*", path); matched {
			return true
		}
	}
	return false
}
