package record

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"time"
)

// These are the names in the state folder.
const (
	runsDir = "runs"
	jobsDir = "jobs"
	// elsewhereDir has a link to the log of each run that was given its own directory.
	elsewhereDir = "elsewhere"
	// latestLink points at the log of the latest run.
	latestLink = "latest"
)

// jobStateLifetime is how long a job's folder outlasts its last change. It is limited because schedulers reuse
// their job ids.
const jobStateLifetime = 30 * 24 * time.Hour

// StateDir returns the folder for all that stepwatch keeps for this user.
func StateDir() (string, error) {
	if state := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(state) {
		return filepath.Join(state, "stepwatch"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("cannot find a place for records (%w); set XDG_STATE_HOME or use --dir", err)
	}
	return filepath.Join(home, ".local", "state", "stepwatch"), nil
}

// JobDir returns the folder for what must outlast a requeue of a job. If an older job with the same id has left
// that folder behind, the folder is emptied.
func JobDir(stateDir, job string) string {
	dir := filepath.Join(stateDir, jobsDir, "job-"+url.PathEscape(job))
	removeIfExpired(dir)
	return dir
}

func removeIfExpired(jobDir string) {
	if info, err := os.Stat(jobDir); err == nil && time.Since(info.ModTime()) > jobStateLifetime {
		_ = os.RemoveAll(jobDir)
	}
}
