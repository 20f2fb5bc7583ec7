package record

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// This file keeps the state folder's links to the logs of runs. It never follows a link, since the file system behind
// a link may hang. A failure to make a link is ignored, because the user can still name the run's directory.

// minLinkAge is the age below which a link is never removed. Its run may still be active, and the link's name gives
// only the start time.
const minLinkAge = 30 * 24 * time.Hour

// markLatest points latestLink at a run's log.
func markLatest(log string) {
	state, err := StateDir()
	if err != nil || os.MkdirAll(state, 0o700) != nil {
		return
	}
	draft := filepath.Join(state, ".latest-"+rand.Text())
	if os.Symlink(log, draft) != nil {
		return
	}
	if os.Rename(draft, filepath.Join(state, latestLink)) != nil {
		_ = os.Remove(draft)
	}
}

func latestLog() (string, error) {
	state, err := StateDir()
	if err != nil {
		return "", err
	}
	log, err := os.Readlink(filepath.Join(state, latestLink))
	if err != nil {
		return "", fmt.Errorf("cannot find a run in %s; name its directory", state)
	}
	return log, nil
}

// linkExternalLog adds a link to a log outside the state folder, and removes old links as pruneRuns removes old runs.
// The names of the links begin with their time, so that pruning needs only those names.
func linkExternalLog(log string, now time.Time) {
	state, err := StateDir()
	links := filepath.Join(state, elsewhereDir)
	if err != nil || os.MkdirAll(links, 0o700) != nil {
		return
	}
	_ = os.Symlink(log, filepath.Join(links, now.UTC().Format(timeInNameLayout)+"-"+rand.Text()))

	oldestFirst, _ := os.ReadDir(links)
	if len(oldestFirst) <= maxRuns {
		return
	}
	oldestToSpare := now.Add(-minLinkAge).UTC().Format(timeInNameLayout)
	for _, link := range oldestFirst[:len(oldestFirst)-keptRuns] {
		if link.Name() < oldestToSpare {
			_ = os.Remove(filepath.Join(links, link.Name()))
		}
	}
}

// linkedLogs returns the paths at which the links point, the latest first. latestLink is included, because the first
// release made no other link to a run with --dir.
func linkedLogs(state string) []string {
	links := []string{latestLink}
	oldestFirst, _ := os.ReadDir(filepath.Join(state, elsewhereDir))
	for _, link := range slices.Backward(oldestFirst) {
		links = append(links, filepath.Join(elsewhereDir, link.Name()))
	}
	var logs []string
	for _, link := range links {
		if log, err := os.Readlink(filepath.Join(state, link)); err == nil {
			logs = append(logs, log)
		}
	}
	return logs
}
