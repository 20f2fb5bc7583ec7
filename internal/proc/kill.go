package proc

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// orphanGrace is the time from TERM to KILL once the supervisor is gone.
	orphanGrace = 2 * time.Second
	// The pause between two rounds of KILL doubles from firstKillPause up to longestKillPause.
	firstKillPause   = 5 * time.Millisecond
	longestKillPause = 500 * time.Millisecond
)

// killPlan says how to end a set of processes that may fork meanwhile.
type killPlan struct {
	// list returns the processes that are left.
	list func() []Process
	// empty is closed once no process is left.
	empty <-chan struct{}
	// grace is the time from TERM to KILL. If grace is 0, no TERM is sent.
	grace time.Duration
	// afterGrace is called if processes are left when grace has passed. KILL waits until afterGrace returns.
	afterGrace func()
	// timeout is how long KILL is tried. If timeout is 0, KILL is tried for ever.
	timeout time.Duration
}

// run carries out the plan, and returns the processes that have outlasted the timeout.
func (k killPlan) run() (survivors []Process) {
	if k.grace > 0 {
		for _, p := range k.list() {
			p.Signal(unix.SIGTERM)
			p.Signal(unix.SIGCONT) // A stopped process handles TERM only once it runs.
		}
		select {
		case <-k.empty:
			return nil
		case <-time.After(k.grace):
			k.afterGrace()
		}
	}
	// One round of KILL is not enough, because a process may fork between the listing and its KILL. The pauses are
	// added up instead of read from the clock, so that time in which we were suspended does not use up the timeout.
	var waited time.Duration
	for pause := firstKillPause; ; pause = min(2*pause, longestKillPause) {
		left := k.list()
		if k.timeout > 0 && waited >= k.timeout {
			return left
		}
		for _, p := range left {
			p.Signal(unix.SIGKILL)
		}
		select {
		case <-k.empty:
			return nil
		case <-time.After(pause):
			waited += pause
		}
	}
}

// endOwnDescendants ends all processes below this one, and returns when empty is closed. The keeper and the shell guard
// call it when the supervisor has died.
func endOwnDescendants(empty <-chan struct{}) {
	killPlan{
		list:       func() []Process { return descendantsOf(os.Getpid()) },
		empty:      empty,
		grace:      orphanGrace,
		afterGrace: func() {},
	}.run()
}

// killBelowShellGuard kills all processes below a shell guard whose deadline has passed. It does not wait for processes
// that are beyond the reach of KILL.
func killBelowShellGuard(guardPID int) {
	// A stopped guard starts no process, and stays there to inherit the orphans.
	_ = unix.Kill(guardPID, unix.SIGSTOP)
	killed := map[int]bool{}
	deadline := time.Now().Add(time.Second)
	for time.Now().Before(deadline) {
		killedBefore := len(killed)
		for _, p := range descendantsOf(guardPID) {
			p.Signal(unix.SIGKILL)
			killed[p.PID] = true
		}
		if len(killed) == killedBefore {
			return
		}
	}
}
