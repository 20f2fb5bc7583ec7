package node

// This file holds the state of a LocalService. The other service_*.go files launch, signal and answer calls.

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
)

// LocalService is the Service of the node on which this process runs. It lasts for the run, and holds one attempt at
// a time. Its methods beyond Service are for the stepwatch that owns the node. It is safe for concurrent use.
type LocalService struct {
	config Config
	// checkNode and startJob are the methods of a Node. Tests replace them.
	checkNode func(context.Context) host.Report
	startJob  func(number int, command, env []string) (job nodeAttempt, exitCode int, err error)
	// oneOfMany makes the service deal with its command's leftovers by itself, since the leader waits for all nodes.
	oneOfMany bool
	dismissed chan *ExitCode

	// mu guards the fields below, and the fields of each servedAttempt. Nothing blocks under this lock.
	mu       sync.Mutex
	baseline host.Report
	// attempt is the current attempt, or nil before the first launch.
	attempt *servedAttempt
	// cancelledBy is the signal that has told the job to end. No command starts once cancelledBy is set.
	cancelledBy syscall.Signal
	// signalledAt says when each signal last came by each route.
	signalledAt map[signalArrival]time.Time
	// signalCalls has the ID of each Signal call so far.
	signalCalls map[uint64]bool
	// statuses counts the statuses that have been taken.
	statuses uint64
	// changedAfter is the value that statuses had at the last change of state.
	changedAfter uint64
	// changed is closed and replaced at each change of state.
	changed chan struct{}
}

var _ Service = (*LocalService)(nil)

// nodeAttempt is the part of an Attempt that a LocalService uses.
type nodeAttempt interface {
	Poll() ProgressReport
	FatalFault() probes.Fault
	Look(ctx context.Context, fresh, askNCCL bool) (diagnose.Sample, diagnose.Work)
	Snapshot(ctx context.Context, askNCCL bool) diagnose.Sample
	Pace(ctx context.Context) map[int]diagnose.PythonState
	Collect(ctx context.Context, request CollectRequest) []record.Collected
	Probe(ctx context.Context, cause diagnose.Cause, stepped bool) host.Report
	BeginRescue() RescueOffers
	Rescue(ctx context.Context, request RescueRequest) RescueReply
	SignalToSave(request SaveRequest) SaveProgress
	EndSaving(jobGoesOn bool)
	Signal(sig syscall.Signal) bool
	Kill(leftovers bool)
	DumpAndKill()
	Release()
	AwaitExit() (code int, exited bool)
	AwaitResult() AttemptResult
	Close()
}

// servedAttempt is one attempt as a LocalService knows it.
type servedAttempt struct {
	// status holds all of the attempt's Status that outlasts one call.
	status Status
	launch launchState
	// onNode is nil while the command is being launched, and stays nil if the command does not start. Once onNode is
	// set, neither onNode nor running changes.
	onNode nodeAttempt
	// running is a context that ends with the job's last process.
	running context.Context
	// killed means that the attempt was told to end before its command had exited.
	killed bool
	// lastSample is the whole sample of the latest look.
	lastSample diagnose.Sample

	lookReply    keptReply[LookReply]
	collectReply keptReply[[]record.Collected]
	rescueReply  keptReply[RescueReply]
	probeReply   keptReply[host.Report]
}

// NewLocalService returns a service that must be checked before its first launch. oneOfMany means that the node is
// an agent's, or that of a leader of peers.
func NewLocalService(config Config, oneOfMany bool) *LocalService {
	node := New(config)
	return &LocalService{
		config:    config,
		checkNode: node.Check,
		startJob: func(number int, command, env []string) (nodeAttempt, int, error) {
			job, exitCode, err := node.Launch(number, command, env...)
			if err != nil {
				return nil, exitCode, err
			}
			return job, 0, nil
		},
		oneOfMany:   oneOfMany,
		dismissed:   make(chan *ExitCode, 1),
		signalledAt: map[signalArrival]time.Time{},
		signalCalls: map[uint64]bool{},
		changed:     make(chan struct{}),
	}
}

// Check takes the node's baseline, and watches the node's health from then until ctx ends.
func (s *LocalService) Check(ctx context.Context) host.Report {
	var baseline host.Report
	guard.Run("checking the node", func() { baseline = s.checkNode(ctx) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.baseline = baseline
	return baseline
}

// LocalState is what the stepwatch that owns a node knows about the node's current attempt.
type LocalState struct {
	// Status has no progress, and no fatal fault but one that has kept the command from starting.
	Status Status
	// Job is nil unless the command has started.
	Job *Attempt
	// Launching means that the command is still being started.
	Launching bool
	// Killed means that the attempt was told to end before its command had exited.
	Killed bool
}

// State returns the state of the current attempt. Unlike Status, State does not consume the pending progress.
func (s *LocalService) State() LocalState {
	s.mu.Lock()
	defer s.mu.Unlock()
	attempt := s.attempt
	if attempt == nil {
		return LocalState{}
	}
	job, _ := attempt.onNode.(*Attempt)
	return LocalState{Status: attempt.status, Job: job, Launching: attempt.launch.pending, Killed: attempt.killed}
}

// Status implements Service.
func (s *LocalService) Status(ctx context.Context, call StatusCall) (Status, error) {
	s.mu.Lock()
	unchanged := s.changedAfter < call.After
	changed := s.changed
	s.mu.Unlock()
	if unchanged && call.Wait > 0 {
		select {
		case <-changed:
		case <-time.After(call.Wait):
		case <-ctx.Done():
			return Status{}, ctx.Err()
		}
	}
	s.mu.Lock()
	attempt := s.attempt
	s.mu.Unlock()
	if attempt == nil {
		return Status{}, nil
	}
	return s.takeStatus(attempt), nil
}

// takeStatus copies the state before it reads the progress. A status that says that the attempt is over therefore has
// all of the attempt's progress.
func (s *LocalService) takeStatus(attempt *servedAttempt) Status {
	s.mu.Lock()
	s.statuses++
	status := attempt.status
	status.Sequence = s.statuses
	job := attempt.onNode
	s.mu.Unlock()
	status.Time = time.Now()
	if job == nil {
		return status
	}
	status.ProgressUnread = !guard.Run("reading the job's progress", func() {
		status.Progress = job.Poll()
		status.FatalFault = job.FatalFault()
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, progress := range status.Progress.Events {
		if progress.Kind >= machine.ProgressBar {
			attempt.status.EarlierStep = &progress
			attempt.status.Steps++
			status.Steps++
		}
	}
	return status
}

// announceChange wakes the Status calls that are waiting. The caller must hold s.mu.
func (s *LocalService) announceChange() {
	s.changedAfter = s.statuses
	close(s.changed)
	s.changed = make(chan struct{})
}

// attemptFor returns the current attempt if the call is for that attempt. The caller must hold s.mu.
func (s *LocalService) attemptFor(call Call) (*servedAttempt, error) {
	if s.attempt == nil || s.attempt.status.Attempt != call.Attempt {
		return nil, fmt.Errorf("attempt %d is not running here", call.Attempt)
	}
	return s.attempt, nil
}

// Close frees the current attempt. It does not wait for a launch that is under way, and nothing starts afterwards.
func (s *LocalService) Close() {
	s.mu.Lock()
	var job nodeAttempt
	if attempt := s.attempt; attempt != nil {
		job = attempt.onNode
		if attempt.launch.pending {
			s.endWithoutCommand(attempt, exitCodeOfSignal(syscall.SIGKILL), probes.Fault{})
		}
	}
	s.cancelledBy = syscall.SIGKILL
	s.mu.Unlock()
	if job != nil {
		job.Close()
	}
}
