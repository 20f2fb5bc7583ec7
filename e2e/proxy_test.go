package e2e

import (
	"net"
	"sync"
	"testing"
)

// networkFault is what a proxy does to the traffic between an agent and its leader.
type networkFault int

const (
	noFault networkFault = iota
	// closed ends all connections with a FIN, and refuses new ones.
	closed
	// reset ends all connections with a reset, and refuses new ones.
	reset
	// answersLost lets the leader's calls through, and drops all that the agent sends.
	answersLost
)

// proxy is a faulty network on loopback.
type proxy struct {
	t               testing.TB
	address, target string

	mu       sync.Mutex
	fault    networkFault
	listener net.Listener
	conns    []*net.TCPConn
}

func newProxy(t testing.TB, target string) *proxy {
	p := &proxy{t: t, address: freeAddress(t), target: target}
	p.set(noFault)
	t.Cleanup(func() { p.set(closed) })
	return p
}

// set changes the fault. Any change but the one to answersLost ends the open connections.
func (p *proxy) set(fault networkFault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = fault
	if fault == answersLost {
		return
	}
	for _, conn := range p.conns {
		if fault == reset {
			_ = conn.SetLinger(0)
		}
		conn.Close()
	}
	p.conns = nil
	switch {
	case fault == noFault && p.listener == nil:
		listener, err := net.Listen("tcp", p.address)
		must(p.t, err)
		p.listener = listener
		go p.accept(listener)
	case fault != noFault && p.listener != nil:
		p.listener.Close()
		p.listener = nil
	}
}

func (p *proxy) accept(listener net.Listener) {
	for {
		agent, err := listener.Accept()
		if err != nil {
			return
		}
		leader, err := net.Dial("tcp", p.target)
		if err != nil {
			agent.Close()
			continue
		}
		p.mu.Lock()
		p.conns = append(p.conns, agent.(*net.TCPConn), leader.(*net.TCPConn))
		if p.listener != listener {
			agent.Close()
		}
		p.mu.Unlock()
		go p.relay(leader, agent, false)
		go p.relay(agent, leader, true)
	}
}

func (p *proxy) relay(from, to net.Conn, fromAgent bool) {
	data := make([]byte, 1<<16)
	for {
		n, err := from.Read(data)
		p.mu.Lock()
		dropped := fromAgent && p.fault == answersLost
		p.mu.Unlock()
		if !dropped {
			_, _ = to.Write(data[:n])
		}
		if err != nil {
			if !dropped {
				to.Close()
			}
			return
		}
	}
}
