package node

// This file follows an attempt of a LocalService from its launch to the end of its last process.

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes"
)

// blockedLaunchGrace is how long a launch may still take after the job has been told to end.
const blockedLaunchGrace = 2 * time.Second

// launchState is the launch of an attempt. A hung file system or exec can block a launch for ever, so signals, kills
// and Close record their request and do not wait.
type launchState struct {
	// pending means that the launch has neither returned nor been given up.
	pending bool
	// done is closed when pending becomes false.
	done chan struct{}
	// heldSignals have come during the launch, and are passed to the command once it has started.
	heldSignals []syscall.Signal
	// err says why the command cannot be started. It does not change once done is closed.
	err error
}

// Start launches a command as a new attempt, with some more variables, and waits for the launch. If the command
// cannot be started, Start returns the exit code for that error too. A launch that a signal has ended is no error: the
// attempt has then exited by that signal.
func (s *LocalService) Start(number int, command, env []string) (exitCode int, err error) {
	s.mu.Lock()
	attempt := s.beginLaunch(number, command, env)
	s.mu.Unlock()
	<-attempt.launch.done
	if attempt.launch.err != nil {
		return attempt.status.Exit.Code, attempt.launch.err
	}
	return 0, nil
}

// StartInBackground launches the node's own command as a new attempt, and returns at once.
func (s *LocalService) StartInBackground(number int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.startOwnCommand(number, nil)
}

// Launch implements Service.
func (s *LocalService) Launch(_ context.Context, call Call) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	previous, err := s.attemptFor(Call{Attempt: call.Attempt - 1})
	if err != nil {
		_, err = s.attemptFor(call) // The call may be a repetition, which is no error.
		return err
	}
	if previous.status.Result == nil {
		return fmt.Errorf("attempt %d is still running here", call.Attempt-1)
	}
	s.startOwnCommand(call.Attempt, LaunchVariables(call.Cold))
	return nil
}

// RecordFailedLaunch begins an attempt that is over at once, because a fault keeps the command from starting.
func (s *LocalService) RecordFailedLaunch(number, exitCode int, fault probes.Fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endWithoutCommand(s.beginAttempt(number), exitCode, fault)
}

// startOwnCommand begins to launch the node's own command, and warns if the launch fails. The caller must hold s.mu.
func (s *LocalService) startOwnCommand(number int, env []string) {
	attempt := s.beginLaunch(number, s.config.Command, env)
	go func() {
		<-attempt.launch.done
		if attempt.launch.err != nil {
			s.config.Warn(attempt.launch.err)
		}
	}()
}

// beginAttempt replaces the current attempt with one whose launch is pending. The caller must hold s.mu.
func (s *LocalService) beginAttempt(number int) *servedAttempt {
	s.attempt = &servedAttempt{
		status: Status{Attempt: number},
		launch: launchState{pending: true, done: make(chan struct{})},
	}
	s.announceChange()
	return s.attempt
}

// beginLaunch begins an attempt, and starts its command in the background. The caller must hold s.mu.
func (s *LocalService) beginLaunch(number int, command, env []string) *servedAttempt {
	var previousJob nodeAttempt
	if s.attempt != nil {
		previousJob = s.attempt.onNode
	}
	attempt := s.beginAttempt(number)
	if s.cancelledBy != 0 {
		s.endWithoutCommand(attempt, exitCodeOfSignal(s.cancelledBy), probes.Fault{})
	}
	go func() {
		if previousJob != nil {
			guard.Run("clearing up after an attempt", previousJob.Close)
		}
		s.startCommand(attempt, number, command, env)
	}()
	return attempt
}

// startCommand does the part of a launch that can block.
func (s *LocalService) startCommand(attempt *servedAttempt, number int, command, env []string) {
	select {
	case <-attempt.launch.done:
		return
	default:
	}
	var job nodeAttempt
	var err error
	exitCode := exitCannotLaunch
	panicked := guard.Catch("launching the job", func() { job, exitCode, err = s.startJob(number, command, env) })
	accepted := s.acceptLaunch(attempt, job, exitCode, errors.Join(err, panicked))
	if !accepted && job != nil {
		job.Close() // The job's keeper then ends the command.
	}
}

// acceptLaunch takes the result of a launch. It returns false if the launch has been given up meanwhile.
func (s *LocalService) acceptLaunch(attempt *servedAttempt, job nodeAttempt, exitCode int, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !attempt.launch.pending {
		return false
	}
	if err != nil {
		attempt.launch.err = err
		s.endWithoutCommand(attempt, exitCode, probes.Fault{})
		return true
	}
	running, stopRunning := context.WithCancel(context.Background())
	attempt.onNode = job
	attempt.running = running
	for _, sig := range attempt.launch.heldSignals {
		job.Signal(sig)
	}
	if attempt.killed {
		killInBackground(job, false)
	}
	s.finishLaunch(attempt)
	go s.awaitEnd(attempt, stopRunning)
	return true
}

// giveUpLaunchSoon ends the attempt as if the signal had ended its command, if the launch is still blocked after
// blockedLaunchGrace.
func (s *LocalService) giveUpLaunchSoon(attempt *servedAttempt, sig syscall.Signal) {
	time.AfterFunc(blockedLaunchGrace, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if !attempt.launch.pending {
			return
		}
		s.config.Warn(errors.New("the command has not started: its launch is blocked, perhaps by a hung file system"))
		attempt.status.LaunchBlocked = true
		s.endWithoutCommand(attempt, exitCodeOfSignal(sig), probes.Fault{})
	})
}

// endWithoutCommand ends an attempt whose launch is pending. The caller must hold s.mu.
func (s *LocalService) endWithoutCommand(attempt *servedAttempt, exitCode int, fault probes.Fault) {
	// No command was there to be killed or to take notice of a signal.
	attempt.killed = false
	attempt.status.Notices = 0
	attempt.status.FatalFault = fault
	attempt.status.CancelledBy = s.cancelledBy
	attempt.status.Exit = &ExitCode{Code: exitCode}
	attempt.status.Result = &AttemptResult{Exit: diagnose.ExitWithoutProcesses(exitCode, fault)}
	s.finishLaunch(attempt)
}

// finishLaunch wakes those who wait for the launch. The caller must hold s.mu.
func (s *LocalService) finishLaunch(attempt *servedAttempt) {
	attempt.launch.pending = false
	close(attempt.launch.done)
	s.announceChange()
}

// awaitEnd records the exit of the attempt's command, and then the end of the attempt's last process.
func (s *LocalService) awaitEnd(attempt *servedAttempt, stopRunning context.CancelFunc) {
	exitCode, exited := attempt.onNode.AwaitExit()
	if exited {
		s.recordExit(attempt, exitCode)
	}
	result := AttemptResult{Exit: diagnose.ExitWithoutProcesses(exitCode, probes.Fault{})}
	guard.Run("explaining the job's exit", func() { result = attempt.onNode.AwaitResult() })
	s.mu.Lock()
	defer s.mu.Unlock()
	attempt.status.Result = &result
	stopRunning()
	s.announceChange()
}

// recordExit notes the exit of the command. On a node that is one of many, it also ends or releases the leftovers.
func (s *LocalService) recordExit(attempt *servedAttempt, exitCode int) {
	s.mu.Lock()
	attempt.status.Exit = &ExitCode{Code: exitCode}
	signalled := attempt.status.CancelledBy != 0 || attempt.status.Notices > 0
	s.announceChange()
	s.mu.Unlock()
	switch {
	case !s.oneOfMany:
	case !s.config.Restarts:
		attempt.onNode.Release()
	case !signalled: // After a signal, the remaining processes may be saving.
		killInBackground(attempt.onNode, true)
	}
}

// Abandon ends a command whose attempt has ended without this node, and waits for the end of its processes. It reports
// whether there was such a command. A stepwatch that only observes leaves its command running.
func (s *LocalService) Abandon(reason string) bool {
	s.mu.Lock()
	attempt := s.attempt
	s.mu.Unlock()
	<-attempt.launch.done
	if attempt.onNode == nil || !s.config.Restarts {
		return false
	}
	s.config.Warn(fmt.Errorf("ending the job on this node: %s", reason))
	killInBackground(attempt.onNode, false)
	<-attempt.running.Done()
	return true
}

func killInBackground(job nodeAttempt, leftovers bool) {
	guard.Go("ending the job", func() { job.Kill(leftovers) })
}

// exitCodeOfSignal returns the code by which a shell tells that a signal has ended a command.
func exitCodeOfSignal(sig syscall.Signal) int {
	return 128 + int(sig)
}
