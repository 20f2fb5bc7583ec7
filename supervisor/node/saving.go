package node

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/restart"
	"stepwatch/supervisor/heartbeat"
)

// savePollPeriod is the interval between readings of the checkpoints that are being written.
const savePollPeriod = 100 * time.Millisecond

// saveWaiter holds up one kill for as long as restart.SaveWait says that the job is saving.
type saveWaiter struct {
	policy restart.SaveWait
	// readOffsets returns the write offsets of the open checkpoints, by path.
	readOffsets func() map[string]int64
	warn        func(error)
}

func newSaveWaiter(config *Config, processes *jobProcesses) *saveWaiter {
	patterns := guard.WithTimeout(fileServerTimeout, nil, func() []string {
		return resolvePatterns(config.Checkpoints)
	})
	return &saveWaiter{
		policy:      restart.SaveWait{Began: time.Now(), Timeout: config.SaveTimeout},
		readOffsets: func() map[string]int64 { return processes.checkpointOffsets(patterns) },
		warn:        config.Warn,
	}
}

// wait returns once no checkpoint is growing, or --save-timeout has passed. It lists the checkpoints that are open.
func (w *saveWaiter) wait() (stillOpen []string) {
	for {
		offsets := w.readOffsets()
		stillOpen = slices.Sorted(maps.Keys(offsets))
		if w.policy.TimedOut(time.Now()) {
			return stillOpen
		}
		if len(offsets) > 0 && !w.policy.SawCheckpoint() {
			w.warn(fmt.Errorf("waiting for the job to finish writing %s", stillOpen[0]))
		}
		if !w.policy.Observe(time.Now(), offsets) {
			return stillOpen
		}
		time.Sleep(savePollPeriod)
	}
}

// checkpointOffsets returns the offsets of the checkpoints that are open for writing, by path. The offsets of several
// writers of one file are added up.
func (j *jobProcesses) checkpointOffsets(patterns []string) map[string]int64 {
	clients := j.beats.clients()
	all := j.tree.Processes()
	offsets := map[string]int64{}
	for i, files := range j.inspector.FilesBeingWritten(context.Background(), all) {
		isSaving := slices.ContainsFunc(clients, func(client heartbeat.Client) bool {
			return client.PID == all[i].PID && client.Saving
		})
		for _, file := range files {
			if restart.IsCheckpoint(file.Path, patterns, isSaving) {
				offsets[file.Path] += file.Offset
			}
		}
	}
	return offsets
}

// resolvePatterns rewrites patterns so that they match paths as /proc shows them: absolute, and without links.
func resolvePatterns(patterns []string) []string {
	var resolved []string
	for _, pattern := range patterns {
		absolute, _ := filepath.Abs(pattern)
		resolved = append(resolved, resolveExistingFolder(absolute))
	}
	return resolved
}

// resolveExistingFolder resolves the links in the deepest folder of a pattern that exists.
func resolveExistingFolder(pattern string) string {
	for dir := filepath.Dir(pattern); dir != "/" && dir != "."; dir = filepath.Dir(dir) {
		if target, err := filepath.EvalSymlinks(dir); err == nil {
			return target + pattern[len(dir):]
		}
	}
	return pattern
}
