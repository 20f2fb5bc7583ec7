package proc

import (
	"sync"
	"time"
)

const (
	// gateWidth is how many calls a gate lets run at once.
	gateWidth = 4
	// stuckAfter is how long a call may take before it stops counting against gateWidth.
	stuckAfter = 250 * time.Millisecond
	// maxBehindGate bounds a gate's calls, the stuck ones included.
	maxBehindGate = 64
)

// Gate limits how many calls that read other processes run at once. Each such call occupies a thread, Go
// keeps every thread that it has made, and threads count against the process limit that we share with the
// job.
type Gate struct {
	running, all chan struct{}
}

// NewGate returns an open gate.
func NewGate() *Gate {
	return &Gate{running: make(chan struct{}, gateWidth), all: make(chan struct{}, maxBehindGate)}
}

// Run calls work in its turn, or not at all if cancelled is closed first.
func (g *Gate) Run(cancelled <-chan struct{}, work func()) {
	select {
	case g.all <- struct{}{}:
	case <-cancelled:
		return
	}
	defer func() { <-g.all }()
	select {
	case g.running <- struct{}{}:
	case <-cancelled:
		return
	}
	leave := sync.OnceFunc(func() { <-g.running })
	defer leave()
	timer := time.AfterFunc(stuckAfter, func() {
		if !threadsAreScarce() {
			leave()
		}
	})
	defer timer.Stop()
	work()
}
