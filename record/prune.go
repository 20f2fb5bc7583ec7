package record

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"
)

const (
	// Once the state folder has more than maxRuns, the oldest are removed until keptRuns are left.
	maxRuns  = 550
	keptRuns = 500
	// minRunAge spares a run that has changed lately, because that run may still be going on.
	minRunAge = 24 * time.Hour
)

// pruneRuns removes old runs from the state folder's runs, and with them the folders of expired jobs.
func pruneRuns(runs string) {
	entries, _ := os.ReadDir(runs)
	if len(entries) <= maxRuns {
		return
	}
	changedAt := map[string]time.Time{}
	for _, entry := range entries {
		dir := filepath.Join(runs, entry.Name())
		if changed := lastChange(dir); entry.IsDir() && !changed.IsZero() {
			changedAt[dir] = changed
		}
	}
	oldestFirst := slices.SortedFunc(maps.Keys(changedAt), func(a, b string) int {
		return changedAt[a].Compare(changedAt[b])
	})
	for _, dir := range oldestFirst[:max(len(oldestFirst)-keptRuns, 0)] {
		if time.Since(changedAt[dir]) > minRunAge {
			_ = os.RemoveAll(dir)
		}
	}

	jobs := filepath.Join(filepath.Dir(runs), jobsDir)
	entries, _ = os.ReadDir(jobs)
	for _, entry := range entries {
		removeIfExpired(filepath.Join(jobs, entry.Name()))
	}
}

// lastChange returns when the last run in a folder wrote its log or its status. It is zero if the folder has no run.
func lastChange(dir string) time.Time {
	var changed time.Time
	log := lastLogIn(dir)
	for _, path := range []string{log, filepath.Join(filepath.Dir(log), statusFile)} {
		if info, err := os.Stat(path); err == nil && info.ModTime().After(changed) {
			changed = info.ModTime()
		}
	}
	return changed
}
