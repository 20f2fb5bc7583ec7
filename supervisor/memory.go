package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/restart"
)

// originPatience is how long after the first step all sources have had their say on where it began.
const originPatience = time.Second

// storedMemory is a ledger between two runs of one job.
type storedMemory struct {
	Format int `json:"format"`
	restart.Budget
}

func (s *supervisor) memoryPath() string {
	state, err := record.StateDir()
	if err != nil || s.config.Ledger == "" {
		return ""
	}
	return filepath.Join(record.JobDir(state, s.config.Cordon.Job), "ledger-"+s.config.Ledger+".json")
}

// recall returns what the job's earlier runs have used of its budget. It can hang.
func (s *supervisor) recall() restart.Budget {
	var stored storedMemory
	path := s.memoryPath()
	if path == "" || !s.config.Rerun {
		return restart.Budget{}
	}
	err := record.ReadJSON(path, &stored)
	if err == nil && stored.Format > record.Format {
		err = fmt.Errorf("it has format %d", stored.Format)
	}
	if err == nil {
		return record.Redacted(stored.Budget)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		s.tell(fmt.Sprintf("warning: cannot read %s, so the restart budget begins anew: %v", path, err))
	}
	return restart.Budget{}
}

func (s *supervisor) remember() {
	data, _ := json.Marshal(storedMemory{record.Format, s.machine.Budget()})
	s.record.Enqueue(func() error {
		if path := s.memoryPath(); path != "" {
			return record.WriteAtomically(path, data)
		}
		return nil
	})
}

// judgeOrigin warns, once in a run, of a script that does not resume.
func (s *supervisor) judgeOrigin() {
	if s.originJudged || s.step == nil || s.origin == nil || !s.over && time.Since(s.firstStep) < originPatience {
		return
	}
	s.originJudged = true
	if memory := s.machine.Budget(); !s.rewindKnown && memory.Rewound(s.origin) {
		s.rewindKnown = true
		s.warn(fmt.Sprintf("warning: attempt %d has started again from step 0, after step %d was reached: "+
			"the script does not resume, or had yet to save a checkpoint; if it does resume, pass its step to stepwatch.beat", s.number, *memory.Best))
	}
}

// sumUpRETURNN prints what RETURNN's own manager would.
func (s *supervisor) sumUpRETURNN() {
	if e := s.epochs; e != nil && e.Unmanaged == "" {
		s.warn(fmt.Sprintf("RETURNN: latest epoch %d of %d, starts %d, run time %s", e.After, e.Final, s.number, report.Duration(time.Since(s.began))))
	}
}
