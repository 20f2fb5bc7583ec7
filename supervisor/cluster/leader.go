package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"stepwatch/internal/secret"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/restart/cordon"
	"stepwatch/supervisor/node"
)

// Config says what to run, and with whom.
type Config struct {
	Node node.Config
	Role Role
	// Version must be the same on all nodes. Job names the job in the user's state folder.
	Version, Job string
	// RefuseUnhealthyNode means that the command is not started on a node that is unhealthy.
	RefuseUnhealthyNode bool
	// Flags are handed to inner agents.
	Flags map[string][]string
}

// meetingPlace is the file in which the leader of peers leaves its contact.
func (c Config) meetingPlace() (string, error) {
	state, err := record.StateDir()
	job := c.Job
	if c.Role.Address != "" { // the peers' commands may differ, and with them their names for the job
		job = "peers"
	}
	return filepath.Join(record.JobDir(state, job), "leader-"+cordon.Digest(c.Role.Meeting, os.Getenv("SLURM_JOB_ID"))+".json"), err
}

// Leader is all nodes of a job, for the length of a run. It is safe for concurrent use.
type Leader struct {
	config  Config
	station *NodeService // our own
	srun    *srun        // if that is the command
	self    string       // the path of our binary, or empty if that is unknown
	// agent is set if we lead only ourselves, for want of our leader. offset turns our attempt into its.
	agent  *Agent
	offset int

	gone      chan struct{} // closed by Close
	contact   Contact
	secured   func() *tls.Config
	watching  sync.Once
	listening sync.Once

	mu       sync.Mutex
	changed  sync.Cond
	members  []*member // the first is our own station
	byIndex  map[seat]*member
	attempt  *Attempt
	excluded []string
	refusals map[string]bool
	closed   bool
	cleanups []func()
}

// seat is a place that one agent can hold.
type seat struct {
	step  string
	index int
}

// NewLeader returns a leader that must be checked before its first launch.
func NewLeader(config Config) *Leader {
	var launcher *srun
	if !config.Role.Peers {
		launcher = parseSrun(config.Node.Command)
	}
	self, _ := os.Executable()
	config.Node.OnlyLaunches = launcher != nil && (launcher.takesAgent(self) || launcher.namesStepwatch(self))
	config.Node.SpansNodes = config.Role.Peers && !config.Role.Local
	l := newLeader(config, newStation(config.Node, config.Role.Peers))
	l.srun, l.contact = launcher, Contact{Secret: cmp.Or(os.Getenv(SecretVariable), rand.Text()), Flags: config.Flags}
	l.self = self
	secret.Process().Learn(l.contact.Secret)
	l.secured = sync.OnceValue(func() *tls.Config { return credentials(l.contact.Secret) })
	return l
}

func newLeader(config Config, own *NodeService) *Leader {
	l := &Leader{
		config: config, members: []*member{{Hello: config.hello(), station: own}}, byIndex: map[seat]*member{}, refusals: map[string]bool{},
		gone: make(chan struct{}), station: own,
	}
	l.changed.L = &l.mu
	return l
}

func (l *Leader) peers() bool { return l.config.Role.Peers && l.agent == nil }

func (l *Leader) warn(format string, args ...any) { l.config.Node.Warn(fmt.Errorf(format, args...)) }

// Check checks our own node. Each agent checks its own as it starts, and a fault there ends the attempt.
// The leader of peers does the same with its own, so that they hear of it.
func (l *Leader) Check(ctx context.Context) host.Report {
	if l.agent != nil {
		return host.Report{}
	}
	if health := l.station.check(ctx); !l.peers() || !l.config.RefuseUnhealthyNode {
		return health
	}
	return host.Report{}
}

// all returns the members as they are now.
func (l *Leader) all() []*member {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.members
}

// await returns once a condition holds, which is tested with the lock.
func (l *Leader) await(holds func() bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !holds() && !l.closed {
		l.changed.Wait()
	}
}

// Signal passes on a signal that we have received, and reports whether it means anything to the job.
func (l *Leader) Signal(sig syscall.Signal) bool {
	l.mu.Lock()
	a := l.attempt
	joined := l.members[1:]
	agents := slices.DeleteFunc(slices.Clone(joined), func(m *member) bool { return m.pulse.Remains != nil || m.presence == departed })
	reachable := len(agents) > 0 && a.missing() == 0 && !slices.ContainsFunc(agents, (*member).done)
	l.mu.Unlock()
	// srun answers TERM by killing its tasks at once, so the agents are told in its place.
	bypass := l.srun != nil && sig == syscall.SIGTERM && reachable
	if !bypass && !l.station.signal(sig, false) {
		return false
	}
	if bypass || l.peers() && a != nil {
		a.order(agents, "Signal", (*NodeService).Signal, Request{Signal: sig})
	}
	return true
}

// ReplaceNodes reports whether the next attempt can do without some nodes, and if so leaves them out of it.
func (l *Leader) ReplaceNodes(bad []string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	allocated, _ := number("SLURM_JOB_NUM_NODES")
	agents := l.members[1:]
	if l.srun == nil || len(agents) == 0 ||
		slices.ContainsFunc(agents, func(m *member) bool {
			return m.presence == silent || m.pulse.Remains != nil && len(m.pulse.Remains.Survivors) > 0
		}) {
		return false // a new attempt must not start beside what may be left of the old
	}
	needed := l.srun.nodes()
	if needed == 0 || allocated-len(l.excluded)-len(bad) < needed {
		return false
	}
	l.excluded = append(l.excluded, bad...)
	return true
}

// ReplacedNodes returns the nodes that spares have stood in for.
func (l *Leader) ReplacedNodes() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.excluded
}

// atClose leaves a cleanup to Close, or runs the cleanup now if Close was called while a launch was still
// under way.
func (l *Leader) atClose(cleanup func()) {
	l.mu.Lock()
	closed := l.closed
	l.cleanups = append(l.cleanups, cleanup)
	l.mu.Unlock()
	if closed {
		cleanup()
	}
}

// Close dismisses the peers with the run's exit code, and frees all that belongs to the leader.
func (l *Leader) Close(code int) {
	l.mu.Lock()
	a := l.attempt
	// After a success, a peer that was cut off may still be finishing. That peer carries on alone.
	peers := slices.DeleteFunc(slices.Clone(l.members[1:]), func(m *member) bool { return code == 0 && m.pulse.Remains == nil })
	l.mu.Unlock()
	if l.peers() && a != nil {
		a.tell(peers, "Dismiss", (*NodeService).Dismiss, Request{Code: &Exit{code}})
	}
	l.mu.Lock()
	l.closed = true
	close(l.gone)
	l.forget()
	l.changed.Broadcast()
	cleanups := l.cleanups
	l.mu.Unlock()
	for _, cleanup := range cleanups {
		cleanup()
	}
	if l.agent == nil {
		l.station.close()
	}
}
