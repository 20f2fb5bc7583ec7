// Package guard keeps a failure inside stepwatch from harming the job. It turns panics into warnings, and puts
// deadlines on work that can block. Begin reading at Run.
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
	Task     string // Task is what was being done, such as "looking at the job".
	Value    string // Value is what was given to panic.
	Location string // Location is the file and the line that panicked.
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
			err = &PanicError{Task: task, Value: fmt.Sprint(value), Location: panicLocation()}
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
	caughtPanics.Add(1)
	warnings.warnOnce(task, "warning: "+err.Error()+"; the job is not affected")
	return false
}

// Go calls Run on a new goroutine.
func Go(task string, work func()) {
	go Run(task, work)
}

// ReportPanics makes Run give its warnings to warn, in place of stderr. The function warn must not block, and must be
// safe on any goroutine.
func ReportPanics(warn func(message string)) {
	warnings.mu.Lock()
	defer warnings.mu.Unlock()
	warnings.warn = warn
	clear(warnings.warnedTasks)
}

// PanicCount counts the panics that Run has caught. When the count rises, some of the job's progress may have been
// missed.
func PanicCount() int64 { return caughtPanics.Load() }

// These variables are global because Run is called from every package.
var (
	caughtPanics atomic.Int64
	warnings     = panicWarnings{
		warn:        func(message string) { fmt.Fprintln(os.Stderr, "stepwatch:", message) },
		warnedTasks: map[string]bool{},
	}
)

// panicWarnings holds where the warnings go, and the tasks that the user has been warned of.
type panicWarnings struct {
	mu          sync.Mutex
	warn        func(message string)
	warnedTasks map[string]bool
}

func (w *panicWarnings) warnOnce(task, message string) {
	w.mu.Lock()
	warn := w.warn
	alreadyWarned := w.warnedTasks[task]
	w.warnedTasks[task] = true
	w.mu.Unlock()
	if !alreadyWarned {
		warn(message)
	}
}

// panicLocation returns the innermost line of stepwatch's own code on the stack of a panic. It must be called directly
// from a deferred function.
func panicLocation() string {
	const framesToSkip = 3 // These frames are runtime.Callers, this function and the deferred function.
	programCounters := make([]uintptr, 64)
	frames := runtime.CallersFrames(programCounters[:runtime.Callers(framesToSkip, programCounters)])
	for {
		frame, more := frames.Next()
		if strings.HasPrefix(frame.Function, "stepwatch/") || !more {
			return fmt.Sprintf("%s/%s:%d", path.Base(path.Dir(frame.File)), path.Base(frame.File), frame.Line)
		}
	}
}
