package supervisor

import (
	"sync"

	"stepwatch/probes"
	"stepwatch/report"
)

// failures remembers the panics in stepwatch's own code.
type failures struct {
	// guarded is the count of probes.GuardedPanics that the machine has been told of.
	guarded int64
	// reported holds the tasks of guardReport that the user has been warned of.
	reported sync.Map
}

// newPanics reports whether probes.Guard has caught a panic since the last call.
func (f *failures) newPanics() bool {
	before := f.guarded
	f.guarded = probes.GuardedPanics()
	return f.guarded != before
}

// guardReport is probes.Guard for work that senses nothing, such as printing. A panic in such work hides
// no progress, so the deadlines keep running. It is safe on any goroutine.
func (s *supervisor) guardReport(task string, work func()) (finished bool) {
	err := probes.Catch(task, work)
	if err == nil {
		return true
	}
	_, known := s.failures.reported.LoadOrStore(task, true)
	if !known {
		s.log.Warn(report.Plain("warning: " + err.Error() + "; the job is not affected"))
	}
	return false
}
