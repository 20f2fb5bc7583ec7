package node

// This file says when a process that holds up the end of the job may go on. The process's side is _hold.py.

import (
	"context"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/heartbeat"
)

const (
	// holdWithoutLeader is how long a hold lasts if no leader begins a rescue.
	holdWithoutLeader = 15 * time.Second
	// holdBeyondSaveTimeout is how much longer than --save-timeout a hold waits for a leader that has begun.
	holdBeyondSaveTimeout = time.Minute
	// unlimitedSaveTimeout stands in for a --save-timeout of 0.
	unlimitedSaveTimeout = 24 * time.Hour
)

// SaveTimeLimit returns --save-timeout as a time that can be waited for.
func (c *Config) SaveTimeLimit() time.Duration {
	if c.SaveTimeout == 0 {
		return unlimitedSaveTimeout
	}
	return c.SaveTimeout
}

// holds knows whether the job is still needed for a checkpoint. It is safe for concurrent use.
type holds struct {
	// maxSavingTime bounds the time from the leader's first call to its EndSaving.
	maxSavingTime time.Duration

	mu sync.Mutex
	// served has the holds that a goroutine is looking after, or has ended.
	served map[holdID]bool
	// savingUntil is in the future while the leader is having the job save.
	savingUntil time.Time
	// rescuedRanks is the start of the ranks that have had their rescue, as currentRanks returns it, or nil.
	rescuedRanks *time.Time
}

type holdID struct{ pid, number int }

func (h *holds) beginSaving() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.savingUntil = time.Now().Add(h.maxSavingTime)
}

// beginRescue reports false if the ranks that have started at this time have had their rescue.
func (h *holds) beginRescue(ranksStart time.Time) bool {
	if _, isRescued := h.state(ranksStart); isRescued {
		return false
	}
	h.beginSaving()
	return true
}

func (h *holds) state(ranksStart time.Time) (isSaving, isRescued bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Now().Before(h.savingUntil), h.rescuedRanks != nil && h.rescuedRanks.Equal(ranksStart)
}

// claim reports whether a hold is new.
func (h *holds) claim(id holdID) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	isNew := !h.served[id]
	h.served[id] = true
	return isNew
}

// EndSaving ends the holds. Unless the job goes on, its present ranks get no further rescue.
func (a *Attempt) EndSaving(jobGoesOn bool) {
	_, ranksStart := currentRanks(a.beats.clients())
	a.holds.mu.Lock()
	defer a.holds.mu.Unlock()
	a.holds.savingUntil = time.Time{}
	if !jobGoesOn {
		a.holds.rescuedRanks = &ranksStart
	}
}

// serveHolds looks after each new hold on a goroutine. It reports whether a failed rank is waiting for a rescue.
func (a *Attempt) serveHolds(clients []heartbeat.Client) (wantsRescue bool) {
	for _, client := range clients {
		if client.Closed || client.Hold.Number == 0 {
			continue
		}
		if a.holds.claim(holdID{client.PID, client.Hold.Number}) {
			guard.Go("holding up the end of the job", func() {
				defer a.endHold(client)
				a.awaitEndOfHold(client.Hold)
			})
		}
		if !client.Hold.BeforeKill && !wantsRescue {
			_, mayRescue := a.savingState()
			wantsRescue = mayRescue
		}
	}
	return wantsRescue
}

// savingState reports whether the leader is having the job save, and if not, whether it may yet begin a rescue.
func (a *Attempt) savingState() (isSaving, mayRescue bool) {
	if a.cancelled.Load() || a.terminator.begun.Load() {
		return false, false
	}
	_, ranksStart := currentRanks(a.beats.clients())
	isSaving, isRescued := a.holds.state(ranksStart)
	return isSaving, !isSaving && !isRescued
}

func (a *Attempt) awaitEndOfHold(hold heartbeat.Hold) {
	began := time.Now()
	for {
		isSaving, mayRescue := a.savingState()
		awaitsLeader := mayRescue && !hold.BeforeKill && time.Since(began) < holdWithoutLeader
		if !isSaving && !awaitsLeader {
			break
		}
		time.Sleep(rescuePollPeriod)
	}
	if hold.BeforeKill {
		newSaveWaiter(a.config, a.processes).wait()
	}
}

// endHold repeats the release until the process has gone on, since another question can take the request's place.
func (a *Attempt) endHold(holder heartbeat.Client) {
	for a.watching.Err() == nil {
		a.release(holder.PID)
		time.Sleep(savePollPeriod)
		client, found := a.beats.server.Refresh(holder.PID)
		if !found || client.Closed || client.Hold != holder.Hold {
			return
		}
	}
}

func (a *Attempt) release(pid int) {
	ctx, cancel := context.WithTimeout(a.watching, answerTimeout)
	defer cancel()
	a.beats.Ask(ctx, heartbeat.TopicRelease, func(client heartbeat.Client) bool { return client.PID == pid })
}
