package record

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Once the default place has more than mostRuns, the oldest are removed down to keptRuns, but none that
// has changed within a day: it may be running.
const (
	mostRuns = 550
	keptRuns = 500
)

func prune(runs string) {
	entries, _ := os.ReadDir(runs)
	if len(entries) <= mostRuns {
		return
	}
	changed := map[string]time.Time{}
	for _, entry := range entries {
		dir := filepath.Join(runs, entry.Name())
		log, _ := locate(dir)
		for _, path := range []string{log, filepath.Join(filepath.Dir(log), statusFile)} {
			if info, err := os.Stat(path); err == nil && entry.IsDir() && info.ModTime().After(changed[dir]) {
				changed[dir] = info.ModTime()
			}
		}
	}
	jobs, _ := os.ReadDir(filepath.Join(filepath.Dir(runs), "jobs"))
	for _, job := range jobs {
		forget(filepath.Join(filepath.Dir(runs), "jobs", job.Name()))
	}
	oldest := slices.SortedFunc(maps.Keys(changed), func(a, b string) int { return changed[a].Compare(changed[b]) })
	for _, dir := range oldest[:max(len(oldest)-keptRuns, 0)] {
		if time.Since(changed[dir]) > 24*time.Hour {
			_ = os.RemoveAll(dir)
		}
	}
}
