package record

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// defaultRunDir names a run after its Slurm job, or else after its start and its pid.
func defaultRunDir() (string, error) {
	name := os.Getenv("SLURM_JOB_ID")
	if _, err := strconv.ParseUint(name, 10, 64); err != nil {
		name = fmt.Sprintf("%s-%d", time.Now().Format("20060102-150405"), os.Getpid())
	}
	state, err := StateDir()
	return filepath.Join(state, runsDir, name), err
}

// nthLog is the path of the log of the nth run that was given dir. The first run has dir itself, the second has
// dir/run-2, and so on.
func nthLog(dir string, n int) string {
	if n == 1 {
		return filepath.Join(dir, eventsFile)
	}
	return filepath.Join(dir, "run-"+strconv.Itoa(n), eventsFile)
}

// createLog creates the log of a new run. It never touches the log of an earlier run, which a requeued job finds in
// its folder. It takes no lock, because not every shared file system has locks.
func createLog(dir string) (*os.File, error) {
	for n := 1; ; n++ {
		path := nthLog(dir, n)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return nil, err
		}
		log, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
		if !errors.Is(err, fs.ErrExist) {
			return log, err
		}
	}
}

// markLatest points latestLink at a run's log. A failure is ignored, since the user can still name the run.
func markLatest(log string) {
	state, err := StateDir()
	if err != nil || os.MkdirAll(state, 0o700) != nil {
		return
	}
	draft := filepath.Join(state, fmt.Sprintf(".latest-%d-%d", os.Getpid(), time.Now().UnixNano()))
	if os.Symlink(log, draft) != nil {
		return
	}
	if os.Rename(draft, filepath.Join(state, latestLink)) != nil {
		_ = os.Remove(draft)
	}
}

// findLog returns the log that a user means by name. An empty name means the latest run, a folder means the last run
// in that folder, and a file means itself.
func findLog(name string) (string, error) {
	if name == "" {
		return latestLog()
	}
	if info, err := os.Stat(name); err == nil && !info.IsDir() {
		return name, nil
	}
	for n := 1; ; n++ {
		if _, err := os.Stat(nthLog(name, n+1)); err != nil {
			return nthLog(name, n), nil
		}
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
