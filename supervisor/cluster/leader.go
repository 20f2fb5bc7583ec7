package cluster

import (
	"context"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

// Leader stands for all nodes of a job, for the length of a run. It is safe for concurrent use.
type Leader struct {
	config   Config
	topology membership.Topology
	command  launcher.Command
	// own is the leader's own node, and ownMember is that node as a member.
	own       *node.LocalService
	ownMember *member
	// startupFault is a fault that Check has found on the node of a leader of peers. The first attempt then fails
	// without starting the command.
	startupFault probes.Fault
	// leaderExited is set in the Leaderless topology. It reports whether the real leader is known to have exited.
	leaderExited func() bool

	// contact gets its addresses within listening.Do, and does not change afterwards.
	contact   Contact
	listening sync.Once
	// limitingHeap calls limitHeapGrowth when the first agent tells how large the job is.
	limitingHeap sync.Once
	// imageLacksShell means that an attempt has found no shell in the image of the job's container.
	imageLacksShell atomic.Bool
	// nextIsCold means that StartNextCold has been called since the last launch.
	nextIsCold atomic.Bool
	// ticking starts the clock of the membership, which a run without agents does not need.
	ticking sync.Once
	// ctx ends when Close has dismissed the peers.
	ctx    context.Context
	cancel context.CancelFunc

	// mu guards the fields below, and all that changes in an Attempt or a member.
	mu sync.Mutex
	// changed is signalled when a condition that await tests may have become true.
	changed    sync.Cond
	membership *membership.Roster
	members    map[membership.ID]*member
	// attempt is the latest attempt, or nil before the first.
	attempt  *Attempt
	cleanups []func()
}

func newLeader(
	config Config, topology membership.Topology, command launcher.Command, binary string, own *node.LocalService,
) *Leader {
	traits := command.Traits()
	l := &Leader{config: config, topology: topology, command: command, own: own}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.changed.L = &l.mu
	l.membership = membership.New(membership.Config{
		Topology:            topology,
		Self:                identityOf(config.hello()),
		Address:             config.Role.Address,
		Binary:              binary,
		StartsTasksTogether: traits.StartsTasksTogether,
		KillsTasksOnTERM:    traits.KillsTasksOnTERM,
		CannotRestartReason: config.Role.CannotRestartReason,
	})
	l.ownMember = newMember(l.membership.Members()[0])
	l.ownMember.service = own
	l.members = map[membership.ID]*member{membership.Own: l.ownMember}
	return l
}

// Check checks the leader's own node. Each agent checks its node as it starts, and a fault there ends the attempt.
// The leader of peers treats a fault of its own node in the same way, so that the peers hear of the fault.
func (l *Leader) Check(ctx context.Context) host.Report {
	if l.topology == membership.Leaderless { // The agent has checked the node.
		return host.Report{}
	}
	health := l.own.Check(ctx)
	if l.topology == membership.Peers && l.config.RefuseUnhealthyNode {
		l.startupFault = health.Fault()
		return host.Report{}
	}
	return health
}

// Launch starts the job. If that fails, Launch returns the exit code for the error too. The caller must have seen the
// result of the previous attempt.
//
// Launch can block on a hung file system. Signal and Close may be called meanwhile, and do not wait. If a signal ends
// the job, Launch returns within two seconds, with an attempt that has exited by that signal.
func (l *Leader) Launch(number int) (*Attempt, int, error) {
	a := &Attempt{leader: l, number: number, numberOnNodes: number, cold: l.nextIsCold.Swap(false)}
	if l.topology == membership.Leaderless {
		a.numberOnNodes = l.own.State().Status.Attempt
	}
	l.locked(func() {
		l.attempt = a
		l.handle(membership.AttemptBegan{Attempt: number})
		for _, m := range l.members {
			m.reports = nodeReports{}
		}
	})

	if exitCode, err := a.start(); err != nil {
		return nil, exitCode, err
	}
	a.local = l.own.State().Job
	guard.Go("following this node", a.followOwnNode)
	return a, 0, nil
}

// Signal passes on a signal that this process has received, and reports whether the signal means anything to the job.
func (l *Leader) Signal(sig syscall.Signal) bool {
	var attempt *Attempt
	var route membership.SignalRoute
	var agents []*member
	l.locked(func() {
		attempt = l.attempt
		route = l.membership.RouteSignal(sig == syscall.SIGTERM)
		agents = l.membersFor(route.Agents)
	})
	if route.OwnCommand && !l.own.ForwardSignal(sig) {
		return false
	}
	if len(agents) > 0 {
		l.send(agents, signalOrder(node.SignalCall{Call: attempt.newCall(), Signal: sig}))
	}
	return true
}

// NodeNames returns the node of each member, the leader included. Members that share a node repeat its name.
func (l *Leader) NodeNames() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var names []string
	for _, m := range l.membership.Members() {
		names = append(names, m.Identity.Node)
	}
	return names
}

// ReplaceNodes leaves bad nodes out of later attempts if spares can replace them, and reports whether it did.
func (l *Leader) ReplaceNodes(bad []string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	enoughNodes := l.command.CanExclude(len(l.membership.ExcludedNodes()) + len(bad))
	effects := l.handle(membership.SparesRequested{BadNodes: bad, EnoughNodes: enoughNodes})
	_, excluded := findEffect[membership.Exclude](effects)
	return excluded
}

// ReplacedNodes returns the nodes that spares have replaced.
func (l *Leader) ReplacedNodes() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.membership.ExcludedNodes()
}

// Close dismisses the peers with the run's exit code, and frees all that belongs to the leader.
func (l *Leader) Close(exitCode int) {
	var attempt *Attempt
	var peers []*member
	l.locked(func() {
		attempt = l.attempt
		peers = l.membersFor(l.membership.ToDismiss(exitCode))
	})
	l.own.PublishHeldError(exitCode)
	if len(peers) > 0 {
		dismissal := node.DismissCall{Call: attempt.newCall(), Exit: &node.ExitCode{Code: exitCode}}
		l.sendAndWait(peers, dismissTimeout, dismissOrder(dismissal))
	}

	var cleanups []func()
	l.locked(func() {
		l.cancel()
		l.handle(membership.Closed{})
		l.changed.Broadcast()
		cleanups = l.cleanups
	})
	for _, cleanup := range cleanups {
		cleanup()
	}
	if l.topology != membership.Leaderless { // Otherwise the node belongs to the agent.
		l.own.Close()
	}
}

// atClose leaves a cleanup to Close. If Close was called while a launch was still under way, the cleanup runs at once.
func (l *Leader) atClose(cleanup func()) {
	l.mu.Lock()
	closed := l.ctx.Err() != nil
	l.cleanups = append(l.cleanups, cleanup)
	l.mu.Unlock()
	if closed {
		cleanup()
	}
}

// await returns once a condition holds or the leader is closed. The condition is tested under l.mu.
func (l *Leader) await(holds func() bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !holds() && l.ctx.Err() == nil {
		l.changed.Wait()
	}
}

// tickPeriod is how often the membership is told the time.
const tickPeriod = 100 * time.Millisecond

// startTicking tells the membership the time from now until the leader is closed.
func (l *Leader) startTicking() {
	l.ticking.Do(func() {
		go func() {
			ticker := time.NewTicker(tickPeriod)
			defer ticker.Stop()
			for {
				select {
				case <-ticker.C:
					guard.Run("following the nodes", func() { l.lockAndHandle(membership.Ticked{}) })
					l.changed.Broadcast()
				case <-l.ctx.Done():
					return
				}
			}
		}()
	})
}
