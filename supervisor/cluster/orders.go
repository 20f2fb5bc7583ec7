package cluster

// This file delivers orders. Each member gets its orders in sequence and once each. A member that is cut off gets its
// orders when it is back.

import (
	"context"
	"errors"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
)

// order is a call that has no result.
type order func(context.Context, node.Service) error

func launchOrder(call node.Call) order {
	return func(ctx context.Context, service node.Service) error { return service.Launch(ctx, call) }
}

func killOrder(call node.KillCall) order {
	return func(ctx context.Context, service node.Service) error { return service.Kill(ctx, call) }
}

func releaseOrder(call node.Call) order {
	return func(ctx context.Context, service node.Service) error { return service.Release(ctx, call) }
}

func signalOrder(call node.SignalCall) order {
	return func(ctx context.Context, service node.Service) error { return service.Signal(ctx, call) }
}

func dismissOrder(call node.DismissCall) order {
	return func(ctx context.Context, service node.Service) error { return service.Dismiss(ctx, call) }
}

// send queues an order for some members. For each member it returns a channel that is closed when the order is done.
func (l *Leader) send(members []*member, o order) []chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	done := make([]chan struct{}, len(members))
	for i, m := range members {
		previous := m.lastOrder
		done[i] = make(chan struct{})
		m.lastOrder = done[i]
		guard.Go("giving a node an order", func() {
			defer close(done[i])
			if previous != nil {
				<-previous
			}
			l.deliver(m, o)
		})
	}
	return done
}

// sendAndWait queues an order, and waits for a limited time until the members that are present have answered.
func (l *Leader) sendAndWait(members []*member, timeout time.Duration, o order) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for i, done := range l.send(members, o) {
		l.awaitDelivery(ctx, members[i], done)
	}
}

// deliver repeats an order until the member has answered, the member has been dropped, or the leader is closed.
func (l *Leader) deliver(m *member, o order) {
	method := func(service node.Service, ctx context.Context, o order) (struct{}, error) {
		return struct{}{}, o(ctx, service)
	}
	for {
		_, err := callMember(l.ctx, l, m, orderTimeout, method, o)
		unanswered := errors.Is(err, errAbsent) || errors.Is(err, context.DeadlineExceeded)
		if !unanswered || !l.awaitPresence(m) {
			return
		}
	}
}

// awaitPresence waits until the member is present. It returns false if the member has been dropped.
func (l *Leader) awaitPresence(m *member) bool {
	for {
		l.mu.Lock()
		present := m.state.Presence == membership.Present
		dropped := m.dropped
		unchanged := m.unchanged
		l.mu.Unlock()
		if present || dropped {
			return !dropped
		}
		<-unchanged.Done()
	}
}

func (l *Leader) awaitDelivery(ctx context.Context, m *member, done <-chan struct{}) {
	for {
		l.mu.Lock()
		present := m.state.Presence == membership.Present
		unchanged := m.unchanged
		l.mu.Unlock()
		if !present {
			return
		}
		select {
		case <-unchanged.Done():
		case <-done:
			return
		case <-ctx.Done():
			return
		}
	}
}
