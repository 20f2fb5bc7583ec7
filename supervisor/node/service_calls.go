package node

// This file has the calls of a LocalService that work on the running job.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/report"
)

// saveStacksTimeout bounds the writing of a node's stacks, since the run directory's file system may hang.
const saveStacksTimeout = time.Second

var errCallPanicked = errors.New("stepwatch has failed to answer")

// callJob does the work of a call on a goroutine, and waits for that work until ctx ends. If the command has not
// started, the reply is zero. If the work panics, the user gets a warning that names the task, and the job runs on.
func callJob[Reply any](
	ctx context.Context, s *LocalService, call Call, task string, work func(*servedAttempt) Reply,
) (Reply, error) {
	var none Reply
	s.mu.Lock()
	attempt, err := s.attemptFor(call)
	started := err == nil && attempt.onNode != nil
	s.mu.Unlock()
	if !started {
		return none, err
	}
	replies := make(chan Reply, 1)
	go func() {
		defer close(replies)
		guard.Run(task, func() { replies <- work(attempt) })
	}()
	select {
	case reply, finished := <-replies:
		if !finished {
			return none, errCallPanicked
		}
		return reply, nil
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// keptReply keeps the reply to the latest call of one kind, for a repetition of that call.
type keptReply[Reply any] struct {
	mu    sync.Mutex
	id    uint64
	reply Reply
}

// once returns the result of work, or the kept reply if the call has come before.
func (k *keptReply[Reply]) once(call Call, work func() Reply) Reply {
	k.mu.Lock()
	defer k.mu.Unlock()
	if call.ID != k.id {
		k.reply = work()
		k.id = call.ID
	}
	return k.reply
}

// Look implements Service.
func (s *LocalService) Look(ctx context.Context, call LookCall) (LookReply, error) {
	launching := s.State().Launching
	reply, err := callJob(ctx, s, call.Call, "looking at the job", func(attempt *servedAttempt) LookReply {
		reply := s.takeSample(attempt, call)
		if call.Reduce {
			reply.Sample = s.config.Rules.Essentials(reply.Sample)
			reply.WholeSample = false
		}
		return reply
	})
	reply.Launching = launching
	return reply, err
}

func (s *LocalService) takeSample(attempt *servedAttempt, call LookCall) LookReply {
	if call.SnapshotOnly {
		return LookReply{Sample: attempt.onNode.Snapshot(attempt.running, call.AskNCCL)}
	}
	reply := attempt.lookReply.once(call.Call, func() LookReply {
		sample, work := attempt.onNode.Look(attempt.running, call.Fresh, call.AskNCCL)
		return LookReply{Sample: sample, WholeSample: true, Work: work}
	})
	reply.Status = s.takeStatus(attempt)
	s.mu.Lock()
	defer s.mu.Unlock()
	attempt.lastSample = reply.Sample
	return reply
}

// Pace implements Service.
func (s *LocalService) Pace(ctx context.Context, call Call) (map[int]diagnose.PythonState, error) {
	ask := func(attempt *servedAttempt) map[int]diagnose.PythonState { return attempt.onNode.Pace(attempt.running) }
	return callJob(ctx, s, call, "comparing the ranks' pace", ask)
}

// Collect implements Service.
func (s *LocalService) Collect(ctx context.Context, call CollectCall) ([]record.Collected, error) {
	return callJob(ctx, s, call.Call, "running --collect", func(attempt *servedAttempt) []record.Collected {
		return attempt.collectReply.once(call.Call, func() []record.Collected {
			return attempt.onNode.Collect(attempt.running, call.Request)
		})
	})
}

// BeginRescue implements Service.
func (s *LocalService) BeginRescue(ctx context.Context, call Call) (RescueOffers, error) {
	begin := func(attempt *servedAttempt) RescueOffers { return attempt.onNode.BeginRescue() }
	return callJob(ctx, s, call, "preparing a rescue", begin)
}

// Rescue implements Service.
func (s *LocalService) Rescue(ctx context.Context, call RescueCall) (RescueReply, error) {
	return callJob(ctx, s, call.Call, "rescuing a checkpoint", func(attempt *servedAttempt) RescueReply {
		return attempt.rescueReply.once(call.Call, func() RescueReply {
			return attempt.onNode.Rescue(attempt.running, call.Request)
		})
	})
}

// SignalToSave implements Service.
func (s *LocalService) SignalToSave(ctx context.Context, call SaveCall) (SaveProgress, error) {
	ask := func(attempt *servedAttempt) SaveProgress { return attempt.onNode.SignalToSave(call.Request) }
	return callJob(ctx, s, call.Call, "asking the job to save", ask)
}

// EndSaving implements Service.
func (s *LocalService) EndSaving(ctx context.Context, call EndSavingCall) error {
	_, err := callJob(ctx, s, call.Call, "ending a rescue", func(attempt *servedAttempt) struct{} {
		attempt.onNode.EndSaving(call.JobGoesOn)
		return struct{}{}
	})
	return err
}

// Probe implements Service. If a fault has kept the command from starting, the reply is the check that found the fault.
func (s *LocalService) Probe(ctx context.Context, call ProbeCall) (host.Report, error) {
	s.mu.Lock()
	attempt, err := s.attemptFor(call.Call)
	keptFromStarting := err == nil && attempt.onNode == nil && attempt.status.FatalFault.Found()
	baseline := s.baseline
	s.mu.Unlock()
	if keptFromStarting {
		return baseline, nil
	}
	return callJob(ctx, s, call.Call, "checking the node", func(attempt *servedAttempt) host.Report {
		return attempt.probeReply.once(call.Call, func() host.Report {
			// The probe outlasts ctx, so that a repeated call finds a whole result.
			return attempt.onNode.Probe(context.WithoutCancel(ctx), call.Cause, call.Stepped)
		})
	})
}

// Kill implements Service.
func (s *LocalService) Kill(ctx context.Context, call KillCall) error {
	s.mu.Lock()
	attempt, err := s.attemptFor(call.Call)
	if err == nil && attempt.launch.pending {
		attempt.killed = true
		s.giveUpLaunchSoon(attempt, syscall.SIGTERM)
	}
	s.mu.Unlock()

	_, err = callJob(ctx, s, call.Call, "saving the node's stacks", func(attempt *servedAttempt) struct{} {
		s.mu.Lock()
		exited := attempt.status.Exit != nil
		attempt.killed = attempt.killed || !exited
		sample := attempt.lastSample
		s.mu.Unlock()
		if call.DumpKernels {
			guard.Go("ending the job", attempt.onNode.DumpAndKill)
		} else {
			killInBackground(attempt.onNode, call.Leftovers && exited)
		}
		if call.RunDir != "" && !call.Leftovers && len(sample.Processes) > 0 {
			s.saveStacks(call, sample)
		}
		return struct{}{}
	})
	return err
}

// saveStacks writes the stacks of all of the node's processes, of which the leader's incident may hold only some.
func (s *LocalService) saveStacks(call KillCall, sample diagnose.Sample) {
	name := fmt.Sprintf("attempt-%d-%s-%d.txt", call.Call.Attempt, filepath.Base(s.config.Name), os.Getpid())
	text := report.Stacks(record.Incident{Processes: record.Redacted(sample.Processes)})
	// The node may not share the leader's file system, so a failure is not worth a warning.
	_ = guard.WithTimeout(saveStacksTimeout, nil, func() error {
		// A container or another node may lack the run directory, and must not be littered with a copy of its path.
		if _, err := os.Stat(call.RunDir); err != nil {
			return err
		}
		return record.WriteAtomically(filepath.Join(call.RunDir, "nodes", name), []byte(text))
	})
}

// Release implements Service.
func (s *LocalService) Release(ctx context.Context, call Call) error {
	_, err := callJob(ctx, s, call, "releasing the job", func(attempt *servedAttempt) struct{} {
		attempt.onNode.Release()
		return struct{}{}
	})
	return err
}

// Dismiss implements Service.
func (s *LocalService) Dismiss(_ context.Context, call DismissCall) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := s.attemptFor(call.Call); err != nil {
		return err
	}
	select {
	case s.dismissed <- call.Exit:
	default: // The agent has been dismissed before.
	}
	return nil
}

// Dismissed yields the Exit of a DismissCall.
func (s *LocalService) Dismissed() <-chan *ExitCode {
	return s.dismissed
}
