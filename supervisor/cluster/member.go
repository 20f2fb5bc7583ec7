package cluster

import (
	"context"
	"errors"
	"net/rpc"
	"slices"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/secret"
	"stepwatch/probes/host"
	"stepwatch/supervisor/machine"
)

// member is the leader's view of one station. The leader's lock guards all but Hello and station.
type member struct {
	Hello
	station *NodeService // if it is our own

	presence presence
	joined   time.Time
	heard    time.Time
	silence  stopwatch
	skew     time.Duration // our clock less its
	// lastOrder is closed when all orders so far have been delivered.
	lastOrder chan struct{}
	// forgotten means that the leader has dropped this inner agent from its members.
	forgotten bool

	session
	tenure
}

// session is what belongs to an agent's latest connection.
type session struct {
	conn   *connection
	client *rpc.Client
	// called is when we sent the last call that the agent is known to have received.
	called time.Time
	// disconnected is when the connection ended, or zero while the connection lasts.
	disconnected time.Time
	// closedByRemote means that the connection was closed or reset while the agent still answered.
	closedByRemote bool
	// killed means that the agent is known to have been killed, and its processes with it.
	killed bool
}

// tenure is a member's part in one attempt.
type tenure struct {
	pulse   NodeStatus
	news    []machine.Progressed
	exited  time.Time
	steps   int // the highest Pulse.Steps that we have received
	notices int // those that have been passed on
	// For an inner agent: settling ends with its health known, and with its dismissal.
	settling *sync.Once
	health   host.Report
}

// done reports whether there is nothing more to wait for.
func (m *member) done() bool { return m.pulse.Remains != nil || m.presence != present }

var errAbsent = errors.New("the node does not answer")

// call makes a call on a member, again after each reconnection, for as long as the member is present.
// The station knows a repeated call by Request.ID.
func call[Reply any](ctx context.Context, l *Leader, m *member, name string, direct func(*NodeService, Request, *Reply) error, request Request) (Reply, error) {
	var none Reply
	if m.station != nil {
		err := direct(m.station, request, &none)
		return none, err
	}
	ticker := time.NewTicker(watchPeriod)
	defer ticker.Stop()
	var asked *rpc.Client
	var answered chan error
	for reply := new(Reply); ; {
		l.mu.Lock()
		client, presence := m.client, m.presence
		l.mu.Unlock()
		if presence != present {
			return none, errAbsent
		}
		if client != asked {
			asked, answered, reply = client, make(chan error, 1), new(Reply)
			go func(answered chan<- error, reply *Reply) { answered <- client.Call("Station."+name, request, reply) }(answered, reply)
		}
		select {
		case err := <-answered:
			if _, refused := errors.AsType[rpc.ServerError](err); refused || err == nil {
				return *reply, err
			}
		case <-ticker.C:
		case <-ctx.Done():
			return none, ctx.Err()
		}
	}
}

// each calls f for all members at once. If f panics, only that member's result is lost.
func each(members []*member, f func(i int, m *member)) {
	var calls sync.WaitGroup
	for i, m := range members {
		calls.Go(func() {
			guard.Run("taking a node's answer", func() { f(i, m) })
		})
	}
	calls.Wait()
}

// listen takes a member's pulse for as long as one connection lasts.
func (l *Leader) listen(m *member, client *rpc.Client) {
	for {
		// The leader's work grows with the pulses a second, so a large job's come less often.
		wait := min(max(time.Duration(m.Size)*time.Millisecond, 200*time.Millisecond), time.Second)
		var pulse NodeStatus
		called := time.Now()
		err := client.Call("Station.Pulse", Request{Wait: wait}, &pulse)
		l.mu.Lock()
		switch {
		case m.client != client:
		case err == nil:
			m.heard = time.Now()
			m.called = called
		default:
			m.disconnected = time.Now()
			m.closedByRemote = m.presence == present && m.conn.closedOrReset()
		}
		l.mu.Unlock()
		if err != nil {
			return
		}
		l.take(m, pulse)
	}
}

// take enters a pulse. One from another attempt changes nothing.
func (l *Leader) take(m *member, pulse NodeStatus) {
	secret.Process().Learn(pulse.Secrets...)
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.attempt
	if a == nil || pulse.Attempt != a.number+l.offset {
		return
	}
	// We have missed steps if a pulse was lost, or if the agent has watched its node alone.
	if pulse.Last != nil && pulse.Steps-countSteps(pulse.Events) > m.steps {
		m.news = append(m.news, *pulse.Last)
	}
	m.steps = max(m.steps, pulse.Steps)
	m.news = append(m.news, pulse.Events...)
	if pulse.Time.Before(m.pulse.Time) && m.station == nil || m.pulse.Remains != nil && pulse.Remains == nil || m.pulse.Exit != nil && pulse.Exit == nil {
		return // it was overtaken
	}
	exited, emptied := m.pulse.Exit == nil && pulse.Exit != nil, m.pulse.Remains == nil && pulse.Remains != nil
	if m.pulse = pulse; m.station == nil {
		m.skew = time.Since(pulse.Time)
	}
	if exited {
		m.exited = time.Now()
	}
	if emptied && m.settling != nil && !a.ending {
		go a.settle(m, Request{Stepped: pulse.Last != nil}, pulse.Exit != nil && pulse.Exit.Code != 0 && pulse.Cancelled == 0)
	}
	if exited || emptied {
		l.changed.Broadcast()
	}
}

func countSteps(news []machine.Progressed) (count int) {
	for _, progress := range news {
		if progress.Kind >= machine.ProgressBar {
			count++
		}
	}
	return count
}

// nodesOf returns the sorted names of the members' nodes.
func nodesOf(members []*member) (nodes []string) {
	for _, m := range members {
		nodes = append(nodes, m.Node)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

func names(members []*member) string { return diagnose.FormatNodes(nodesOf(members)) }
