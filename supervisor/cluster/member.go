package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

// member holds the leader's connection to one stepwatch, and what that stepwatch has reported. Leader.mu guards all
// fields but dismissal.
type member struct {
	// state belongs to the membership. Its ID and Identity may be read without the lock.
	state *membership.Member
	// service is the node. For an agent it is the same as client, and nil until the agent has been welcomed.
	service node.Service
	// client is an agent's latest connection.
	client *transport.Client
	// unchanged is cancelled and replaced whenever the member's connection or presence changes. Calls that wait then
	// look at both again.
	unchanged      context.Context
	announceChange context.CancelFunc
	// dropped means that the agent is no longer a member.
	dropped bool
	// lastOrder is closed when all orders so far have been delivered. It is nil before the first order.
	lastOrder chan struct{}
	// clockSkew is the leader's time minus the node's time.
	clockSkew time.Duration
	// dismissal runs an inner agent's probe and dismissal once. A kill meanwhile blocks in Do until both are done.
	dismissal sync.Once
	reports   nodeReports
}

func newMember(state *membership.Member) *member {
	m := &member{state: state}
	m.unchanged, m.announceChange = context.WithCancel(context.Background())
	return m
}

func (m *member) isAgent() bool {
	return m.state.ID != membership.Own
}

func (m *member) nodeName() string {
	return m.state.Identity.Node
}

func (m *member) wakeCalls() {
	m.announceChange()
	m.unchanged, m.announceChange = context.WithCancel(context.Background())
}

// connect makes client the agent's connection, and closes the connection before it.
func (m *member) connect(client *transport.Client) {
	m.closeClient()
	m.client = client
	m.service = client
	m.wakeCalls()
}

func (m *member) drop() {
	m.dropped = true
	m.closeClient()
	m.wakeCalls()
}

func (m *member) closeClient() {
	if m.client != nil {
		go m.client.Close()
	}
}

// membersFor finds the members that the membership has named. The caller must hold l.mu.
func (l *Leader) membersFor(states []*membership.Member) []*member {
	members := make([]*member, len(states))
	for i, state := range states {
		members[i] = l.members[state.ID]
	}
	return members
}

// selectMembers returns the members that a method of the membership names.
func (l *Leader) selectMembers(choose func(*membership.Roster) []*membership.Member) []*member {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.membersFor(choose(l.membership))
}

// runsOnlyLauncher reports whether a member is the leader's own node, whose command only starts the inner agents. The
// caller must hold l.mu.
func (l *Leader) runsOnlyLauncher(m *member) bool {
	return !m.isAgent() && l.membership.HasInnerAgents()
}

// allDone reports whether the leader has nothing more to wait for from any of the members. The caller must hold
// Leader.mu.
func allDone(members []*member) bool {
	return !slices.ContainsFunc(members, func(m *member) bool { return !m.state.NothingToAwait() })
}

// forEach calls work for all members at once, and waits. If work panics, only that member's result is lost.
func forEach(members []*member, work func(index int, m *member)) {
	var running sync.WaitGroup
	for index, m := range members {
		running.Go(func() {
			guard.Run("taking a node's answer", func() { work(index, m) })
		})
	}
	running.Wait()
}
