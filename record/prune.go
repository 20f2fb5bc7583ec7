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
	// minLinkAge does the same for the link to a run elsewhere. A link tells only when its run has started.
	minLinkAge = 30 * 24 * time.Hour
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
	removeOldest(changedAt, minRunAge)

	jobs := filepath.Join(filepath.Dir(runs), jobsDir)
	entries, _ = os.ReadDir(jobs)
	for _, entry := range entries {
		removeIfExpired(filepath.Join(jobs, entry.Name()))
	}
}

// pruneLinks removes old links to runs elsewhere. It never follows a link, whose file system may hang.
func pruneLinks() {
	state, err := StateDir()
	if err != nil {
		return
	}
	links := filepath.Join(state, elsewhereDir)
	entries, _ := os.ReadDir(links)
	if len(entries) <= maxRuns {
		return
	}
	madeAt := map[string]time.Time{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.Type() == os.ModeSymlink {
			madeAt[filepath.Join(links, entry.Name())] = info.ModTime()
		}
	}
	removeOldest(madeAt, minLinkAge)
}

// removeOldest removes all but the latest keptRuns of some paths, and spares any path that is younger than minAge.
func removeOldest(changedAt map[string]time.Time, minAge time.Duration) {
	oldestFirst := slices.SortedFunc(maps.Keys(changedAt), func(a, b string) int {
		return changedAt[a].Compare(changedAt[b])
	})
	for _, path := range oldestFirst[:max(len(oldestFirst)-keptRuns, 0)] {
		if time.Since(changedAt[path]) > minAge {
			_ = os.RemoveAll(path)
		}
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
