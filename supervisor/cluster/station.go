package cluster

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/probes/host"
	"stepwatch/report"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/record"
)

// echoWindow is how far apart one signal may reach a node, from its scheduler and from its leader.
const echoWindow = 5 * time.Second

// Request is the argument of every call. One for another attempt than the station's is refused.
type Request struct {
	Attempt int
	// Wait is how long Pulse may wait for a change.
	Wait time.Duration
	// Fresh is for Look, and Aside makes it leave later looks alone.
	Fresh, Aside bool
	// Leftovers is for Kill, and Dir is the run directory, in which it leaves the node's whole snapshot.
	Leftovers bool
	Dir       string
	// Cause and Stepped are for Probe.
	Cause    diagnose.Cause
	Stepped  bool
	Incident *record.Incident // for Collect
	Signal   syscall.Signal
	Code     *Exit // for Dismiss; nil lets each agent exit as its command has
}

// Exit is an exit code. It is a struct, since gob cannot tell a pointer to 0 from nil.
type Exit struct{ Code int }

// Pulse is the state of a station's attempt, with the progress since the last pulse.
type Pulse struct {
	Attempt int
	Time    time.Time // by the station's clock
	node.Progress
	// Last is the newest step, for a listener who has only just come.
	Last  *machine.Progressed
	Fatal string
	// Cancelled is the signal by which its scheduler has told it to end, and Notices counts USR1 and USR2.
	Cancelled syscall.Signal
	Notices   int
	Exit      *Exit
	Remains   *node.Remains
}

// Station is one node's part in a job. Its methods with a Request are the calls that a leader makes,
// through net/rpc or directly.
type Station struct {
	node   *node.Node
	config node.Config
	// tends makes it deal with its command's leftovers by itself, as the leader's machine waits for all nodes.
	tends     bool
	dismissed chan *Exit

	mu       sync.Mutex
	baseline host.Report
	run      *run
	called   time.Time // when a leader last took our pulse
	signals  map[[2]int]time.Time
}

// run is a station's current attempt. job is nil if its command never started.
type run struct {
	job     *node.Attempt
	ctx     context.Context // ends with its processes
	state   Pulse
	changed chan struct{}
	killed  bool
	sample  node.Sample
}

func newStation(config node.Config, tends bool) *Station {
	return &Station{node: node.New(config), config: config, tends: tends, dismissed: make(chan *Exit, 1), signals: map[[2]int]time.Time{}}
}

func (s *Station) check(ctx context.Context) host.Report {
	baseline := s.node.Check(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.baseline = baseline
	return baseline
}

// launch starts an attempt. One that cannot start is over at once, with its exit code.
func (s *Station) launch(number int, command []string, env ...string) (code int, err error) {
	s.close()
	job, code, err := s.node.Launch(number, command, env...)
	if err != nil {
		s.stillborn(number, code, "")
		return code, err
	}
	ctx, end := context.WithCancel(context.Background())
	r := &run{job: job, ctx: ctx, state: Pulse{Attempt: number}, changed: make(chan struct{}, 1)}
	s.update(r, func() { s.run = r })
	go func() {
		if code, exited := job.AwaitExit(); exited {
			var signalled bool
			s.update(r, func() { r.state.Exit, signalled = &Exit{code}, r.state.Cancelled != 0 || r.state.Notices > 0 })
			if s.tends && !s.config.Restarts {
				job.Release()
			} else if s.tends && !signalled { // or they may be saving
				go job.Kill(true)
			}
		}
		remains := job.AwaitEmpty()
		end()
		s.update(r, func() { r.state.Remains = &remains })
	}()
	return 0, nil
}

func (s *Station) stillborn(number, code int, fault string) {
	d := diagnose.Exit(diagnose.Evidence{Fault: fault}, diagnose.Status(code, 0))
	r := &run{state: Pulse{Attempt: number, Fatal: fault, Exit: &Exit{code}, Remains: &node.Remains{Diagnosis: d}}, changed: make(chan struct{}, 1)}
	s.update(r, func() { s.run = r })
}

func (s *Station) update(r *run, change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (s *Station) current() *run {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.run
}

func (s *Station) close() {
	if r := s.current(); r != nil && r.job != nil {
		r.job.Close()
	}
}

// at returns the run that a request is for.
func (s *Station) at(request Request) (*run, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.run == nil || s.run.state.Attempt != request.Attempt {
		return nil, fmt.Errorf("attempt %d is not running here", request.Attempt)
	}
	return s.run, nil
}

// withJob calls f, unless the request is stale or the command never started.
func (s *Station) withJob(request Request, f func(*run)) error {
	r, err := s.at(request)
	if err == nil && r.job != nil {
		f(r)
	}
	return err
}

func (s *Station) pulse(r *run) Pulse {
	s.mu.Lock()
	pulse := r.state // first, so that the progress is complete if this says that it is over
	s.mu.Unlock()
	if pulse.Time = time.Now(); r.job == nil {
		return pulse
	}
	pulse.Progress, pulse.Fatal = r.job.Poll(), r.job.Fatal()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, news := range pulse.News {
		if news.Sign >= machine.Bar {
			r.state.Last = &news
		}
	}
	return pulse
}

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

// Launch starts the attempt after the station's last, once that is over.
func (s *Station) Launch(request Request, _ *bool) error {
	r, err := s.at(Request{Attempt: request.Attempt - 1})
	if err != nil {
		_, err = s.at(request) // the call has come twice
		return err
	}
	if s.pulse(r).Remains == nil {
		return fmt.Errorf("attempt %d is still running here", request.Attempt-1)
	}
	if _, err := s.launch(request.Attempt, s.config.Command); err != nil {
		s.config.Warn(err)
	}
	s.update(r, func() {})
	return nil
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

// Signal passes on a signal that the leader has received.
func (s *Station) Signal(request Request, _ *bool) error {
	return s.withJob(request, func(*run) { s.signal(request.Signal, true) })
}

// signal passes a signal on, unless it has just come the other way, and reports whether it means anything.
func (s *Station) signal(sig syscall.Signal, fromLeader bool) bool {
	route := map[bool]int{true: 1}[fromLeader]
	s.mu.Lock()
	r, echo := s.run, time.Since(s.signals[[2]int{int(sig), 1 - route}]) < echoWindow
	s.signals[[2]int{int(sig), route}] = time.Now()
	s.mu.Unlock()
	if r == nil {
		return (*node.Attempt)(nil).Signal(sig)
	}
	if !echo && !r.job.Signal(sig) {
		return false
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
