package cluster

import (
	"context"
	"errors"
	"net/rpc"
	"slices"
	"sync"
	"time"

	"stepwatch/probes/diagnose"
	"stepwatch/probes/host"
	"stepwatch/supervisor/machine"
)

const (
	// silenceLimit is how long either end may say nothing before it counts as lost, and rejoinLimit how long
	// after closing its connection. By then the keeper of a killed agent has also ended its tree.
	silenceLimit = 15 * time.Second
	rejoinLimit  = 3 * time.Second
	watchPeriod  = 100 * time.Millisecond
)

// presence is whether a member can be asked.
type presence int

const (
	present presence = iota
	// silent is a node that has died, is frozen or is cut off. Its processes may live on.
	silent
	// departed is an agent that has exited, or was killed.
	departed
)

// member is the leader's view of one station. The leader's lock guards all but Hello and station.
type member struct {
	Hello
	station *Station // if it is our own
	client  *rpc.Client

	presence presence
	heard    time.Time
	closed   bool
	silence  stopwatch
	skew     time.Duration // our clock less its

	tenure
}

// tenure is a member's part in one attempt.
type tenure struct {
	pulse   Pulse
	news    []machine.Progressed
	exited  time.Time
	notices int // those that have been passed on
	// For an inner agent: settling ends with its health known, and with its dismissal.
	settling *sync.Once
	health   host.Report
}

// done reports whether there is nothing more to wait for.
func (m *member) done() bool { return m.pulse.Remains != nil || m.presence != present }

var errAbsent = errors.New("the node does not answer")

// call makes a call on a member, again after each reconnection, for as long as the member is present.
func call[Reply any](ctx context.Context, l *Leader, m *member, name string, direct func(*Station, Request, *Reply) error, request Request) (Reply, error) {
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

// each calls f for all members at once.
func each(members []*member, f func(i int, m *member)) {
	var calls sync.WaitGroup
	for i, m := range members {
		calls.Go(func() { f(i, m) })
	}
	calls.Wait()
}

// listen takes a member's pulse for as long as one connection lasts.
func (l *Leader) listen(m *member, client *rpc.Client) {
	for {
		// The leader's work grows with the pulses a second, so a large job's come less often.
		var pulse Pulse
		err := client.Call("Station.Pulse", Request{Wait: min(max(time.Duration(m.Size)*time.Millisecond, 200*time.Millisecond), time.Second)}, &pulse)
		l.mu.Lock()
		if m.client == client {
			m.heard, m.closed = time.Now(), err != nil
		}
		l.mu.Unlock()
		if err != nil {
			return
		}
		l.take(m, pulse)
	}
}

// take enters a pulse. One from another attempt changes nothing.
func (l *Leader) take(m *member, pulse Pulse) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.attempt
	if a == nil || pulse.Attempt != a.number+l.offset {
		return
	}
	if m.pulse.Attempt == 0 && pulse.Last != nil {
		m.news = append(m.news, *pulse.Last)
	}
	m.news = append(m.news, pulse.News...)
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

// watch notices members that have fallen silent or come back.
func (l *Leader) watch() {
	ticker := time.NewTicker(watchPeriod)
	defer ticker.Stop()
	for range ticker.C {
		var lost, found []*member
		l.mu.Lock()
		for _, m := range l.members[1:] {
			was := m.presence
			switch silence := m.silence.since(m.heard); {
			case m.closed && (silence > rejoinLimit || m.settling != nil && m.pulse.Remains != nil):
				m.presence = departed
			case m.closed:
			case silence > silenceLimit:
				m.presence = silent
			default:
				m.presence = present
			}
			if was != silent && m.presence == silent {
				lost = append(lost, m)
			} else if was == silent && m.presence == present {
				found = append(found, m)
			}
		}
		closed := l.closed
		l.changed.Broadcast()
		l.mu.Unlock()
		if closed {
			return
		}
		if len(lost) > 0 {
			l.warn("warning: no word from %s for %v", names(lost), silenceLimit)
		}
		if len(found) > 0 {
			l.warn("in touch with %s again", names(found))
		}
	}
}

// nodesOf returns the sorted names of the members' nodes.
func nodesOf(members []*member) (nodes []string) {
	for _, m := range members {
		nodes = append(nodes, m.Node)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

func names(members []*member) string { return diagnose.Nodes(nodesOf(members)) }
