package cluster

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/node"
)

// Pulse answers when the attempt's state changes, or after a wait. It is for whatever attempt is the station's.
func (s *NodeService) Pulse(request Request, pulse *NodeStatus) error {
	s.noteCall()
	select {
	case <-s.current().changed:
	case <-time.After(request.Wait):
	}
	r := s.current()
	*pulse = s.pulse(r)
	guard.Run("finding the secrets in a pulse", func() { pulse.Secrets = record.SecretsIn(*pulse) })
	s.mu.Lock()
	defer s.mu.Unlock()
	r.endReported = pulse.Remains != nil
	return nil
}

// noteCall records that the leader is there.
func (s *NodeService) noteCall() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.called = time.Now()
}

// Launch begins the station's next attempt, provided that the previous attempt is over. A repeated call changes
// nothing.
func (s *NodeService) Launch(request Request, _ *bool) error {
	r, err := s.at(Request{Attempt: request.Attempt - 1})
	if err != nil {
		_, err = s.at(request)
		return err
	}
	if s.pulse(r).Remains == nil {
		return fmt.Errorf("attempt %d is still running here", request.Attempt-1)
	}
	s.launchOwnCommand(request.Attempt)
	return nil
}

// launchOwnCommand begins an attempt of an agent. It returns at once.
func (s *NodeService) launchOwnCommand(number int) {
	pending := s.launch(number, s.config.Command)
	go func() {
		_, err := pending.wait()
		if err != nil {
			s.config.Warn(err)
		}
	}()
}

func (s *NodeService) look(request Request, summary *Summary) error {
	if s.current().pending != nil {
		summary.Launching = true
	}
	return s.withJob("looking at the job", request, func(r *run) {
		if request.Aside {
			summary.Evidence = r.job.Snapshot(r.ctx)
			return
		}
		*summary = r.looked.answer(request, func() (looked Summary) {
			looked.Evidence, looked.Work = r.job.Look(r.ctx, request.Fresh)
			looked.Whole = true
			return looked
		})
		summary.Pulse = s.pulse(r)
		s.mu.Lock()
		defer s.mu.Unlock()
		r.sample = summary.Evidence
	})
}

// Look samples the node's processes.
func (s *NodeService) Look(request Request, summary *Summary) error {
	var whole Summary
	err := s.look(request, &whole)
	if err != nil {
		return err
	}
	return guarded("summarising a look", func() error {
		if !request.Whole {
			whole.Evidence = s.config.Rules.Essentials(whole.Evidence)
		}
		*summary = pack(whole.Evidence)
		summary.Whole = whole.Whole && request.Whole
		summary.Launching = whole.Launching
		summary.Work = whole.Work
		summary.Pulse = whole.Pulse
		summary.Pulse.Secrets = record.SecretsIn(*summary)
		return nil
	})
}

// Pace asks the node's ranks how far they are.
func (s *NodeService) Pace(request Request, insights *map[int]diagnose.PythonState) error {
	return s.withJob("comparing the ranks' pace", request, func(r *run) { *insights = r.job.Pace(r.ctx) })
}

// Collect runs --collect for the incident's processes, which are all on this node.
func (s *NodeService) Collect(request Request, collected *[]record.Collected) error {
	return s.withJob("running --collect", request, func(r *run) {
		*collected = r.collected.answer(request, func() []record.Collected { return r.job.Collect(r.ctx, *request.Collect) })
	})
}

// Kill ends the node's processes. A pulse tells when they are gone.
func (s *NodeService) Kill(request Request, _ *bool) error {
	s.switching.Lock()
	r, err := s.at(request)
	if err == nil && r.pending != nil {
		s.update(r, func() { r.killed = true })
		time.AfterFunc(launchGrace, func() { s.giveUpLaunch(r, syscall.SIGTERM) })
	}
	s.switching.Unlock()
	return s.withJob("saving the node's stacks", request, func(r *run) {
		s.mu.Lock()
		exited, sample := r.state.Exit != nil, r.sample
		r.killed = r.killed || !exited
		s.mu.Unlock()
		r.kill(request.Leftovers && exited)
		if request.Dir != "" && !request.Leftovers && len(sample.Processes) > 0 {
			name := fmt.Sprintf("attempt-%d-%s-%d.txt", request.Attempt, filepath.Base(s.config.Name), os.Getpid())
			text := report.Stacks(record.Incident{Processes: record.Redacted(sample.Processes)})
			_ = guard.WithTimeout(time.Second, nil, func() error {
				return record.WriteAtomically(filepath.Join(request.Dir, "nodes", name), []byte(text))
			})
		}
	})
}

// Release leaves the node's processes running.
func (s *NodeService) Release(request Request, _ *bool) error {
	return s.withJob("releasing the job", request, func(r *run) { r.job.Release() })
}

// Probe checks the node.
func (s *NodeService) Probe(request Request, health *host.Report) error {
	r, err := s.at(request)
	if err == nil && r.job == nil && r.state.Fatal.Found() {
		*health = s.baseline
	}
	return s.withJob("checking the node", request, func(r *run) {
		*health = r.probed.answer(request, func() host.Report {
			return r.job.Probe(context.Background(), request.Cause, request.Stepped)
		})
	})
}

// Signal passes on a signal that the leader has received. It is for the job, and so for any attempt.
func (s *NodeService) Signal(request Request, _ *bool) error {
	s.mu.Lock()
	repeated := s.signalCalls[request.ID]
	s.signalCalls[request.ID] = true
	s.mu.Unlock()
	if !repeated {
		s.signal(request.Signal, true)
	}
	return nil
}

// signal passes a signal on, unless it has just come the other way, and reports whether it means anything.
func (s *NodeService) signal(sig syscall.Signal, fromLeader bool) bool {
	s.switching.Lock()
	defer s.switching.Unlock()
	route := map[bool]int{true: 1}[fromLeader]
	s.mu.Lock()
	r, echo := s.run, time.Since(s.signals[[2]int{int(sig), 1 - route}]) < echoWindow
	s.signals[[2]int{int(sig), route}] = time.Now()
	s.mu.Unlock()
	var job *node.Attempt
	if r != nil {
		job = r.job
	}
	if !echo && !job.Signal(sig) {
		return false
	}
	if node.Ends(sig) {
		s.cancelled = sig
	}
	if r == nil {
		return true
	}
	if r.pending != nil && !echo {
		r.pending.signals = append(r.pending.signals, sig)
	}
	if r.pending != nil && node.Ends(sig) {
		time.AfterFunc(launchGrace, func() { s.giveUpLaunch(r, sig) })
	}
	s.update(r, func() {
		if node.Ends(sig) {
			r.state.Cancelled = sig
		} else {
			r.state.Notices++
		}
	})
	return true
}

// Dismiss lets the agent exit.
func (s *NodeService) Dismiss(request Request, _ *bool) error {
	_, err := s.at(request)
	if err == nil {
		select {
		case s.dismissed <- request.Code:
		default:
		}
	}
	return err
}
