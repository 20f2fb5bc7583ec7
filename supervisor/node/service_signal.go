package node

// This file passes each signal to the job of a LocalService once, by however many routes the signal comes.

import (
	"context"
	"syscall"
	"time"
)

// sameSignalWindow is how far apart one signal may reach a node from its scheduler and from its leader.
const sameSignalWindow = 5 * time.Second

// signalArrival is a signal with the route by which it has come.
type signalArrival struct {
	signal     syscall.Signal
	fromLeader bool
}

// Signal implements Service.
func (s *LocalService) Signal(_ context.Context, call SignalCall) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.signalCalls[call.Call.ID] {
		s.signalCalls[call.Call.ID] = true
		s.passSignal(signalArrival{signal: call.Signal, fromLeader: true})
	}
	return nil
}

// ForwardSignal passes on a signal that this process has received, and reports whether the signal means anything to
// the job.
func (s *LocalService) ForwardSignal(sig syscall.Signal) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.passSignal(signalArrival{signal: sig})
}

// passSignal gives a signal to the job, unless the signal has just come by the other route. The caller must hold s.mu,
// so that no signal is lost while one attempt replaces another.
func (s *LocalService) passSignal(arrival signalArrival) bool {
	sig := arrival.signal
	otherRoute := signalArrival{signal: sig, fromLeader: !arrival.fromLeader}
	duplicate := time.Since(s.signalledAt[otherRoute]) < sameSignalWindow
	s.signalledAt[arrival] = time.Now()
	if !duplicate && !s.signalJob(sig) {
		return false
	}
	if SignalEndsJob(sig) {
		s.cancelledBy = sig
	}
	attempt := s.attempt
	if attempt == nil {
		return true
	}
	if attempt.launch.pending && !duplicate {
		attempt.launch.heldSignals = append(attempt.launch.heldSignals, sig)
	}
	if attempt.launch.pending && SignalEndsJob(sig) {
		s.giveUpLaunchSoon(attempt, sig)
	}
	if SignalEndsJob(sig) {
		attempt.status.CancelledBy = sig
	} else {
		attempt.status.Notices++
	}
	s.announceChange()
	return true
}

// signalJob reports whether the signal means anything to the job. The caller must hold s.mu.
func (s *LocalService) signalJob(sig syscall.Signal) bool {
	if s.attempt != nil && s.attempt.onNode != nil {
		return s.attempt.onNode.Signal(sig)
	}
	var betweenAttempts *Attempt
	return betweenAttempts.Signal(sig)
}
