package cluster

import (
	"errors"
	"net"
	"sync"
	"testing"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

// dialOnce lets the peer dial the leader on a real socket, and returns when the leader has given that connection up.
// The leader's end is passed through wrap. The peer answers with service, if it is welcomed.
func (f peerFixture) dialOnce(t *testing.T, wrap func(net.Conn) net.Conn, service node.Service) {
	const secret = "the secret of this test's job"
	listener, addresses, err := transport.ListenOnThisNode()
	must(t, err)
	defer listener.Close()
	var leading sync.WaitGroup
	defer leading.Wait()
	leading.Go(func() {
		if conn, err := listener.Accept(); err == nil {
			guard.Run("following an agent", func() { f.leader.serveAgent(transport.NewAcceptor(secret), wrap(conn)) })
		}
	})
	conn, err := transport.Dial(t.Context(), addresses[0], secret, transport.Hello{Node: "pod1", Index: 1, Size: 2})
	if err == nil {
		transport.Serve(t.Context(), conn, service, func(node.Status) {})
	}
}

func unwrapped(conn net.Conn) net.Conn { return conn }

// wantSilentButNotLost waits until the peer has fallen silent, and checks that its node does not count as unhealthy.
func (f peerFixture) wantSilentButNotLost(t *testing.T) {
	t.Helper()
	f.leader.await(func() bool { return f.peer.state.Presence == membership.Silent })
	f.leader.locked(func() {
		if lost := f.leader.membership.LostNodes(); len(lost) > 0 {
			t.Errorf("the nodes %v count as unhealthy", lost)
		}
	})
}

// panickingPeer is a peer with a bug. Each call panics, because the embedded service is nil.
type panickingPeer struct{ node.Service }

func TestPanicOfAnAgentDoesNotMarkItsNodeLost(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		f.dialOnce(t, unwrapped, panickingPeer{})
		f.wantSilentButNotLost(t)
	})
}

func TestPanicOfTheLeaderDoesNotMarkANodeLost(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		// member.connect calls announceChange, so the leader panics as it takes the connection.
		f.leader.locked(func() {
			announceChange := f.peer.announceChange
			f.peer.announceChange = func() {
				f.peer.announceChange = announceChange
				panic("on purpose")
			}
		})
		f.dialOnce(t, unwrapped, nil)
		f.wantSilentButNotLost(t)
	})
}

// connThatBreaksAtTheWelcome carries the TLS handshake, and fails the write that follows it.
type connThatBreaksAtTheWelcome struct {
	net.Conn
	wrote bool
}

func (c *connThatBreaksAtTheWelcome) Write(data []byte) (int, error) {
	if c.wrote {
		return 0, errors.New("broken pipe")
	}
	c.wrote = true
	return c.Conn.Write(data)
}

func TestFailedWelcomeDoesNotMarkANodeLost(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		panicsBefore := guard.PanicCount()
		f.dialOnce(t, func(conn net.Conn) net.Conn { return &connThatBreaksAtTheWelcome{Conn: conn} }, nil)
		f.wantSilentButNotLost(t)
		if guard.PanicCount() != panicsBefore {
			t.Error("the leader has panicked over a member that has no connection")
		}
	})
}
