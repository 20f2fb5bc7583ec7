package node

// This file gathers the facts from which package restart tells whether an attempt has resumed, and what it has saved.

import (
	"encoding/json"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/optional"
	"stepwatch/restart"
	"stepwatch/restart/returnn"
	"stepwatch/supervisor/heartbeat"
)

// fileServerTimeout is how long the end of an attempt waits for the file server that holds the checkpoints.
const fileServerTimeout = 10 * time.Second

// runHistory is what a node remembers from one attempt to the next.
type runHistory struct {
	// stepsWrap means that the job's step numbers have begun again within an attempt.
	stepsWrap atomic.Bool
	// firstStart is nil until an attempt has made a step and ended. Later attempts are compared with that attempt.
	firstStart atomic.Pointer[attemptStart]
	// imageLacksShell means that the job's container cannot be given the hook.
	imageLacksShell atomic.Bool
	// checkpointNames has what the searches for checkpoints have found. Only the end of an attempt uses it.
	checkpointNames restart.CheckpointNames
}

// attemptStart is the starting point of one attempt.
type attemptStart struct {
	attempt int
	point   restart.StartingPoint
}

// returnnTraining is a RETURNN job that has described itself.
type returnnTraining struct {
	// description is RETURNN's model path and epoch count, as JSON. config is its parsed form.
	description string
	config      returnn.Training
	// epochAtStart returns the latest epoch that was on disk when the description arrived. It may block.
	epochAtStart func() int
}

// noteRETURNN reads the latest epoch as soon as RETURNN has described its training. The caller must hold r.mu.
func (r *progressReader) noteRETURNN(description string) {
	if description == "" || (r.returnn != nil && r.returnn.description == description) {
		return
	}
	var config returnn.Training
	if json.Unmarshal([]byte(description), &config) != nil {
		return
	}
	epochAtStart := sync.OnceValue(config.LatestEpoch)
	r.returnn = &returnnTraining{description: description, config: config, epochAtStart: epochAtStart}
	guard.Go("reading RETURNN's epochs", func() { epochAtStart() })
}

// epochs reads the epochs from disk, and may block. It returns nil for a nil training.
func (t *returnnTraining) epochs() *restart.Epochs {
	if t == nil {
		return nil
	}
	return &restart.Epochs{
		Before:          t.epochAtStart(),
		After:           t.config.LatestEpoch(),
		Final:           t.config.Epochs,
		UnmanagedReason: t.config.UnmanagedReason,
	}
}

// originEvidence gathers the facts about the attempt's origin. The caller must hold r.mu.
func (r *progressReader) originEvidence(history heartbeat.History) restart.OriginEvidence {
	evidence := restart.OriginEvidence{
		Reported:            r.reportedOrigin(history),
		StepsWrap:           r.run.stepsWrap.Load(),
		HookAwaitsFirstStep: r.steps.source == noSource && r.beats.watchesOptimizers(),
		OptimizerResumed:    history.Origins[heartbeat.Optimizer] > 0,
		Loaded:              history.Loaded,
		NewestLoad:          history.NewestLoad,
		LoadedUndated:       history.LoadedUndated,
		OriginUnknown:       history.OriginUnknown,
	}
	if r.steps.source == fromOptimizer {
		evidence.OptimizerSteps = r.steps.step
	}
	first := r.run.firstStart.Load()
	if first != nil && first.attempt != r.steps.attempt {
		evidence.FirstStart = first.point
	}
	return evidence
}

// reportedOrigin returns the origin according to the counter from which the attempt's step numbers come.
func (r *progressReader) reportedOrigin(history heartbeat.History) optional.Value[int64] {
	origin, known := history.Origins[heartbeat.Beats]
	if !known {
		switch r.steps.source {
		case fromLine:
			origin, known = r.lines.Origin()
		case fromOptimizer, noSource:
			origin, known = history.Origins[heartbeat.Optimizer]
		case fromFile, fromBar, fromBeat: // Files and bars have no origin, and the beats have reported none.
		}
	}
	return optional.Value[int64]{Value: origin, Set: known}
}

// resumeEvidence sums up the checkpoints of an attempt that has ended. If the file server hangs, the evidence lacks
// what only the files can show. foundBySearch is empty if the hook or --checkpoint watches the saves.
func (r *progressReader) resumeEvidence(foundBySearch []restart.FoundCheckpoint) restart.ResumeEvidence {
	history := r.beats.history()
	writes := r.checkpoints.Scan()
	ownFormat := writes.Count > 0 && !history.SavedFile
	final := r.finish(history, ownFormat)

	activity := restart.CheckpointActivity{
		Launched:        r.launched,
		SecondStep:      final.secondStep,
		HookSawLoad:     history.Loaded,
		HookSaves:       history.Saves,
		HookSawLateSave: history.SavedLate,
		FileWrites:      writes.Count,
		LastFileWrite:   writes.Last,
		NewFileExists:   writes.NewFileExists,
	}
	if writes.Count == 0 {
		activity = r.run.checkpointNames.AddTo(activity, foundBySearch)
	}
	evidence := activity.ResumeEvidence()
	evidence.OriginInferred = final.originInferred
	evidence.NewestLoad = history.NewestLoad
	evidence.HookSawSave = history.Saves > 0

	return guard.WithTimeout(fileServerTimeout, evidence, func() restart.ResumeEvidence {
		withFiles := evidence
		// A temporary name may be new at every save, but such a name is gone by now.
		if _, err := os.Stat(history.NewCheckpoint); err == nil {
			withFiles.SavedNew = true
		}
		withFiles.Epochs = final.returnn.epochs()
		return withFiles
	})
}

// finalProgress is a copy of what a progressReader knows when its attempt has ended.
type finalProgress struct {
	secondStep     time.Time
	originInferred bool
	returnn        *returnnTraining
}

// finish records the attempt's starting point, if the attempt is the run's first to have made a step. ownFormat is as
// in restart.StartingPoint.
func (r *progressReader) finish(history heartbeat.History, ownFormat bool) finalProgress {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noteRETURNN(history.RETURNN)
	origin, inferred := r.originEvidence(history).Origin()
	if r.steps.source != noSource {
		point := restart.StartingPoint{Origin: origin.Value, NewestLoad: history.NewestLoad, OwnFormat: ownFormat}
		r.run.firstStart.CompareAndSwap(nil, &attemptStart{attempt: r.steps.attempt, point: point})
	}
	return finalProgress{secondStep: r.steps.secondStep, originInferred: inferred, returnn: r.returnn}
}
