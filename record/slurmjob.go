package record

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// SlurmJob says in which Slurm job a run took place.
type SlurmJob struct {
	// ID is the job's id as squeue shows it, such as 5, or 5_7 for a task of an array.
	ID string `json:"id"`
	// RawID is $SLURM_JOB_ID. It differs from ID only for a task of an array.
	RawID string `json:"raw_id"`
	Name  string `json:"name,omitempty"`
}

// ErrNoRunOfJob means that no record is known of a Slurm job.
var ErrNoRunOfJob = errors.New("no run is recorded")

// ReadJob opens the latest run of a Slurm job.
func ReadJob(id string) (*Run, error) {
	state, err := StateDir()
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(state, runsDir, id)
	if _, err := os.Stat(dir); err != nil {
		return nil, fmt.Errorf("%w for job %s", ErrNoRunOfJob, id)
	}
	return Read(dir)
}
