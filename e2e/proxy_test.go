package e2e

import (
	"net"
	"sync"
	"testing"
)

// networkFault is what a proxy does to the traffic between an agent and its leader.
type networkFault int

const (
	// networkIsHealthy passes all traffic on.
	networkIsHealthy networkFault = iota
	// connectionsClosed ends all connections with a FIN, and refuses new ones.
	connectionsClosed
	// connectionsReset ends all connections with a reset, and refuses new ones.
	connectionsReset
	// agentIsMuted lets the leader's calls through, and drops all that the agent sends.
	agentIsMuted
)

// faultyProxy is a TCP proxy on loopback, which stands for the network between an agent and its leader.
type faultyProxy struct {
	t testing.TB
	// address is where the agent connects, and leaderAddress is where the leader listens.
	address, leaderAddress string

	mu       sync.Mutex
	fault    networkFault
	listener net.Listener // listener is nil while the proxy refuses connections.
	conns    []*net.TCPConn
}

func newFaultyProxy(t testing.TB, leaderAddress string) *faultyProxy {
	p := &faultyProxy{t: t, address: freeAddress(t), leaderAddress: leaderAddress}
	p.setFault(networkIsHealthy)
	t.Cleanup(func() { p.setFault(connectionsClosed) })
	return p
}

// setFault changes the fault. Every change ends the open connections, except a change to agentIsMuted.
func (p *faultyProxy) setFault(fault networkFault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = fault
	if fault == agentIsMuted {
		return
	}
	for _, conn := range p.conns {
		if fault == connectionsReset {
			_ = conn.SetLinger(0) // With no time to linger, Close sends a reset.
		}
		conn.Close()
	}
	p.conns = nil
	switch {
	case fault == networkIsHealthy && p.listener == nil:
		listener, err := net.Listen("tcp", p.address)
		must(p.t, err)
		p.listener = listener
		go p.accept(listener)
	case fault != networkIsHealthy && p.listener != nil:
		p.listener.Close()
		p.listener = nil
	}
}

func (p *faultyProxy) accept(listener net.Listener) {
	for {
		agent, err := listener.Accept()
		if err != nil {
			return
		}
		leader, err := net.Dial("tcp", p.leaderAddress)
		if err != nil {
			agent.Close()
			continue
		}
		p.mu.Lock()
		p.conns = append(p.conns, agent.(*net.TCPConn), leader.(*net.TCPConn))
		if p.listener != listener {
			agent.Close() // A fault has begun since this connection was accepted.
		}
		p.mu.Unlock()
		go p.relay(leader, agent, false)
		go p.relay(agent, leader, true)
	}
}

// relay copies one direction of a connection. While the agent is muted, the leader does not even see the agent close.
func (p *faultyProxy) relay(from, to net.Conn, fromAgent bool) {
	data := make([]byte, 1<<16)
	for {
		n, err := from.Read(data)
		p.mu.Lock()
		isMuted := fromAgent && p.fault == agentIsMuted
		p.mu.Unlock()
		if !isMuted {
			_, _ = to.Write(data[:n])
		}
		if err != nil {
			if !isMuted {
				to.Close()
			}
			return
		}
	}
}
