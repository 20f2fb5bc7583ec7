package node

// submitit's driver takes a job for finished as soon as its result file exists. So the hook holds the error of a failed
// attempt back in the private folder, and this file hands that error over once no restart follows.

import (
	"fmt"
	"os"
	"path/filepath"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/machine"
)

const (
	// holdErrorVariable tells the hook to hold the error back.
	holdErrorVariable = "STEPWATCH_HOLD_ERROR"
	// heldErrorName is the file with the error. heldErrorLinkName is a link to the result file that it was meant for.
	heldErrorName     = "submitit-error"
	heldErrorLinkName = heldErrorName + ".destination"
)

// PublishHeldError gives submitit's driver the error of the last attempt, if there is one. exitCode is the run's. A job
// that leaves a bad node is requeued, so its driver must go on waiting.
func (s *LocalService) PublishHeldError(exitCode int) {
	job := s.State().Job
	if job == nil || job.folder == nil || exitCode == 0 || exitCode == machine.ExitCordoned {
		return
	}
	err := guard.WithTimeout(fileServerTimeout, os.ErrDeadlineExceeded, func() error {
		return publishHeldError(job.folder.inner)
	})
	if err != nil {
		s.config.Warn(fmt.Errorf("warning: cannot write the job's error for submitit: %w", err))
	}
}

func publishHeldError(folder string) error {
	destination, _ := os.Readlink(filepath.Join(folder, heldErrorLinkName))
	if destination == "" {
		return nil
	}
	pickled, err := os.ReadFile(filepath.Join(folder, heldErrorName))
	if err != nil {
		return err
	}
	// The driver may read the file as soon as it exists. It gets the permissions that submitit would give it.
	err = os.WriteFile(destination+".new", pickled, 0o666)
	if err != nil {
		return err
	}
	return os.Rename(destination+".new", destination)
}
