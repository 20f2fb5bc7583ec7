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

func defaultDir() (string, error) {
	name := os.Getenv("SLURM_JOB_ID")
	if _, err := strconv.ParseUint(name, 10, 64); err != nil {
		name = fmt.Sprintf("%s-%d", time.Now().Format("20060102-150405"), os.Getpid())
	}
	state, err := StateDir()
	return filepath.Join(state, "runs", name), err
}

// nth is the folder of the nth run that was given dir: dir itself, then dir/run-2 and so on.
func nth(dir string, n int) string {
	if n == 1 {
		return dir
	}
	return filepath.Join(dir, "run-"+strconv.Itoa(n))
}

// claim creates the log of a new run. It never touches that of another, as after a requeue, and needs
// no lock, which not every shared file system has.
func claim(dir string) (*os.File, error) {
	for n := 1; ; n++ {
		if err := os.MkdirAll(nth(dir, n), 0o700); err != nil {
			return nil, err
		}
		log, err := os.OpenFile(filepath.Join(nth(dir, n), eventsFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
		if !errors.Is(err, fs.ErrExist) {
			return log, err
		}
	}
}

// markLatest points the link "latest" at a run's log. Without it, runs must merely be named.
func markLatest(log string) {
	state, err := StateDir()
	if err != nil || os.MkdirAll(state, 0o700) != nil {
		return
	}
	temporary := filepath.Join(state, fmt.Sprintf(".latest-%d-%d", os.Getpid(), time.Now().UnixNano()))
	if os.Symlink(log, temporary) == nil && os.Rename(temporary, filepath.Join(state, "latest")) != nil {
		_ = os.Remove(temporary)
	}
}

// locate returns the log that a user means by name: that of the latest run if it is empty, that of the
// last run in it if it is a folder, and otherwise itself.
func locate(name string) (string, error) {
	if name == "" {
		state, err := StateDir()
		if err != nil {
			return "", err
		}
		log, err := os.Readlink(filepath.Join(state, "latest"))
		if err != nil {
			return "", fmt.Errorf("cannot find a run in %s; name its directory", state)
		}
		return log, nil
	}
	if info, err := os.Stat(name); err == nil && !info.IsDir() {
		return name, nil
	}
	for n := 1; ; n++ {
		if _, err := os.Stat(filepath.Join(nth(name, n+1), eventsFile)); err != nil {
			return filepath.Join(nth(name, n), eventsFile), nil
		}
	}
}
