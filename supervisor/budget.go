package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/restart"
	"stepwatch/restart/cordon"
)

// storedBudget is the restart budget between two runs of one job.
type storedBudget struct {
	Format int `json:"format"`
	// Budget is embedded because its keys stand at the top level of the file.
	restart.Budget
}

// budgetPath is empty if the budget is not stored.
func (r *run) budgetPath() string {
	state, err := record.StateDir()
	if err != nil || r.config.BudgetName == "" {
		return ""
	}
	return filepath.Join(record.JobDir(state, r.config.Cordon.Job), "ledger-"+r.config.BudgetName+".json")
}

// loadBudgetInTime is loadBudget with a deadline, since the state folder may be on a hung file server.
func (r *run) loadBudgetInTime() restart.Budget {
	budget := guard.WithTimeout(cordon.FileServerTimeout, nil, func() *restart.Budget { return new(r.loadBudget()) })
	if budget == nil {
		r.postWarning("warning: the state folder does not answer, so the restart budget begins anew")
		return restart.Budget{}
	}
	return *budget
}

// loadBudget returns what the job's earlier runs have used of its restart budget.
func (r *run) loadBudget() restart.Budget {
	path := r.budgetPath()
	if path == "" || !r.config.IsRerun {
		return restart.Budget{}
	}
	var stored storedBudget
	err := record.ReadJSON(path, &stored)
	if err == nil && stored.Format > record.Format {
		err = fmt.Errorf("it has format %d", stored.Format)
	}
	if err == nil {
		return record.Redacted(stored.Budget)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		r.postWarning(fmt.Sprintf("warning: cannot read %s, so the restart budget begins anew: %v", path, err))
	}
	return restart.Budget{}
}

func (r *run) saveBudget() {
	data, _ := json.Marshal(storedBudget{Format: record.Format, Budget: r.machine.Budget()})
	r.record.Enqueue(func() error {
		if path := r.budgetPath(); path != "" {
			return record.WriteAtomically(path, data)
		}
		return nil
	})
}

// originSettleTime is how long after the first step the hook, the output and all nodes may take to say at which step
// the attempt began.
const originSettleTime = time.Second

// recordOriginWhenSettled calls recordOrigin once all ranks have had the time to report.
func (r *run) recordOriginWhenSettled() {
	a := r.attempt
	if a.processesGone || time.Since(a.progress.firstStepSinceLaunchAt) >= originSettleTime {
		r.recordOrigin()
	}
}

// recordOrigin records where the ranks have begun. It warns, once in a run, of a script that has begun at step 0 again.
func (r *run) recordOrigin() {
	a := r.attempt
	if a.originRecorded || !a.progress.steppedSinceLaunch() || a.origin == nil {
		return
	}
	// An origin from the job's output is read once in an attempt, so it is stale after a relaunch.
	if a.progress.hasRelaunched && !a.progress.ranksGiveNumbers {
		return
	}
	a.originRecorded = true
	budget := r.machine.Budget()
	r.appendEvent(record.Event{Kind: record.Resumed, Step: a.origin, BestStep: budget.BestStep})
	if r.warned.noResume || a.progress.hasRelaunched || !budget.Rewound(a.origin) {
		return
	}
	r.warned.noResume = true
	const warning = "attempt %d has started again from step 0, after step %d was reached: " +
		"the script does not resume, or had yet to save a checkpoint; " +
		"if it does resume, pass its step to stepwatch.beat"
	r.warnAndNotify(record.WarningNoResume, fmt.Sprintf(warning, a.number, *budget.BestStep))
}
