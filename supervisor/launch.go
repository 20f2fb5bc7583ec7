package supervisor

import (
	"context"
	"fmt"
	"net"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/machine"
)

const (
	// slowLaunch is how long a launch may take before the user is warned.
	slowLaunch = 10 * time.Second
	// minLaunchTimeout keeps a short --timeout from giving up a launch that is only slow.
	minLaunchTimeout = 30 * time.Second
	// cancelledLaunchGrace is how long a launch may still take after the run has been told to end.
	cancelledLaunchGrace = 5 * time.Second

	exitOwnError = 125
)

// pendingLaunch is a launch that has not returned. A hung file system can block a launch for ever.
type pendingLaunch struct {
	// waited is counted in ticks, so that a suspension does not add to it.
	waited time.Duration
	// events are queued here, and reach the state machine when the launch has returned.
	events []machine.Event
	// cancelledBy is the first signal that told the run to end, and cancelledAt the value of waited then.
	cancelledBy syscall.Signal
	cancelledAt time.Duration
}

// launch starts an attempt on a goroutine.
func (s *supervisor) launch(number int) {
	s.closeAttempt()
	pending := &pendingLaunch{}
	s.launching = pending
	go func() {
		var a *attempt
		var code int
		var err error
		bug := guard.Catch("starting the job", func() { a, code, err = s.startAttempt(number) })
		if bug != nil {
			code = exitOwnError
			err = bug
		}
		s.post(func() {
			if s.exitCode != nil {
				return
			}
			s.launching = nil
			if err != nil {
				s.warn(err.Error())
				s.handle(machine.LaunchFailed{ForAttempt: machine.ForAttempt{Attempt: number}, Code: code})
				return
			}
			s.beginAttempt(a)
			for _, event := range pending.events {
				s.handle(event)
			}
		})
	}()
}

// cancelLaunch notes a signal that ends the run, if a launch is under way.
func (s *supervisor) cancelLaunch(sig syscall.Signal) {
	if s.launching != nil && s.launching.cancelledBy == 0 {
		s.launching.cancelledBy = sig
		s.launching.cancelledAt = s.launching.waited
	}
}

// watchLaunch is called on each tick of a launch. It ends the run if the launch stays blocked.
func (s *supervisor) watchLaunch() {
	pending := s.launching
	pending.waited += tick
	blocked := fmt.Sprintf("the command has not started after %s: a file system that it needs may be hung", report.Duration(pending.waited))
	limits := s.config.Machine
	timeoutApplies := limits.StartupTimeout > 0 && !limits.Observe
	switch {
	case pending.cancelledBy != 0 && pending.waited-pending.cancelledAt >= cancelledLaunchGrace:
		s.warn(blocked)
		s.exitCode = new(128 + int(pending.cancelledBy))
	case timeoutApplies && pending.waited >= max(limits.StartupTimeout, minLaunchTimeout):
		s.warn(blocked + "; giving up")
		s.exitCode = new(machine.ExitStalled)
	case pending.waited == slowLaunch:
		s.warn("warning: " + blocked)
	}
}

// startAttempt does all of a launch that can block. If the launch fails, it returns the exit code too.
func (s *supervisor) startAttempt(number int) (*attempt, int, error) {
	job, code, err := s.nodes.Launch(number)
	if err != nil {
		return nil, code, err
	}
	a := &attempt{number: number, job: job, launched: time.Now(), board: board{ranks: map[int]*meter{}}}
	a.seen = record.NewIncident(diagnose.Diagnosis{}, nil)
	a.seen.Attempt = number
	a.seen.Host = s.config.Node.Name
	a.ctx, a.end = context.WithCancel(s.ctx)
	if job.Local() == nil {
		return a, 0, nil
	}
	obey := func(command control.Command) (*record.Incident, error) { return s.obey(a, command) }
	a.controlPath, err = job.Local().Listen("control", func(listener *net.UnixListener) { control.Serve(listener, obey) })
	if err != nil {
		s.tell("cannot open the control socket: " + err.Error())
	}
	return a, 0, nil
}

// beginAttempt makes an attempt that has been launched the current one.
func (s *supervisor) beginAttempt(a *attempt) {
	s.attempt = a
	s.number = a.number
	go s.awaitEnd(a)
	var pid int
	if a.job.Local() != nil {
		pid = a.job.Local().PID()
	}
	s.note(record.Event{Kind: record.AttemptStarted, PID: pid, Control: a.controlPath})
	s.log.Debugf("attempt %d has pid %d", a.number, pid)
}

// awaitEnd tells the loop of the exit of an attempt's command, and then of the end of its last process.
func (s *supervisor) awaitEnd(a *attempt) {
	var remains cluster.AttemptResult
	guard.Run("explaining the job's exit", func() {
		code, exited := a.job.AwaitExit()
		if exited {
			s.postFor(a, func() {
				a.code = &code
				s.handle(machine.Exited{ForAttempt: a.of(), Code: code})
			})
		}
		remains = a.job.AwaitResult()
	})
	var exit diagnose.ExitJudgement
	if !guard.Run("explaining the job's exit", func() { exit = s.config.Node.Rules.JudgeEnding(remains.Ending) }) {
		guard.Run("explaining the job's exit", func() { exit = remains.Ending.JudgeWithoutRules() })
	}
	s.postFor(a, func() { s.emptied(remains, exit) })
}
