package record

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// This file finds the runs of a Slurm job.

// SlurmJob says in which Slurm job a run took place.
type SlurmJob struct {
	// ID is the job's id as squeue shows it, such as 5, or 5_7 for a task of an array.
	ID string `json:"id"`
	// RawID is $SLURM_JOB_ID. It differs from ID only for a task of an array.
	RawID string `json:"raw_id"`
	Name  string `json:"name,omitempty"`
	// NodeList is the job's allocation as Slurm writes it, such as gpu[01-04].
	NodeList string `json:"node_list,omitempty"`
}

// ErrNoRunOfJob means that no record is known of a Slurm job.
var ErrNoRunOfJob = errors.New("no run is recorded")

var jobID = lazy.Compile(`^[1-9]\d*(?:_\d+)?$`)

// isNamedBy reports whether an id means this job, or the array of which this job is a task. The receiver may be nil.
func (j *SlurmJob) isNamedBy(id string) bool {
	return j != nil && (j.ID == id || j.RawID == id || j.isTaskOf(id))
}

// isTaskOf reports whether the job is a task of the array with that id.
func (j *SlurmJob) isTaskOf(array string) bool { return strings.HasPrefix(j.ID, array+"_") }

// IsJobID reports whether a word has the form of a Slurm job id, such as 5 or 5_7.
func IsJobID(word string) bool { return jobID.Matches(word) }

// meansJob reports whether a name that the user has given is a job id. A run's log or directory of that name comes
// first. Any other file or folder does not, because jobs often name their output after their id.
func meansJob(name string) bool {
	if !IsJobID(name) {
		return false
	}
	info, err := os.Stat(name)
	switch {
	case err != nil:
		return true
	case info.IsDir():
		return !holdsRecord(name)
	}
	return info.Mode().IsRegular() && firstEvent(name).Kind == ""
}

// ReadJob opens the latest run of a Slurm job, or the latest that is still going on if there is such a run. The id
// of an array is an error if more than one of its tasks has a run.
func ReadJob(id string) (*Run, error) {
	log, err := findJobLog(id)
	if err != nil {
		return nil, err
	}
	return readRun(log, complete)
}

func findJobLog(id string) (string, error) {
	runs, err := listJobs([]string{id}, Brief)
	if err != nil {
		return "", err
	}
	// Slurm gives one task of an array the array's id as its $SLURM_JOB_ID. Inside that task, the id means only that
	// task.
	hasRawID := func(run *Run) bool { return run.Slurm.RawID == id }
	if id == os.Getenv("SLURM_JOB_ID") && slices.ContainsFunc(runs, hasRawID) {
		runs = slices.DeleteFunc(runs, func(run *Run) bool { return !hasRawID(run) })
	}
	// Slurm reuses its ids, so only the latest run says whether the id is an array's.
	latest := runs[0]
	isOtherTask := func(run *Run) bool { return run.Slurm.isTaskOf(id) && run.Slurm.ID != latest.Slurm.ID }
	if latest.Slurm.isTaskOf(id) && slices.ContainsFunc(runs, isOtherTask) {
		const format = `cannot tell which run of job %s you mean, because the job is an array; ` +
			`name one task, such as %s, or list them all with "stepwatch runs %[1]s"`
		return "", fmt.Errorf(format, id, latest.Slurm.ID)
	}
	if i := slices.IndexFunc(runs, (*Run).IsActive); i >= 0 {
		return runs[i].Log, nil
	}
	return latest.Log, nil
}

// listJobs is List for some jobs, or for all tasks of some arrays. It is an error if one of them has no run.
func listJobs(ids []string, detail Detail) ([]*Run, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	runs, err := listLogs(detail, func(log string) bool { return slices.ContainsFunc(ids, jobOfLog(log).isNamedBy) })
	for _, id := range ids {
		switch {
		case slices.ContainsFunc(runs, func(run *Run) bool { return run.Slurm.isNamedBy(id) }):
		case err != nil:
			return nil, fmt.Errorf("%w for job %s, but %w", ErrNoRunOfJob, id, err)
		default:
			const format = `%w for job %s, which may still be in the queue; "stepwatch runs" lists your runs`
			return nil, fmt.Errorf(format, ErrNoRunOfJob, id)
		}
	}
	return runs, nil
}

// jobOfLog reads no more than the first event of a log. It returns nil for a run outside Slurm.
func jobOfLog(log string) *SlurmJob {
	if job := firstEvent(log).Slurm; job != nil {
		return job
	}
	return jobOfFolder(filepath.Dir(log))
}

// defaultFolderOfJob matches the folder of a run in the state folder, if that is named after a Slurm job.
var defaultFolderOfJob = lazy.Compile(`/stepwatch/` + runsDir + `/(\d+)(?:/` + nodesDir + `/[^/]+)?(?:/run-\d+)?$`)

// jobOfFolder returns the job after which a run directory is named, or nil. Nothing else tells the job of a record
// that the first release wrote, or that has lost its first line.
func jobOfFolder(dir string) *SlurmJob {
	absolute, _ := filepath.Abs(dir)
	groups := defaultFolderOfJob().FindStringSubmatch(absolute)
	if groups == nil {
		return nil
	}
	return &SlurmJob{ID: groups[1], RawID: groups[1]}
}
