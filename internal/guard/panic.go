// Package guard keeps a failure inside stepwatch from harming the job. It turns panics into warnings, and puts
// deadlines on work that can block.
package guard

import (
	"fmt"
	"os"
	"path"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
)

// PanicError is a bug in stepwatch that was caught.
type PanicError struct {
	Task     string // what was being done, such as "looking at the job"
	Value    string // what was given to panic
	Location string // the file and line that panicked
}

func (e *PanicError) Error() string {
	return fmt.Sprintf("internal error while %s: %s (%s)", e.Task, e.Value, e.Location)
}

// Catch runs work. If work panics, Catch returns a *PanicError, and the caller reports that error.
// Work that holds a lock must release the lock with defer.
func Catch(task string, work func()) (err error) {
	defer func() {
		value := recover()
		if value != nil {
			err = &PanicError{Task: task, Value: fmt.Sprint(value), Location: panicPlace()}
		}
	}()
	work()
	return nil
}

// Run runs work, and reports whether work finished. If work panics, the user is warned, once for each
// task, so that a bug which strikes on every tick does not flood the log.
func Run(task string, work func()) (finished bool) {
	err := Catch(task, work)
	if err == nil {
		return true
	}
	guarded.Add(1)
	panics.Lock()
	warn := panics.warn
	known := panics.reported[task]
	panics.reported[task] = true
	panics.Unlock()
	if !known {
		warn("warning: " + err.Error() + "; the job is not affected")
	}
	return false
}

// Go is Guard on a new goroutine.
func Go(task string, work func()) {
	go Run(task, work)
}

// ReportPanics makes Guard give its warnings to warn, in place of stderr. The function warn must not
// block, and must be safe on any goroutine.
func ReportPanics(warn func(message string)) {
	panics.Lock()
	defer panics.Unlock()
	panics.warn = warn
	clear(panics.reported)
}

// PanicCount counts the panics that Guard has caught. When the count rises, something may have gone unseen.
func PanicCount() int64 { return guarded.Load() }

var guarded atomic.Int64

// panics is global, because Guard is called from every package. It holds where the warnings go, and the tasks
// that have been reported.
var panics = struct {
	sync.Mutex
	warn     func(message string)
	reported map[string]bool
}{
	warn:     func(message string) { fmt.Fprintln(os.Stderr, "stepwatch:", message) },
	reported: map[string]bool{},
}

// panicPlace returns the innermost line of ours on the stack of a panic. A deferred function calls it.
func panicPlace() string {
	const framesToSkip = 3 // runtime.Callers, this function and the deferred one
	counters := make([]uintptr, 64)
	frames := runtime.CallersFrames(counters[:runtime.Callers(framesToSkip, counters)])
	for {
		frame, more := frames.Next()
		if strings.HasPrefix(frame.Function, "stepwatch/") || !more {
			return fmt.Sprintf("%s/%s:%d", path.Base(path.Dir(frame.File)), path.Base(frame.File), frame.Line)
		}
	}
}
