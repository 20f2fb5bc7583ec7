package supervisor

// This file tells the user of half-written checkpoints, and moves them aside when the machine says so.

import (
	"fmt"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/supervisor/node"
)

func pathsOf(checkpoints []restart.HalfWritten) []string {
	var paths []string
	for _, checkpoint := range checkpoints {
		paths = append(paths, checkpoint.Path)
	}
	return paths
}

// setAside moves checkpoints off the loop. The next launch waits for that.
func (r *run) setAside(checkpoints []restart.HalfWritten) {
	attempt := r.attemptCount
	r.settingAside.Go(func() {
		for _, checkpoint := range checkpoints {
			message := "warning: cannot move " + checkpoint.Path + " aside: its file system does not answer"
			message = guard.WithTimeout(stateFolderTimeout, message, func() string {
				newPath, err := node.SetAside(checkpoint)
				if err != nil {
					return "warning: " + err.Error()
				}
				return fmt.Sprintf("moved the half-written %s to %s", checkpoint.Path, newPath)
			})
			r.post(func() {
				r.log.warn(message)
				r.record.Append(record.Event{Kind: record.Warned, Attempt: attempt, Message: message})
			})
		}
	})
}

// reportHalfWrittenAtExit deals with the checkpoints that no incident has named, as when a signal has ended the run.
// The job's next run finds them in the budget.
func (r *run) reportHalfWrittenAtExit() {
	if r.attempt == nil {
		return
	}
	for _, path := range pathsOf(r.attempt.halfWritten) {
		r.warnAndNotify(record.WarningHalfWritten, fmt.Sprintf("the job has ended and has left %s half written", path))
	}
	// A job that requeues itself ends by a signal too. Its next run must know how far this one has come.
	if len(r.attempt.halfWritten) > 0 || r.cancelled && r.config.RequeueBefore > 0 {
		r.saveBudget()
	}
}
