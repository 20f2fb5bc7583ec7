package record

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepwatch/internal/lazy"
)

// This file finds and reads all of a user's runs.

const (
	// parallelReads is the number of runs that are read at once, which hides the latency of a file server.
	parallelReads = 16
	// readTimeout is how long a list waits if none of its runs can be read, as on a file system that hangs.
	readTimeout = 5 * time.Second
)

// List returns the user's runs, the latest to start first. They are those in the state folder, and those that were
// given a directory elsewhere. A run whose log cannot be read has the state Unreadable, and the reason as its Damage.
//
// If some runs could not be reached, List returns the others together with the error.
func List(detail Detail) ([]*Run, error) {
	return listLogs(detail, func(string) bool { return true })
}

// ListNamed is List for the runs that some names mean. A job id means all runs of that job, or of that array. Any
// other name means one run, as it does for Read. It is an error if a name means no run.
func ListNamed(names []string, detail Detail) ([]*Run, error) {
	var runs []*Run
	var jobIDs []string
	for _, name := range names {
		if meansJob(name) {
			jobIDs = append(jobIDs, name)
			continue
		}
		run, err := readNamed(name, detail)
		if err != nil {
			return nil, err
		}
		runs = append(runs, run)
	}
	runsOfJobs, err := listJobs(jobIDs, detail)
	if err != nil {
		return nil, err
	}
	return sortedWithoutDuplicates(append(runs, runsOfJobs...)), nil
}

// listLogs is List for the logs that isWanted accepts. isWanted may block, and is called on many goroutines.
func listLogs(detail Detail, isWanted func(log string) bool) ([]*Run, error) {
	state, err := StateDir()
	if err != nil {
		return nil, err
	}
	runs, err := readEach(knownLogs(state), func(log string) *Run {
		info, err := os.Stat(log)
		if err != nil || !info.Mode().IsRegular() || isAgentLogOfRecordedRun(log) || !isWanted(log) {
			return nil
		}
		run, err := readRun(log, detail)
		if err != nil {
			return unreadableRun(log, info, err)
		}
		return run
	})
	return sortedWithoutDuplicates(runs), err
}

// knownLogs returns the paths at which the state folder expects a log, without following its links. Those links
// come last, so that a hung file system behind one of them cannot hide the runs in the state folder.
func knownLogs(state string) []string {
	var logs []string
	for _, folder := range []string{"*", "*/run-*", "*/" + nodesDir + "/*", "*/" + nodesDir + "/*/run-*"} {
		found, _ := fs.Glob(os.DirFS(state), filepath.Join(runsDir, folder, eventsFile))
		for _, log := range found {
			logs = append(logs, filepath.Join(state, log))
		}
	}
	return append(logs, linkedLogs(state)...)
}

// agentLog matches the log of an agent that has lost its leader. The group is the directory of the leader's run.
var agentLog = lazy.Compile(`^(.*)/` + nodesDir + `/[^/]+(?:/run-\d+)?/` + eventsFile + `$`)

// isAgentLogOfRecordedRun reports whether a log is an agent's, and so only a part of a run that has a log of its own.
func isAgentLogOfRecordedRun(log string) bool {
	groups := agentLog().FindStringSubmatch(log)
	return groups != nil && exists(nthLog(groups[1], 1))
}

func unreadableRun(log string, info fs.FileInfo, problem error) *Run {
	run := newRun(log, info)
	run.Slurm = jobOfLog(log)
	run.State = Unreadable
	run.Started = info.ModTime()
	run.LastSeen = info.ModTime()
	run.Damage = []string{problem.Error()}
	return run
}

// readEach calls read for each log, and returns the results that are not nil. It gives up once no call has
// returned for readTimeout, and then names the first log that has not been read.
func readEach(logs []string, read func(log string) *Run) ([]*Run, error) {
	type result struct {
		index int
		run   *Run
	}
	indexes := make(chan int, len(logs))
	for i := range logs {
		indexes <- i
	}
	close(indexes)
	results := make(chan result, len(logs))
	for range parallelReads {
		go func() {
			for i := range indexes {
				results <- result{i, read(logs[i])}
			}
		}()
	}

	var err error
	runs := make([]*Run, len(logs))
	isRead := make([]bool, len(logs))
	for left := len(logs); left > 0 && err == nil; left-- {
		select {
		case result := <-results:
			runs[result.index] = result.run
			isRead[result.index] = true
		case <-time.After(readTimeout):
			dir := filepath.Dir(logs[slices.Index(isRead, false)])
			err = fmt.Errorf("the file system of %s does not answer, so some runs are left out", dir)
		}
	}
	return slices.DeleteFunc(runs, func(run *Run) bool { return run == nil }), err
}

// fileID tells a file from all others, by whichever path it is reached.
type fileID struct{ device, inode uint64 }

func idOf(info fs.FileInfo) fileID {
	stat := info.Sys().(*syscall.Stat_t)
	return fileID{stat.Dev, stat.Ino}
}

// sortedWithoutDuplicates puts the latest run first. Of two runs with the same log, it keeps the earlier in the list.
func sortedWithoutDuplicates(runs []*Run) []*Run {
	var unique []*Run
	seen := map[fileID]bool{}
	for _, run := range runs {
		if !seen[run.logID] {
			seen[run.logID] = true
			unique = append(unique, run)
		}
	}
	slices.SortFunc(unique, func(a, b *Run) int {
		return cmp.Or(b.Started.Compare(a.Started), strings.Compare(b.Log, a.Log))
	})
	return unique
}
