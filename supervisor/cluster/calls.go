package cluster

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/probes/host"
	"stepwatch/report"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/record"
)

// Pulse answers when the attempt's state changes, or after a wait. It is for whatever attempt is the station's.
func (s *Station) Pulse(request Request, pulse *Pulse) error {
	s.mu.Lock()
	s.called = time.Now()
	s.mu.Unlock()
	select {
	case <-s.current().changed:
	case <-time.After(request.Wait):
	}
	*pulse = s.pulse(s.current())
	return nil
}

// Launch begins the attempt after the station's last, once that is over. A repeated call changes nothing.
func (s *Station) Launch(request Request, _ *bool) error {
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
func (s *Station) launchOwnCommand(number int) {
	pending := s.launch(number, s.config.Command)
	go func() {
		_, err := pending.wait()
		if err != nil {
			s.config.Warn(err)
		}
	}()
}

func (s *Station) look(request Request, summary *Summary) error {
	return s.withJob(request, func(r *run) {
		if request.Aside {
			summary.Sample = r.job.Snapshot(r.ctx)
			return
		}
		summary.Sample, summary.Work = r.job.Look(r.ctx, request.Fresh)
		summary.Pulse = s.pulse(r)
		s.mu.Lock()
		defer s.mu.Unlock()
		r.sample = summary.Sample
	})
}

// Look samples the node's processes.
func (s *Station) Look(request Request, summary *Summary) error {
	var whole Summary
	err := s.look(request, &whole)
	*summary = pack(whole.Sample)
	summary.Work, summary.Pulse = whole.Work, whole.Pulse
	return err
}

// Pace asks the node's ranks how far they are.
func (s *Station) Pace(request Request, insights *map[int]diagnose.Insight) error {
	return s.withJob(request, func(r *run) { *insights = r.job.Pace(r.ctx) })
}

// Collect runs --collect for the incident's processes, which are all on this node.
func (s *Station) Collect(request Request, collected *[]record.Collected) error {
	return s.withJob(request, func(r *run) { *collected = r.job.Collect(r.ctx, *request.Incident) })
}

// Kill ends the node's processes. A pulse tells when they are gone.
func (s *Station) Kill(request Request, _ *bool) error {
	s.switching.Lock()
	r, err := s.at(request)
	if err == nil && r.pending != nil {
		s.update(r, func() { r.killed = true })
		time.AfterFunc(launchGrace, func() { s.giveUpLaunch(r, syscall.SIGTERM) })
	}
	s.switching.Unlock()
	return s.withJob(request, func(r *run) {
		s.mu.Lock()
		exited, sample := r.state.Exit != nil, r.sample
		r.killed = r.killed || !exited
		s.mu.Unlock()
		go r.job.Kill(request.Leftovers && exited)
		if request.Dir != "" && !request.Leftovers && len(sample.Processes) > 0 {
			name := fmt.Sprintf("attempt-%d-%s-%d.txt", request.Attempt, filepath.Base(s.config.Name), os.Getpid())
			text := report.Stacks(record.Incident{Processes: sample.Processes})
			_ = probes.Within(time.Second, nil, func() error {
				return record.Replace(filepath.Join(request.Dir, "nodes", name), record.Redact([]byte(text)))
			})
		}
	})
}

// Release leaves the node's processes running.
func (s *Station) Release(request Request, _ *bool) error {
	return s.withJob(request, func(r *run) { r.job.Release() })
}

// Probe checks the node.
func (s *Station) Probe(request Request, health *host.Report) error {
	r, err := s.at(request)
	if err == nil && r.job != nil {
		*health = r.job.Probe(context.Background(), request.Cause, request.Stepped)
	} else if err == nil && r.state.Fatal != "" {
		*health = s.baseline
	}
	return err
}

// Signal passes on a signal that the leader has received. It is for the job, and so for any attempt.
func (s *Station) Signal(request Request, _ *bool) error {
	s.signal(request.Signal, true)
	return nil
}

// signal passes a signal on, unless it has just come the other way, and reports whether it means anything.
func (s *Station) signal(sig syscall.Signal, fromLeader bool) bool {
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
func (s *Station) Dismiss(request Request, _ *bool) error {
	_, err := s.at(request)
	if err == nil {
		select {
		case s.dismissed <- request.Code:
		default:
		}
	}
	return err
}
