package record

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// timeInNameLayout begins the name of a folder or a link that is named after a time.
const timeInNameLayout = "20060102-150405"

// defaultRunDir names a run after its Slurm job, or else after its start and its pid.
func defaultRunDir() (string, error) {
	name := os.Getenv("SLURM_JOB_ID")
	if _, err := strconv.ParseUint(name, 10, 64); err != nil {
		name = fmt.Sprintf("%s-%d", time.Now().Format(timeInNameLayout), os.Getpid())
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

// findLog returns the log that a user means by name. An empty name means the latest run, a job id a run of that job,
// a folder the last run in that folder, and a file itself.
func findLog(name string) (string, error) {
	switch {
	case name == "":
		return latestLog()
	case meansJob(name):
		return findJobLog(name)
	}
	path := cmp.Or(inDefaultPlace(name), name)
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		return path, nil
	}
	return lastLogIn(path), nil
}

// inDefaultPlace returns the path of a name such as 20261225-054113-16028 or 48211/run-2 among the state folder's
// runs. It returns "" if there is no such run, and if the working directory has something of that name.
func inDefaultPlace(name string) string {
	state, err := StateDir()
	path := filepath.Join(state, runsDir, name)
	if err != nil || !filepath.IsLocal(name) || exists(name) {
		return ""
	}
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}

// shortPath returns the value for Run.ShortPath.
func shortPath(log string) string {
	path := filepath.Dir(log)
	if lastLogIn(path) != log {
		path = log
	}
	state, _ := StateDir()
	name, isInDefaultPlace := strings.CutPrefix(path, filepath.Join(state, runsDir)+"/")
	if isInDefaultPlace && !IsJobID(name) && !exists(name) {
		return name
	}
	return path
}

// lastLogIn returns the log of the last run that was given dir. That log need not exist.
func lastLogIn(dir string) string {
	for n := 1; ; n++ {
		if _, err := os.Stat(nthLog(dir, n+1)); err != nil {
			return nthLog(dir, n)
		}
	}
}
