package node

// This file finds the step at which a loss has become NaN, and the last checkpoint from before that step.

import (
	"cmp"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/lazy"
	"stepwatch/joblog"
	"stepwatch/restart"
)

// NaNLoss describes a loss that stays NaN.
type NaNLoss struct {
	// Step is the first step with such a loss, or nil if that is unknown.
	Step *int64
	// FromStart means that the attempt has printed no finite loss, so the loss may have been NaN before the attempt.
	FromStart bool
	// Checkpoint is the newest checkpoint from before that step that is still there, or empty if none was found.
	Checkpoint string
}

// nanLossFinder follows the job's latest series of losses that are NaN. mu guards all fields.
type nanLossFinder struct {
	mu sync.Mutex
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
	finder.mu.Lock()
	defer finder.mu.Unlock()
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
			finder.mu.Lock()
			defer finder.mu.Unlock()
			finder.result = &NaNLoss{Step: step, FromStart: !series.FollowsFinite, Checkpoint: checkpoint}
		})
	}
	return finder.result
}

// awaitNaNLoss lets the last status of an attempt report a loss that has stayed NaN until just before the end.
func (a *Attempt) awaitNaNLoss() {
	a.pollNaNLoss()
	a.nanLoss.mu.Lock()
	searched := a.nanLoss.searched
	a.nanLoss.mu.Unlock()
	if searched != nil {
		<-searched
	}
}

// sideFile matches the names of files that a job saves beside its weights.
var sideFile = lazy.Compile(`(?i)predict|sample|optim|sched|rng|\.opt\.`)

// lastCheckpointBefore returns the job's newest checkpoint of which no file was written after the last finite loss.
// Without such a loss in this attempt, even the checkpoint from which the attempt has resumed may hold NaN.
func (a *Attempt) lastCheckpointBefore(series joblog.NaNSeries) string {
	if !series.FollowsFinite {
		return ""
	}
	found := a.findCheckpoints()
	ownFolders := a.ownCheckpointFolders(found)
	newestByPath := map[string]time.Time{}
	for _, file := range found {
		path := restart.CheckpointRoot(file.Path)
		isOwn := ownFolders[filepath.Dir(path)] && !sideFile.Matches(filepath.Base(path))
		if isOwn && file.Modified.After(newestByPath[path]) {
			newestByPath[path] = file.Modified
		}
	}
	var older []restart.FoundCheckpoint
	for path, modified := range newestByPath {
		if !modified.After(cmp.Or(series.LastFinite, a.progress.launched)) || isNamedBefore(path, series.Step) {
			older = append(older, restart.FoundCheckpoint{Path: path, Modified: modified})
		}
	}
	return newestCheckpoint(older).Path
}

var stepInName = lazy.Compile(`(?i)(?:step|iter)[-_=]?(\d+)`)

// isNamedBefore reports whether a checkpoint's name has a step whose weights have given a finite loss. That helps if
// the job's output is buffered, so that the times of its lines are not known.
func isNamedBefore(path string, firstNaNStep *int64) bool {
	match := stepInName().FindStringSubmatch(filepath.Base(path))
	if match == nil || firstNaNStep == nil {
		return false
	}
	step, err := strconv.ParseInt(match[1], 10, 64)
	return err == nil && step < *firstNaNStep-1
}

// ownCheckpointFolders returns the folders that hold this job's checkpoints, since a search finds those of other jobs
// too. If nothing else shows which is this job's, only one folder may have been written to during the attempt.
func (a *Attempt) ownCheckpointFolders(found []restart.FoundCheckpoint) map[string]bool {
	history := a.beats.history()
	own := map[string]bool{}
	writtenTo := map[string]bool{}
	for _, client := range a.beats.clients() {
		if client.LastWritten != "" {
			own[filepath.Dir(restart.CheckpointRoot(client.LastWritten))] = true
		}
	}
	for _, file := range found {
		folder := filepath.Dir(restart.CheckpointRoot(file.Path))
		if len(a.config.Checkpoints) > 0 || file.Modified.Equal(time.Unix(0, history.NewestLoad)) && len(own) == 0 {
			own[folder] = true
		}
		if file.Modified.After(a.progress.launched) {
			writtenTo[folder] = true
		}
	}
	if len(own) == 0 && len(writtenTo) == 1 {
		return writtenTo
	}
	return own
}
