package supervisor

import (
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/machine"
)

// look has all nodes sample the job, has the rules judge the samples, and answers the machine with Looked.
func (r *run) look(fresh bool) {
	r.inBackground(func(a *attempt) func() {
		var look diagnose.Look
		guard.Run("looking at the job", func() { look = a.onNodes.Look(a.ctx, fresh) })
		judgement := r.judge(look)

		var input evidence.Input
		if len(look.Nodes) > 0 { // After a panic there are no facts.
			r.guardReporting("keeping the evidence", func() { input.Look = a.compactor.Compact(look, fresh) })
		}
		r.guardReporting("logging a look", func() { r.log.look(a.number, look, judgement) })

		return func() {
			event := machine.NewLooked(a.number, r.incidents.AddLook(judgement, time.Now()))
			event.Assessment = withRedactedKey(event.Assessment)
			input.Event = event
			r.warnIfStacksUnreadable(judgement.ReaderError)
			// A step during the look must reach the machine first, since a step makes the look obsolete.
			r.pollProgress()
			r.handleInput(input)
		}
	})
}

// judge is safe off the loop. If the rules panic, the job's activity is unknown, which never ends a job.
func (r *run) judge(look diagnose.Look) diagnose.Judgement {
	failed := diagnose.Diagnosis{Cause: diagnose.Unknown, Summary: "the diagnosis has failed"}
	judgement := diagnose.Judgement{Diagnosis: failed}
	guard.Run("diagnosing the job", func() { judgement = r.rules.JudgeLook(look) })
	return judgement
}

// warnIfStacksUnreadable warns, once in a run, of a reader of stacks that keeps failing. A single failure is normal,
// because a scheduler's signal to all processes also ends the reader.
func (r *run) warnIfStacksUnreadable(readerError string) {
	const toleratedLooks = 2
	if readerError == "" {
		r.unreadableLooks = 0
		return
	}
	r.unreadableLooks++
	if r.unreadableLooks > toleratedLooks && !r.warned.unreadableStacks {
		r.warned.unreadableStacks = true
		r.warnAndNotify(record.WarningUnreadableStacks, "the job's stacks cannot be read ("+readerError+"), "+
			"so only --busy-timeout can end a stall; see ulimit -u and ulimit -n")
	}
}
