package cluster

// This file makes calls on members: with a deadline, and again after each reconnection.

import (
	"context"
	"errors"
	"time"

	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

// These are the deadlines of the calls. They are long, because a node bounds its own work, and a call ends anyway when
// its node falls silent. They end the wait for a node that goes on reporting its status while a call is stuck there.
const (
	statusTimeout = time.Minute
	lookTimeout   = 5 * time.Minute
	paceTimeout   = time.Minute
	orderTimeout  = time.Minute
	// dismissTimeout is short, because an agent may exit before it has answered.
	dismissTimeout = 2 * time.Second
)

// probeCallTimeout is the deadline of Probe and Collect. A probe is a series of checks that may take --probe-timeout
// each.
func (c Config) probeCallTimeout() time.Duration {
	const maxChecksInSeries = 10
	if c.Node.ProbeTimeout == 0 { // The user has switched the timeout off.
		return 24 * time.Hour
	}
	return 10*time.Minute + maxChecksInSeries*c.Node.ProbeTimeout
}

var errAbsent = errors.New("the node does not answer")

// callMember makes a call on a member. If the connection breaks, callMember waits for the next connection and repeats
// the call. It gives up with errAbsent as soon as the member is not present.
func callMember[Argument, Reply any](
	ctx context.Context, l *Leader, m *member, timeout time.Duration,
	method func(node.Service, context.Context, Argument) (Reply, error), argument Argument,
) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var none Reply
	for {
		l.mu.Lock()
		service := m.service
		unchanged := m.unchanged
		present := m.state.Presence == membership.Present
		l.mu.Unlock()
		if !present {
			return none, errAbsent
		}
		if service != nil {
			callCtx, endCall := context.WithCancel(ctx)
			stopWatching := context.AfterFunc(unchanged, endCall)
			reply, err := method(service, callCtx, argument)
			stopWatching()
			endCall()
			interrupted := errors.Is(err, transport.ErrDisconnected) || errors.Is(err, context.Canceled)
			if !interrupted {
				return reply, err
			}
		}
		select {
		case <-unchanged.Done():
		case <-ctx.Done():
			return none, ctx.Err()
		}
	}
}
