package supervisor

import (
	"context"
	"fmt"
	"net"
	"syscall"
	"time"

	"go.uber.org/zap"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/control"
	"stepwatch/supervisor/evidence"
	"stepwatch/supervisor/incident"
	"stepwatch/supervisor/machine"
)

const (
	// slowLaunch is how long a launch may take before the user is warned.
	slowLaunch = 10 * time.Second
	// minLaunchTimeout keeps a short --timeout from giving up a launch that is only slow.
	minLaunchTimeout = 30 * time.Second
	// cancelledLaunchGrace is how long a launch may still take after the run has been told to end.
	cancelledLaunchGrace = 5 * time.Second
)

// pendingLaunch is a launch that has not returned. A hung file system can block a launch for ever.
type pendingLaunch struct {
	// number is the number of the attempt.
	number int
	// waited is counted in ticks, so that a suspension does not add to it.
	waited time.Duration
	// queued has the events that reach the machine when the launch has returned.
	queued []evidence.Input
	// cancelledBy is the first signal that told the run to end, and cancelledAt is the value of waited then.
	cancelledBy syscall.Signal
	cancelledAt time.Duration
}

// launch starts an attempt on a goroutine.
func (r *run) launch(number int) {
	r.closeAttempt()
	pending := &pendingLaunch{number: number}
	r.launching = pending
	go func() {
		r.settingAside.Wait()
		var a *attempt
		var exitCode int
		var err error
		panicked := guard.Catch("starting the job", func() { a, exitCode, err = r.startAttempt(number) })
		if panicked != nil {
			exitCode = ExitOwnError
			err = panicked
		}
		r.post(func() {
			if r.exitCode != nil {
				return // The run has given the launch up.
			}
			r.launching = nil
			if err != nil {
				r.failLaunch(number, exitCode, err.Error())
				return
			}
			r.beginAttempt(a)
			for _, input := range pending.queued {
				r.handleInput(input)
			}
		})
	}()
}

// failLaunch tells the user and the machine that an attempt's command cannot be started.
func (r *run) failLaunch(number, exitCode int, problem string) {
	r.warn(problem)
	r.incidents = incident.NewBuilder(r.host, number, time.Now())
	r.incidents.AddLaunchFailure(problem)
	r.handle(machine.LaunchFailed{ForAttempt: machine.ForAttempt{Attempt: number}, Code: exitCode, Problem: problem})
}

// startAttempt does all of a launch that can block. If the launch fails, it returns the exit code for that failure.
func (r *run) startAttempt(number int) (*attempt, int, error) {
	started, exitCode, err := r.nodes.Launch(number)
	if err != nil {
		return nil, exitCode, err
	}
	a := &attempt{
		number:     number,
		onNodes:    started,
		compactor:  evidence.NewCompactor(),
		launchedAt: time.Now(),
		progress:   progressTracker{ranks: map[int]*rateMeter{}},
	}
	a.ctx, a.cancel = context.WithCancel(r.ctx)
	if local := started.Local(); local != nil {
		answer := func(command control.Command) (*record.Incident, error) { return r.answerCommand(a, command) }
		a.controlPath, err = local.Listen("control", func(listener *net.UnixListener) {
			control.Serve(listener, answer)
		})
	}
	if err != nil {
		r.postWarning("cannot open the control socket: " + err.Error())
	}
	return a, 0, nil
}

// beginAttempt makes an attempt that has been launched the current one.
func (r *run) beginAttempt(a *attempt) {
	r.attempt = a
	r.attemptCount = a.number
	r.incidents = incident.NewBuilder(r.host, a.onNodes.Number(), a.launchedAt)
	r.slowdowns.noteAttempt()
	go r.awaitEnd(a)
	var pid int
	if local := a.onNodes.Local(); local != nil {
		pid = local.PID()
	}
	r.appendEvent(record.Event{Kind: record.AttemptStarted, PID: pid, Control: a.controlPath})
	r.log.debug("launched", zap.Int("attempt", a.number), zap.Int("pid", pid))
}

// cancelPendingLaunch notes a signal that ends the run, if a launch is under way.
func (r *run) cancelPendingLaunch(sig syscall.Signal) {
	if r.launching != nil && r.launching.cancelledBy == 0 {
		r.launching.cancelledBy = sig
		r.launching.cancelledAt = r.launching.waited
	}
}

// checkPendingLaunch is called on each tick of a launch. It ends the run if the launch stays blocked.
func (r *run) checkPendingLaunch() {
	pending := r.launching
	pending.waited += tickPeriod
	const format = "the command has not started after %s: a file system that it needs may be hung"
	blocked := fmt.Sprintf(format, report.Duration(pending.waited))
	limits := r.config.Machine
	timeoutApplies := limits.StartupTimeout > 0 && !limits.Observe
	switch {
	case pending.cancelledBy != 0 && pending.waited-pending.cancelledAt >= cancelledLaunchGrace:
		r.warn(blocked)
		r.exitCode = new(128 + int(pending.cancelledBy))
	case timeoutApplies && pending.waited >= max(limits.StartupTimeout, minLaunchTimeout):
		r.launching = nil
		r.failLaunch(pending.number, machine.ExitStalled, blocked+"; giving up")
	case pending.waited == slowLaunch:
		r.warn("warning: " + blocked)
	}
}
