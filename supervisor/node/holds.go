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
	// holdBeyondSaveTimeout is how much longer than --save-timeout a hold lasts once the leader has begun a rescue.
	holdBeyondSaveTimeout = time.Minute
)

// holds knows whether the job is still needed for a checkpoint. It is safe for concurrent use.
type holds struct {
	// maxSavingTime bounds the time from the leader's first call to its EndSaving.
	maxSavingTime time.Duration

	mu sync.Mutex
	// seen has the holds that a goroutine is looking after, or has ended.
	seen map[holdID]bool
	// savingUntil is in the future while the leader is having the job save.
	savingUntil time.Time
	// rescuedRanksStartedAt identifies the set of ranks that has had its rescue, by the time when its last rank
	// connected. torchrun may start a new set. The field is nil before the first rescue.
	rescuedRanksStartedAt *time.Time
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
	return time.Now().Before(h.savingUntil), h.rescuedRanksStartedAt != nil && h.rescuedRanksStartedAt.Equal(ranksStart)
}

// markSeen reports whether a hold is new.
func (h *holds) markSeen(id holdID) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	isNew := !h.seen[id]
	h.seen[id] = true
	return isNew
}

// EndSaving ends the holds. Unless the job goes on, its present ranks get no further rescue.
func (a *Attempt) EndSaving(jobGoesOn bool) {
	_, ranksStart := currentRanks(a.beats.clients())
	a.holds.mu.Lock()
	defer a.holds.mu.Unlock()
	a.holds.savingUntil = time.Time{}
	if !jobGoesOn {
		a.holds.rescuedRanksStartedAt = &ranksStart
	}
}

// watchHolds looks after each new hold on a goroutine. It reports whether a failed rank is waiting for a rescue.
func (a *Attempt) watchHolds(clients []heartbeat.Client) (wantsRescue bool) {
	for _, client := range clients {
		if client.Closed || client.Hold.Number == 0 {
			continue
		}
		if a.holds.markSeen(holdID{client.PID, client.Hold.Number}) {
			guard.Go("holding up the end of the job", func() {
				defer a.release(client.PID)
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
	hasOffers := !ranksStart.IsZero()
	return isSaving, hasOffers && !isSaving && !isRescued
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

// release ends a process's hold, or lets its training go on. The request is repeated until it has been answered, since
// the page holds one question, and a later question overwrites it.
func (a *Attempt) release(pid int) {
	for a.watching.Err() == nil {
		ctx, cancel := context.WithTimeout(a.watching, answerTimeout)
		answers := a.beats.Ask(ctx, heartbeat.TopicRelease, isProcess(pid))
		cancel()
		client, found := a.beats.server.Refresh(pid)
		if len(answers) > 0 || !found || client.Closed {
			return
		}
		time.Sleep(time.Second)
	}
}

func isProcess(pid int) func(heartbeat.Client) bool {
	return func(client heartbeat.Client) bool { return client.PID == pid }
}
