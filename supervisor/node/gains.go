package node

import (
	"encoding/json"
	"os"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/restart"
	"stepwatch/restart/returnn"
	"stepwatch/supervisor/heartbeat"
)

const (
	// filePatience is how long the end of an attempt waits for the file server that has its checkpoints.
	filePatience = 10 * time.Second
	// startingUp is how long after the launch a job that shows no steps may be saving what it has just loaded.
	startingUp = 10 * time.Minute
)

// training is a RETURNN that has described itself.
type training struct {
	returnn.Training
	text   string
	before func() int // its latest epoch at that time
}

func (a *Attempt) history() heartbeat.History {
	if a.beats == nil {
		return heartbeat.History{}
	}
	return a.beats.History()
}

// meetRETURNN notes the latest epoch as soon as RETURNN has read its configuration. It needs a.polling.
func (a *Attempt) meetRETURNN(text string) {
	if text == "" || a.training != nil && a.training.text == text {
		return
	}
	t := &training{text: text}
	if json.Unmarshal([]byte(text), &t.Training) == nil {
		t.before, a.training = sync.OnceValue(t.Latest), t
		guard.Go("reading RETURNN's epochs", func() { t.before() })
	}
}

// gains is for an attempt that has ended.
func (a *Attempt) gains() restart.ResumeEvidence {
	history, writes := a.history(), a.checkpoints.Scan()
	a.polling.Lock()
	a.meetRETURNN(history.RETURNN)
	training, working := a.training, a.launched.Add(startingUp)
	if !a.secondStep.IsZero() {
		working = a.secondStep
	}
	origin, inferred := a.origin(history)
	if a.source != 0 {
		a.firstStart.CompareAndSwap(nil, &startingPoint{
			attempt: a.number, origin: origin.Value, newestLoad: history.NewestLoad,
			ownFormat: writes.Count > 0 && !history.SavedFile,
		})
	}
	a.polling.Unlock()

	gains := restart.ResumeEvidence{
		OriginInferred: inferred,
		Resumed:        history.Loaded, Saved: history.Saves > 0 || writes.Count > 0, SavedNew: writes.New,
		SavedLate: history.Late || writes.Count > 1 || writes.Last.After(working),
	}
	return guard.WithTimeout(filePatience, gains, func() restart.ResumeEvidence {
		gains := gains
		if _, err := os.Stat(history.New); err == nil { // a temporary name is gone by now, and may be new every time
			gains.SavedNew = true
		}
		if t := training; t != nil {
			gains.Epochs = &restart.Epochs{Before: t.before(), After: t.Latest(), Final: t.Epochs, Unmanaged: t.Unmanaged}
		}
		return gains
	})
}
