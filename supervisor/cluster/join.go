package cluster

// This file lets agents join the leader, and follows each agent's connection to its end.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

func (l *Leader) listenForInnerAgents() {
	l.listen(l.command.Traits().MaySpanNodes)
}

func (l *Leader) listenForPeers() {
	l.listen(l.config.Role.hasPeersOnOtherNodes())
	l.startTicking() // The leader waits for its peers even if none ever dials.
	if l.config.needsContactFile() {
		guard.Go("telling the peers where the leader is", l.publishContact)
	}
}

// listen lets agents in, and notes the addresses in l.contact. Unless --leader names a port, a port is opened only if
// there may be agents on other nodes.
func (l *Leader) listen(otherNodes bool) {
	acceptor := transport.NewAcceptor(l.contact.Secret)
	serve := func(listener net.Listener, addresses []string, err error) {
		if err != nil {
			l.warnThatNoneCanJoin(err)
			return
		}
		l.contact.Addresses = append(l.contact.Addresses, addresses...)
		l.atClose(func() { listener.Close() })
		go guard.AcceptAll(listener, func(conn net.Conn) {
			guard.Go("following an agent", func() { l.serveAgent(acceptor, conn) })
		})
	}
	address := l.config.Role.Address
	if address == "" {
		serve(transport.ListenOnThisNode())
	}
	if address != "" || otherNodes {
		serve(transport.ListenOnNetwork(address))
	}
}

func (l *Leader) warnThatNoneCanJoin(err error) {
	l.config.Node.Warn(fmt.Errorf("warning: other nodes cannot join: %w", err))
}

// serveAgent does the handshake on a new connection, and follows the agent for as long as that connection lasts.
func (l *Leader) serveAgent(acceptor *transport.Acceptor, conn net.Conn) {
	request, err := acceptor.ReadRequest(conn)
	if err != nil { // A stranger is dropped without a warning, because ports get scanned.
		return
	}
	l.startTicking()
	agent, refusal := l.admit(request.Hello)
	if agent == nil {
		request.Refuse(refusal.Reason, refusal.AttemptOver)
		return
	}
	welcomedAt := time.Now()
	// This default is reported if the welcome fails, or if the code below panics. Without a report, the node would
	// count as silent on an open connection, and be cordoned.
	disconnected := membership.Disconnected{Member: agent.state.ID, ClosedByLeader: true}
	client, err := request.Admit()
	if err != nil {
		l.noteOnConnection(agent, nil, disconnected)
		return
	}
	defer client.Close()
	defer func() { l.noteOnConnection(agent, client, disconnected) }()

	var dropped bool
	l.locked(func() {
		dropped = agent.dropped
		agent.connect(client)
		l.handle(membership.Connected{Member: agent.state.ID, WelcomedAt: welcomedAt})
	})
	if !dropped {
		disconnected = l.followAgent(agent, client)
	}
}

// admit returns the agent's member, or else nil and the refusal.
func (l *Leader) admit(hello transport.Hello) (*member, membership.Refuse) {
	l.mu.Lock()
	defer l.mu.Unlock()
	effects := l.handle(membership.JoinRequested{Agent: identityOf(hello)})
	if admission, admitted := findEffect[membership.Admit](effects); admitted {
		return l.members[admission.Member.ID], membership.Refuse{}
	}
	refusal, _ := findEffect[membership.Refuse](effects)
	return nil, refusal
}

// statusPeriod returns how often an agent is asked for its status. The leader's work grows with the statuses a second,
// so the agents of a large job are asked less often. That delays their steps and their faults by up to one period. It
// cannot cause a stall, since the answer to a look has a status too. An agent reports an exit or a signal at once.
func statusPeriod(agents int) time.Duration {
	return min(max(time.Duration(agents)*3*time.Millisecond, 200*time.Millisecond), 1500*time.Millisecond)
}

// limitHeapGrowth has the garbage collector of a large job's leader run sooner. Most of that leader's heap is the
// state of its connections, and by default the heap would grow to twice that size between collections.
func limitHeapGrowth(agents int) {
	const manyAgents = 64
	if agents >= manyAgents && os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}

// followAgent asks an agent for one status after another until the connection ends, and returns how it has ended.
func (l *Leader) followAgent(agent *member, client *transport.Client) membership.Disconnected {
	l.limitingHeap.Do(func() { limitHeapGrowth(agent.state.Identity.Size) })
	call := node.StatusCall{Wait: statusPeriod(agent.state.Identity.Size)}
	for {
		calledAt := time.Now()
		status, err := askStatus(l.ctx, client, call)
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			// The connection stays open. The agent may be frozen, and how the connection ends is evidence.
		case err != nil:
			// The connection may be intact, as when the agent has answered with an error.
			return membership.Disconnected{
				Member:            agent.state.ID,
				ClosedByLeader:    !client.Conn().Broken(),
				ClosedOrReset:     client.Conn().ClosedOrReset(),
				ClosedByItsKernel: client.Conn().ClosedByOtherKernel(),
			}
		default:
			l.noteOnConnection(agent, client, membership.Answered{Member: agent.state.ID, CalledAt: calledAt})
			l.takeStatus(agent, status)
			call.After = status.Sequence
		}
	}
}

// noteOnConnection gives an event to the membership, if client is the agent's latest connection. A nil client
// matches an agent that has never had one.
func (l *Leader) noteOnConnection(agent *member, client *transport.Client, event membership.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if agent.client == client {
		l.handle(event)
	}
}
