package cluster

import (
	"context"
	"errors"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/supervisor/node"
)

// launchGrace is how long a launch may still take after the job has been told to end.
const launchGrace = 2 * time.Second

// exitInternal is the exit code for a failure of stepwatch itself.
const exitInternal = 125

// pendingLaunch is a launch that has not returned. A hung file system or exec can block a launch for ever,
// so signals, kills and Close record their request and do not wait. Station.switching guards the fields.
type pendingLaunch struct {
	signals []syscall.Signal
	// finished is closed when the launch has returned, or has been given up.
	finished chan struct{}
	// code and err are the result, once finished is closed.
	code int
	err  error
}

// wait returns the error of a command that cannot start, with the exit code for that error.
func (p *pendingLaunch) wait() (code int, err error) {
	<-p.finished
	return p.code, p.err
}

// launch begins an attempt, and returns at once. An attempt that has begun before is not begun again.
func (s *NodeService) launch(number int, command []string, env ...string) *pendingLaunch {
	s.switching.Lock()
	defer s.switching.Unlock()
	previous := s.current()
	if previous != nil && previous.state.Attempt == number {
		return s.launching
	}
	s.launching = &pendingLaunch{finished: make(chan struct{})}
	placeholder := newRun(number)
	placeholder.pending = s.launching
	s.install(placeholder)
	if s.cancelled != 0 {
		s.finishLaunch(placeholder, s.failedRun(number, 128+int(s.cancelled), probes.Fault{}))
	}
	go s.startCommand(placeholder, previous, command, env)
	return s.launching
}

// startCommand does the part of a launch that can block.
func (s *NodeService) startCommand(placeholder, previous *run, command, env []string) {
	if previous != nil && previous.job != nil {
		guard.Run("clearing up after an attempt", previous.job.Close)
	}
	if s.current() != placeholder {
		return
	}
	number := placeholder.state.Attempt
	var job *node.Attempt
	var err error
	code := exitInternal
	panicked := guard.Catch("launching the job", func() { job, code, err = s.node.Launch(number, command, env...) })
	err = errors.Join(err, panicked)
	if !s.acceptLaunch(placeholder, job, code, err) && job != nil {
		job.Close() // its keeper then ends the command
	}
}

// acceptLaunch makes the result of a launch the station's attempt, unless that launch has been given up.
func (s *NodeService) acceptLaunch(placeholder *run, job *node.Attempt, code int, err error) bool {
	s.switching.Lock()
	defer s.switching.Unlock()
	if s.current() != placeholder {
		return false
	}
	pending := placeholder.pending
	if err != nil {
		pending.code = code
		pending.err = err
		s.finishLaunch(placeholder, s.failedRun(placeholder.state.Attempt, code, probes.Fault{}))
		return true
	}
	r := newRun(placeholder.state.Attempt)
	r.job = job
	r.state = placeholder.state
	r.killed = placeholder.killed
	var end context.CancelFunc
	r.ctx, end = context.WithCancel(context.Background())
	for _, sig := range pending.signals {
		job.Signal(sig)
	}
	if r.killed {
		r.kill(false)
	}
	s.finishLaunch(placeholder, r)
	go s.awaitEnd(r, end)
	return true
}

// giveUpLaunch ends an attempt whose launch is still blocked, as if the signal had ended its command.
func (s *NodeService) giveUpLaunch(placeholder *run, sig syscall.Signal) {
	s.switching.Lock()
	defer s.switching.Unlock()
	if s.current() != placeholder {
		return
	}
	s.config.Warn(errors.New("the command has not started: its launch is blocked, perhaps by a hung file system"))
	r := s.failedRun(placeholder.state.Attempt, 128+int(sig), probes.Fault{})
	r.state.LaunchBlocked = true
	s.finishLaunch(placeholder, r)
}

// finishLaunch replaces the placeholder with r, and wakes those who wait for the launch. The caller must
// hold s.switching.
func (s *NodeService) finishLaunch(placeholder, r *run) {
	s.install(r)
	close(placeholder.pending.finished)
}

// recordFailedLaunch records an attempt that is over before its command has started.
func (s *NodeService) recordFailedLaunch(number, code int, fault probes.Fault) {
	s.switching.Lock()
	defer s.switching.Unlock()
	s.install(s.failedRun(number, code, fault))
}

// failedRun returns a run that has ended before its command started. The caller must hold s.switching.
func (s *NodeService) failedRun(number, code int, fault probes.Fault) *run {
	r := newRun(number)
	r.state.Fatal = fault
	r.state.Cancelled = s.cancelled
	r.state.Exit = &Exit{code}
	r.state.Remains = &node.AttemptResult{Exit: diagnose.ExitWithoutProcesses(code, fault)}
	return r
}

// install makes r the station's attempt, and wakes a Pulse that waits on the attempt before.
func (s *NodeService) install(r *run) {
	previous := s.current()
	s.update(r, func() { s.run = r })
	if previous != nil {
		s.update(previous, func() {})
	}
}

// awaitEnd records the exit of a command, and then the end of its last process.
func (s *NodeService) awaitEnd(r *run, end context.CancelFunc) {
	code, exited := r.job.AwaitExit()
	if exited {
		var signalled bool
		s.update(r, func() {
			r.state.Exit = &Exit{code}
			signalled = r.state.Cancelled != 0 || r.state.Notices > 0
		})
		if s.tends && !s.config.Restarts {
			r.job.Release()
		} else if s.tends && !signalled { // after a signal, the remaining processes may be saving
			r.kill(true)
		}
	}
	remains := node.AttemptResult{Exit: diagnose.ExitWithoutProcesses(code, probes.Fault{})}
	guard.Run("explaining the job's exit", func() { remains = r.job.AwaitResult() })
	end()
	s.update(r, func() { r.state.Remains = &remains })
}

// kill begins to end the run's processes, and returns at once.
func (r *run) kill(leftovers bool) {
	guard.Go("ending the job", func() { r.job.Kill(leftovers) })
}

// close frees the current attempt. It does not wait for a launch that is under way.
func (s *NodeService) close() {
	s.switching.Lock()
	r := s.current()
	if r != nil && r.pending != nil {
		s.finishLaunch(r, s.failedRun(r.state.Attempt, 128+int(syscall.SIGKILL), probes.Fault{}))
	}
	s.cancelled = syscall.SIGKILL // nothing starts after this
	s.switching.Unlock()
	if r != nil && r.job != nil {
		r.job.Close()
	}
}
