package supervisor

import (
	"sync"

	"stepwatch/internal/guard"
)

// A panic in stepwatch must cost only the result of the work that panicked. There are three kinds of work:
//
//   - Sensing, and all other work that touches the job, runs under guard.Run. A panic there may have hidden progress,
//     so the machine resets its deadlines.
//   - Reporting runs under guardReporting. A panic there hides no progress, so the deadlines stay.
//   - The loop's own work runs under guardLoop, which is guard.Run with a way out for a run that has no job left.

// panicState remembers the panics that have been dealt with.
type panicState struct {
	// seenInSensing is the value of guard.PanicCount that the machine has been told of.
	seenInSensing int64
	// warnedTasks holds the tasks of guardReporting that the user has been warned of.
	warnedTasks sync.Map
}

// anyNewInSensing reports whether guard.Run has caught a panic since the last call.
func (p *panicState) anyNewInSensing() bool {
	before := p.seenInSensing
	p.seenInSensing = guard.PanicCount()
	return p.seenInSensing != before
}

// guardReporting runs work that does not measure the job's progress, such as printing, and warns once for each task
// that panics. It is safe on any goroutine.
func (r *run) guardReporting(task string, work func()) (finished bool) {
	err := guard.Catch(task, work)
	if err == nil {
		return true
	}
	if _, warned := r.panics.warnedTasks.LoadOrStore(task, true); !warned {
		r.log.warn("warning: " + err.Error() + "; the job is not affected")
	}
	return false
}

// guardLoop runs one piece of the loop's own work. After a panic in such work, the machine may wait for an event that
// never comes. That is harmless while the job runs, but a run without a job must end.
func (r *run) guardLoop(work func()) {
	finished := guard.Run("following the job", work)
	if finished || r.launching != nil || r.jobIsRunning() || r.exitCode != nil {
		return
	}
	r.log.warn("the run ends after this internal error, and the job is not started again")
	r.exitCode = new(ExitOwnError)
	if r.attempt != nil && r.attempt.exitCode != nil {
		r.exitCode = r.attempt.exitCode
	}
}
