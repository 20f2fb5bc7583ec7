package supervisor

import (
	"syscall"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/machine"
)

// tickPeriod is how often the job's progress is read, and the machine is told the time.
const tickPeriod = 100 * time.Millisecond

// loop runs until the machine has finished, or until the leader of an agent is back.
func (r *run) loop() {
	ticker := time.NewTicker(tickPeriod)
	defer ticker.Stop()
	r.handle(machine.Ticked{})
	for r.exitCode == nil {
		select {
		case <-ticker.C:
			if r.canHandBackToLeader() {
				return
			}
			r.guardLoop(r.tick)
		case sig := <-r.signals:
			guard.Run("passing on a signal", func() { r.handleSignal(sig.(syscall.Signal)) })
		case posted := <-r.inbox:
			r.guardLoop(posted)
		}
	}
}

// canHandBackToLeader reports whether an agent's leader is back, and the agent has begun nothing it must finish.
func (r *run) canHandBackToLeader() bool {
	return r.isLeaderlessAgent() && r.launching == nil && r.leaderIsBack() && r.machine.Watching()
}

func (r *run) tick() {
	if r.launching != nil {
		r.checkPendingLaunch()
	} else {
		r.pollProgress()
		r.handle(machine.Ticked{})
	}
	r.guardReporting("publishing the status", r.publishStatusIfDue)
}

// handle gives an event to the machine, and carries out the machine's effects.
func (r *run) handle(event machine.Event) { r.handleInput(evidence.Input{Event: event}) }

// handleInput is handle for an event that comes with the facts behind it.
func (r *run) handleInput(input evidence.Input) {
	if r.launching != nil { // There is no attempt yet for an effect to act on, so the event waits.
		r.launching.queued = append(r.launching.queued, input)
		return
	}
	input.At = time.Since(r.started)
	for _, effect := range r.recorder.Handle(input) {
		r.guardLoop(func() { r.carryOut(effect) })
	}
	if !r.machine.IsUneventful() {
		return
	}
	r.incidents.ForgetLook()
	if !r.machine.MayBeTimingOut() {
		r.incidents.ForgetStall()
		r.endRecording()
	}
}

// carryOut begins what an effect asks for. If the effect has an answer, that reaches the machine later.
func (r *run) carryOut(effect machine.Effect) {
	r.guardReporting("logging a decision", func() { r.log.decision(effect) })
	switch e := effect.(type) {
	case machine.Check:
		r.checkNode()
	case machine.Launch:
		r.launch(e.Attempt)
	case machine.Look:
		r.look(e.Fresh)
	case machine.Warn:
		r.guardReporting("reporting a stall", func() { r.warnOfStall(e) })
	case machine.WarnBusy:
		r.guardReporting("reporting a busy job", func() { r.warnOfBusyJob(e) })
	case machine.WarnNoStep:
		r.guardReporting("reporting a job without steps", func() { r.warnOfNoStep(e) })
	case machine.OpenIncident:
		r.guardReporting("reporting a stall", func() { r.openIncident(e.Detection) })
	case machine.Kill:
		r.kill(e)
	case machine.SetAside:
		r.setAside(e.Checkpoints)
	case machine.WarnNoProgressBeforeTimeLimit:
		r.warnAndNotify(record.WarningTimeLimit, "the time limit is near, but the job has made no step; "+
			"it is requeued only if it makes one; if it does train, use --progress-regex or --checkpoint")
	case machine.SaveBeforeTimeLimit:
		r.saveBeforeTimeLimit(e.EndsAllocation)
	case machine.KillForRequeue:
		r.attempt.kill(cluster.KillOptions{Leftovers: r.attempt.exitCode != nil})
	case machine.EndAllocation:
		r.guardReporting("requeueing the job", func() { r.endAllocation(e.Decision) })
	case machine.Release:
		r.attempt.onNodes.Release()
	case machine.Probe:
		r.probeNodes(e.Cause)
	case machine.ReserveCordon:
		r.reserveCordon()
	case machine.CloseIncident:
		r.guardReporting("reporting an incident", func() { r.closeIncident(e) })
	case machine.Finish:
		r.exitCode = &e.Code
		r.saveEndEvidence()
	}
}

// post has the loop call f. It is for other goroutines, and blocks while the inbox is full.
func (r *run) post(f func()) {
	select {
	case r.inbox <- f:
	case <-r.ctx.Done():
	}
}

// postFor is post for a result that concerns one attempt. The result is dropped if that attempt is no longer the
// current one.
func (r *run) postFor(a *attempt, f func()) {
	r.post(func() {
		if r.attempt == a {
			f()
		}
	})
}

// inBackground runs work for the current attempt on a goroutine. The loop then calls the function that work returns.
func (r *run) inBackground(work func(a *attempt) (onLoop func())) {
	a := r.attempt
	guard.Go("watching the job", func() { r.postFor(a, work(a)) })
}

// postWithoutWaiting is post for any goroutine, the loop's included. It never blocks.
func (r *run) postWithoutWaiting(f func()) {
	select {
	case r.inbox <- f:
	default:
		go r.post(f)
	}
}

// postWarning is warn for any goroutine.
func (r *run) postWarning(message string) { r.postWithoutWaiting(func() { r.warn(message) }) }
