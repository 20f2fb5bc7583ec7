package proc

import (
	"sync"
	"time"
)

const (
	// maxActiveCalls is how many calls may run at once, not counting those that are stuck.
	maxActiveCalls = 4
	// stuckAfter is how long a call may take before it counts as stuck.
	stuckAfter = 250 * time.Millisecond
	// maxAdmittedCalls bounds all calls that have been admitted, those that are stuck included.
	maxAdmittedCalls = 64
)

// ThreadLimiter limits how many calls that read other processes run at once. Each such call occupies a thread, Go keeps
// every thread that it has made, and threads count against the process limit that we share with the job.
//
// A call that is stuck makes room for another call, so that a few hung processes do not hide all the others.
type ThreadLimiter struct {
	active   chan struct{} // active is a semaphore for maxActiveCalls.
	admitted chan struct{} // admitted is a semaphore for maxAdmittedCalls.
}

// NewThreadLimiter returns a limiter in which no call is running.
func NewThreadLimiter() *ThreadLimiter {
	return &ThreadLimiter{
		active:   make(chan struct{}, maxActiveCalls),
		admitted: make(chan struct{}, maxAdmittedCalls),
	}
}

// Run waits until there is room, and then calls work. If cancelled is closed first, work is not called.
func (l *ThreadLimiter) Run(cancelled <-chan struct{}, work func()) {
	select {
	case l.admitted <- struct{}{}:
	case <-cancelled:
		return
	}
	defer func() { <-l.admitted }()

	select {
	case l.active <- struct{}{}:
	case <-cancelled:
		return
	}
	makeRoom := sync.OnceFunc(func() { <-l.active })
	defer makeRoom()

	stuckTimer := time.AfterFunc(stuckAfter, func() {
		if !threadsAreScarce() {
			makeRoom()
		}
	})
	defer stuckTimer.Stop()
	work()
}
