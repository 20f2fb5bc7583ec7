package machine

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/restart"
)

// world plays the supervisor's part in any order that could happen, and checks each effect against its
// own plain account of the run. A failure prints its seed; -rapid.seed repeats it.
type world struct {
	*rapid.T
	m       *Machine
	config  Config
	now     time.Duration
	attempt ForAttempt

	alive, exited, killed, probing, finished          bool
	look                                              *Look
	stepped, cancelled, requested, forbidden, faulted bool
	// excused is when the job last showed life, and progressed when it last advanced.
	excused, progressed time.Duration
	best                int64
	// fruitless counts the restarts since the last new best step.
	fruitless int
}

func (w *world) send(event Event) {
	for _, effect := range w.m.Handle(w.now, event) {
		w.check(!w.finished, "%T after the finish", effect)
		switch e := effect.(type) {
		case Check:
			defer w.send(Checked{})
		case ReserveCordon:
			w.check(w.forbidden || w.faulted, "a cordon without evidence")
			defer w.send(CordonReserved{Refusal: rapid.SampledFrom([]string{"", "no"}).Draw(w.T, "refusal")})
		case Launch:
			w.check(!w.alive && !w.probing, "two attempts overlap")
			w.check(!w.cancelled && !w.forbidden, "a restart that is forbidden")
			w.check(e.Attempt == w.attempt.Attempt+1 && (e.Attempt == 1 || !w.config.Observe), "attempt %d", e.Attempt)
			w.launched(e.Attempt)
		case Look:
			w.check(w.look == nil, "two looks at once")
			w.look = &e
		case OpenIncident:
			w.checkStall(e.Detection, event)
		case Kill:
			w.check(!w.config.Observe && !w.killed && e.Leftovers == w.exited, "a kill that is not due")
			w.killed = true
		case Probe:
			w.check(!w.alive, "a probe beside a live job")
			w.probing = true
		case CloseIncident:
			trigger := e.Detection.Trigger
			if e.Decision.Action == restart.Restart && trigger != diagnose.TriggerRequested {
				w.fruitless++
				w.check(w.fruitless <= w.config.Policy.MaxRestarts, "the budget is exceeded")
				w.check(trigger != diagnose.TriggerCrashed || w.stepped, "a restart of a crash before any step")
			}
		case Finish:
			w.check(!w.alive, "a finish with the job alive")
			w.finished = true
		}
	}
}

func (w *world) launched(attempt int) {
	w.attempt = ForAttempt{attempt}
	w.alive = true
	w.exited = false
	w.killed = false
	w.stepped = false
	w.requested = false
	w.look = nil
	w.excused = w.now
	w.progressed = w.now
}

func (w *world) checkStall(t Detection, event Event) {
	look, isLook := event.(Looked)
	w.check(isLook || t.Trigger == diagnose.TriggerFault, "a stall without a look")
	switch t.Trigger {
	case diagnose.TriggerIdle:
		limit := w.config.StartupTimeout
		if w.stepped {
			limit = w.config.Timeout
		}
		idle := w.now - w.excused
		w.check(limit > 0 && idle >= limit && look.Activity == diagnose.Idle, "killed after %v of %v", idle, limit)
	case diagnose.TriggerBusy:
		limit := w.config.BusyTimeout
		w.check(w.stepped && !w.cancelled && limit > 0 && w.now-w.progressed >= limit, "killed while busy")
	case diagnose.TriggerProven:
		w.check(look.Assessment.Proof != "" && w.now-w.progressed >= proofConfirmation, "killed with no proof")
	case diagnose.TriggerRequested:
		w.check(w.requested, "nobody asked")
	case diagnose.TriggerFault:
		w.check(w.faulted, "nothing has failed")
	case diagnose.TriggerSilentRank, diagnose.TriggerCrashed, diagnose.TriggerUnfit:
		w.check(false, "the trigger %s", t.Trigger)
	}
}

func (w *world) check(holds bool, format string, args ...any) {
	if !holds {
		w.Fatalf(format, args...)
	}
}

func (w *world) answerLook(activity diagnose.Activity, proof string) {
	if w.look == nil {
		return
	}
	if w.look.Fresh && activity == diagnose.Idle {
		activity = diagnose.ActivityUnknown
	}
	w.look = nil
	if activity != diagnose.Idle && activity != diagnose.ActivityUnknown {
		w.excused = w.now
	}
	w.send(Looked{ForAttempt: w.attempt, Activity: activity, Assessment: diagnose.Assessment{Proof: proof}})
}

func (w *world) empty(survivors int) {
	if w.alive && (w.exited || w.killed) {
		w.alive = false
		w.forbidden = survivors > 0
		w.send(ProcessesGone{Resume: resumedAtStep1, ForAttempt: w.attempt, Survivors: survivors})
	}
}

func (w *world) probed(fault string) {
	if w.probing {
		w.probing = false
		w.forbidden = w.forbidden || fault != ""
		w.send(Probed{w.attempt, probes.Fault{Message: fault}})
	}
}

func (w *world) tick(d time.Duration) {
	w.now += d
	w.send(Ticked{})
}

func (w *world) act() {
	switch n := rapid.IntRange(0, 99).Draw(w.T, "what"); {
	case n < 35:
		activities := []diagnose.Activity{diagnose.Idle, diagnose.Idle, diagnose.Working, diagnose.Suspended}
		activity := rapid.SampledFrom(activities).Draw(w.T, "activity")
		proof := rapid.SampledFrom([]string{"", "proof"}).Draw(w.T, "proof")
		for range rapid.IntRange(1, 80).Draw(w.T, "ticks") {
			w.answerLook(activity, proof)
			w.tick(MaxGap)
		}
	case n < 55 && w.alive:
		step := rapid.Int64Range(0, 9).Draw(w.T, "step")
		if step > w.best {
			w.best = step
			w.fruitless = 0
		}
		w.stepped = true
		w.excused = w.now
		w.progressed = w.now
		w.send(Progressed{ForAttempt: w.attempt, Kind: ProgressStep, Rank: launcher.NoRank, Step: step})
	case n < 65 && w.alive && !w.exited:
		w.exited = true
		w.send(Exited{w.attempt, rapid.IntRange(0, 5).Draw(w.T, "code")})
	case n < 78:
		w.empty(rapid.IntRange(0, 19).Draw(w.T, "survivors") / 19)
	case n < 90:
		w.probed(rapid.SampledFrom([]string{"", "", "", "broken"}).Draw(w.T, "fault"))
	case n < 94:
		w.tick(8 * time.Hour)
	case n < 97 && w.attempt.Attempt > 1:
		stale := ForAttempt{w.attempt.Attempt - 1}
		for _, event := range []Event{
			Exited{stale, 0}, ProcessesGone{ForAttempt: stale}, Looked{ForAttempt: stale},
			Probed{ForAttempt: stale}, RestartRequested{stale},
		} {
			w.check(len(w.m.Handle(w.now, event)) == 0, "a stale %T had effects", event)
		}
	case n == 97:
		w.requested = true
		w.send(RestartRequested{w.attempt})
	case n == 99:
		w.faulted = true
		w.send(Faulted{ForAttempt: w.attempt})
	case n == 98:
		w.cancelled = true
		w.send(Cancelled{Signal: 15})
	}
}

func newWorld(t *rapid.T, shortest int) *world {
	seconds := func(name string) time.Duration {
		return time.Duration(rapid.IntRange(shortest, 30).Draw(t, name)) * time.Second
	}
	w := &world{T: t, best: -1, config: Config{
		Timeout: seconds("timeout"), StartupTimeout: seconds("startup"), BusyTimeout: seconds("busy"),
		LeftoverTimeout: time.Second,
		Observe:         shortest == 0 && rapid.IntRange(0, 5).Draw(t, "observe") == 5,
		Policy:          restart.Policy{MaxRestarts: rapid.IntRange(0, 3).Draw(t, "restarts")},
	}}
	w.m = New(w.config)
	w.tick(0)
	for range rapid.IntRange(0, 150).Draw(t, "actions") {
		w.act()
	}
	return w
}

func TestNoHistoryBreaksAnInvariant(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { newWorld(t, 0) })
}

func TestARunThatOnlyHangsAlwaysEnds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, 1)
		for range 2000 {
			w.answerLook(diagnose.Idle, "")
			w.empty(0)
			w.probed("")
			w.tick(MaxGap)
		}
		w.check(w.finished, "the run goes on")
	})
}
