package supervisor

import (
	"sync"

	"stepwatch/internal/guard"
	"stepwatch/report"
)

// failures remembers what has gone wrong in stepwatch's own parts.
type failures struct {
	// guarded is the count of guard.PanicCount that the machine has been told of.
	guarded int64
	// reported holds the tasks of guardReport that the user has been warned of.
	reported sync.Map
	// unreadLooks counts the looks in a row at which the reader of stacks has failed.
	unreadLooks    int
	warnedOfReader bool
}

// newPanics reports whether guard.Run has caught a panic since the last call.
func (f *failures) newPanics() bool {
	before := f.guarded
	f.guarded = guard.PanicCount()
	return f.guarded != before
}

// guardReport is guard.Run for work that does not measure the job's progress, such as printing. A panic
// in such work hides no progress, so the stall deadlines are not reset. It is safe on any goroutine.
func (s *supervisor) guardReport(task string, work func()) (finished bool) {
	err := guard.Catch(task, work)
	if err == nil {
		return true
	}
	_, known := s.failures.reported.LoadOrStore(task, true)
	if !known {
		s.log.Warn(report.Plain("warning: " + err.Error() + "; the job is not affected"))
	}
	return false
}

// countReaderFailure warns, once in a run, of a reader that keeps failing. A single failure is normal,
// because a scheduler's signal to all processes also ends the reader.
func (s *supervisor) countReaderFailure(reason string) {
	const tolerated = 2
	if reason == "" {
		s.failures.unreadLooks = 0
		return
	}
	s.failures.unreadLooks++
	if s.failures.unreadLooks > tolerated && !s.failures.warnedOfReader {
		s.failures.warnedOfReader = true
		s.warn("warning: the job's stacks cannot be read (" + reason + "), so only --busy-timeout can end a stall; see ulimit -u and ulimit -n")
	}
}

// guardLoop runs one piece of the event loop's own work. After a panic in such work the machine may wait
// for an event that never comes. That is harmless while the job runs, but with no job the run must end.
func (s *supervisor) guardLoop(work func()) {
	finished := guard.Run("following the job", work)
	jobRuns := s.launching != nil || s.attempt != nil && !s.over
	if finished || jobRuns || s.exitCode != nil {
		return
	}
	s.exitCode = new(exitOwnError)
	if s.attempt != nil && s.code != nil {
		s.exitCode = s.code
	}
}
