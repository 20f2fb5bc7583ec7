package cluster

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
	"stepwatch/supervisor/node"
)

// echoWindow is how far apart one signal may reach a node, from its scheduler and from its leader.
const echoWindow = 5 * time.Second

// Request is the argument of every call. One for another attempt than the station's is refused.
type Request struct {
	Attempt int
	// ID is the same in a call and its repetitions, and differs between calls.
	ID uint64
	// Wait is how long Pulse may wait for a change.
	Wait time.Duration
	// Fresh is for Look, and Aside makes it leave later looks alone.
	Fresh, Aside, Whole bool
	// Leftovers is for Kill, and Dir is the run directory, in which it leaves the node's whole snapshot.
	Leftovers bool
	Dir       string
	// Cause and Stepped are for Probe.
	Cause   diagnose.Cause
	Stepped bool
	Collect *node.CollectRequest
	Signal  syscall.Signal
	Code    *Exit // for Dismiss; nil lets each agent exit as its command has
}

// Exit is an exit code. It is a struct, since gob cannot tell a pointer to 0 from nil.
type Exit struct{ Code int }

// NodeStatus is the state of a station's attempt, with the progress since the last pulse.
type NodeStatus struct {
	Attempt int
	Time    time.Time // by the station's clock
	node.ProgressReport
	// Steps counts the steps in all pulses so far. Last is the newest step before this pulse's, for a leader
	// that has missed a pulse.
	Steps int
	Last  *machine.Progressed
	// Unread means that we have failed to read the progress.
	Unread bool
	Fatal  probes.Fault
	// Cancelled is the signal by which its scheduler has told it to end, and Notices counts USR1 and USR2.
	Cancelled syscall.Signal
	Notices   int
	Exit      *Exit
	Remains   *node.AttemptResult
	// Secrets are the pieces of the reply's text that are secrets on the agent's node. The leader needs the
	// whole text for its diagnosis, and redacts these pieces afterwards.
	Secrets []string
	// LaunchBlocked means that the attempt was given up while its launch hung. The command may yet start.
	LaunchBlocked bool
}

// NodeService is one node's part in a job. Its methods with a Request are the calls that a leader makes,
// through net/rpc or directly.
type NodeService struct {
	node   *node.Node
	config node.Config
	// tends makes it deal with its command's leftovers by itself, as the leader's machine waits for all nodes.
	tends     bool
	dismissed chan *Exit

	// switching is held while one run replaces another, so that no signal is lost during the change. Nothing
	// blocks under this lock. It guards launching, which is the latest launch, and cancelled.
	switching sync.Mutex
	launching *pendingLaunch
	cancelled syscall.Signal

	mu       sync.Mutex
	baseline host.Report
	run      *run
	called   time.Time // when a leader last took our pulse
	signals  map[[2]int]time.Time
	// signalCalls has the ID of each Signal call so far.
	signalCalls map[uint64]bool
}

// run is a station's current attempt. job is nil if its command has not started.
type run struct {
	// pending is set in the run that stands for an attempt while that attempt is being launched.
	pending *pendingLaunch
	job     *node.Attempt
	ctx     context.Context // ends with its processes
	state   NodeStatus
	changed chan struct{}
	killed  bool
	// endReported means that a pulse has told the leader that no process is left.
	endReported bool
	sample      diagnose.Evidence

	looked    lastAnswer[Summary]
	collected lastAnswer[[]record.Collected]
	probed    lastAnswer[host.Report]
}

func newRun(number int) *run {
	return &run{state: NodeStatus{Attempt: number}, changed: make(chan struct{}, 1)}
}

// failed reports whether the command has failed or was killed. It needs the station's lock.
func (r *run) failed() bool { return r.killed || r.state.Exit != nil && r.state.Exit.Code != 0 }

func newStation(config node.Config, tends bool) *NodeService {
	return &NodeService{
		node: node.New(config), config: config, tends: tends, dismissed: make(chan *Exit, 1),
		signals: map[[2]int]time.Time{}, signalCalls: map[uint64]bool{},
	}
}

func (s *NodeService) check(ctx context.Context) host.Report {
	var baseline host.Report
	guard.Run("checking the node", func() { baseline = s.node.Check(ctx) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.baseline = baseline
	return baseline
}

func (s *NodeService) update(r *run, change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (s *NodeService) current() *run {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.run
}

// at returns the run that a request is for.
func (s *NodeService) at(request Request) (*run, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.run == nil || s.run.state.Attempt != request.Attempt {
		return nil, fmt.Errorf("attempt %d is not running here", request.Attempt)
	}
	return s.run, nil
}

// withJob calls f, unless the request is stale or the command has not started. task names f in a warning.
func (s *NodeService) withJob(task string, request Request, f func(*run)) error {
	r, err := s.at(request)
	if err != nil || r.job == nil {
		return err
	}
	return guarded(task, func() error {
		f(r)
		return nil
	})
}

func (s *NodeService) pulse(r *run) NodeStatus {
	s.mu.Lock()
	pulse := r.state // first, so that the progress is complete if this says that it is over
	s.mu.Unlock()
	pulse.Time = time.Now()
	if r.job == nil {
		return pulse
	}
	pulse.Unread = !guard.Run("reading the job's progress", func() {
		pulse.ProgressReport = r.job.Poll()
		pulse.Fatal = r.job.Fatal()
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, news := range pulse.Events {
		if news.Kind >= machine.ProgressBar {
			r.state.Last = &news
			r.state.Steps++
			pulse.Steps++
		}
	}
	return pulse
}
