package node

// This file finds the step at which a loss has become NaN, and the last checkpoint from before that step.

import (
	"cmp"
	"path/filepath"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/joblog"
	"stepwatch/restart"
)

// NaNLoss describes a loss that stays NaN.
type NaNLoss struct {
	// Step is the first step with such a loss, or nil if that is unknown.
	Step *int64
	// Checkpoint is the newest checkpoint from before that step that is still there, or empty if none was found.
	Checkpoint string
}

// nanLossFinder follows the job's latest series of losses that are NaN. Its mutex guards all fields.
type nanLossFinder struct {
	sync.Mutex
	// began identifies the series, and step is the node's step when the series was first seen.
	began time.Time
	step  *int64
	// searched is nil until a series has persisted, and is closed when the search for the checkpoint has set result.
	searched chan struct{}
	result   *NaNLoss
}

// pollNaNLoss returns nil until a loss has stayed NaN, and the search for its checkpoint has ended. It does not block.
func (a *Attempt) pollNaNLoss() *NaNLoss {
	series, found := a.output.lines.NaNLoss()
	finder := &a.nanLoss
	finder.Lock()
	defer finder.Unlock()
	if found && !series.Began.Equal(finder.began) {
		finder.began = series.Began
		finder.step = a.progress.step()
	}
	if series.Persists && finder.searched == nil {
		finder.searched = make(chan struct{})
		step := cmp.Or(series.Step, finder.step)
		guard.Go("looking for the last good checkpoint", func() {
			defer close(finder.searched)
			search := func() string { return a.lastCheckpointBefore(series) }
			checkpoint := guard.WithTimeout(fileServerTimeout, "", search)
			finder.Lock()
			defer finder.Unlock()
			finder.result = &NaNLoss{Step: step, Checkpoint: checkpoint}
		})
	}
	return finder.result
}

// awaitNaNLoss lets the last status of an attempt report a loss that has stayed NaN until just before the end.
func (a *Attempt) awaitNaNLoss() {
	a.pollNaNLoss()
	a.nanLoss.Lock()
	searched := a.nanLoss.searched
	a.nanLoss.Unlock()
	if searched != nil {
		<-searched
	}
}

// lastCheckpointBefore returns the newest checkpoint of which no file was written after the last finite loss. Other
// trainings may have left checkpoints too, so one from before this attempt counts only if the hook saw it being loaded,
// or if it lies beside one that this attempt has written.
func (a *Attempt) lastCheckpointBefore(series joblog.NaNSeries) string {
	launched := a.progress.launched
	newestByPath := map[string]time.Time{}
	ownFolders := map[string]bool{}
	loaded := time.Unix(0, a.beats.history().NewestLoad)
	for _, file := range a.findCheckpoints() {
		path := restart.CheckpointRoot(file.Path)
		if file.Modified.After(newestByPath[path]) {
			newestByPath[path] = file.Modified
		}
		if file.Modified.After(launched) || file.Modified.Equal(loaded) || len(a.config.Checkpoints) > 0 {
			ownFolders[filepath.Dir(path)] = true
		}
	}
	var older []restart.FoundCheckpoint
	for path, modified := range newestByPath {
		if ownFolders[filepath.Dir(path)] && !modified.After(cmp.Or(series.LastFinite, launched)) {
			older = append(older, restart.FoundCheckpoint{Path: path, Modified: modified})
		}
	}
	return newestCheckpoint(older).Path
}
