package cluster

import (
	"context"
	"errors"
	"time"
)

// dismissPatience bounds the wait for the answer to Dismiss, since the agent may exit before it answers.
const dismissPatience = 2 * time.Second

// tell gives some members an order, which is a call that has no result, and waits until those that are
// present have taken the order.
func (a *Attempt) tell(members []*member, name string, direct func(*NodeService, Request, *bool) error, request Request) {
	a.order(members, name, direct, request)()
}

// order queues an order for some members, and returns a function that waits for those that are present.
// Each member gets its orders in sequence. A member that is cut off gets them when it is back.
func (a *Attempt) order(members []*member, name string, direct func(*NodeService, Request, *bool) error, request Request) (wait func()) {
	request = a.request(request)
	delivered := make([]chan struct{}, len(members))
	a.mu.Lock()
	defer a.mu.Unlock()
	for i, m := range members {
		previous := m.lastOrder
		delivered[i] = make(chan struct{})
		m.lastOrder = delivered[i]
		go func() {
			defer close(delivered[i])
			if previous != nil {
				<-previous
			}
			a.deliver(m, name, direct, request)
		}()
	}
	return func() {
		ctx := context.Background()
		if name == "Dismiss" {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, dismissPatience)
			defer cancel()
		}
		for i, m := range members {
			a.awaitDelivery(ctx, m, delivered[i])
		}
	}
}

// deliver retries a call until the member has answered, or the leader has dropped the member.
func (l *Leader) deliver(m *member, name string, direct func(*NodeService, Request, *bool) error, request Request) {
	for {
		_, err := call(context.Background(), l, m, name, direct, request)
		l.mu.Lock()
		forgotten := m.forgotten
		l.mu.Unlock()
		if !errors.Is(err, errAbsent) || forgotten {
			return
		}
		time.Sleep(redialPause)
	}
}

func (l *Leader) awaitDelivery(ctx context.Context, m *member, delivered <-chan struct{}) {
	for {
		l.mu.Lock()
		absent := m.presence != present
		l.mu.Unlock()
		if absent {
			return
		}
		select {
		case <-delivered:
			return
		case <-ctx.Done():
			return
		case <-time.After(watchPeriod):
		}
	}
}
