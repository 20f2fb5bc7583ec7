package transport

import (
	"crypto/tls"
	"net"
	"sync"
	"time"
)

// Acceptor does the leader's half of the handshake.
type Acceptor struct {
	// tlsConfig derives the key at the first connection, since most runs have no agent.
	tlsConfig func() *tls.Config
}

// NewAcceptor returns an Acceptor for agents that know the secret.
func NewAcceptor(secret string) *Acceptor {
	return &Acceptor{tlsConfig: sync.OnceValue(func() *tls.Config { return tlsConfig(secret) })}
}

// JoinRequest is an agent that has proved the secret and sent its Hello. The leader must admit or refuse the agent.
type JoinRequest struct {
	Hello  Hello
	stream net.Conn
}

// ReadRequest reads the Hello from a new connection. On an error it closes the connection.
func (a *Acceptor) ReadRequest(raw net.Conn) (*JoinRequest, error) {
	request := &JoinRequest{stream: tls.Server(raw, a.tlsConfig())}
	_ = request.stream.SetDeadline(time.Now().Add(handshakeTimeout))
	if err := readMessage(request.stream, &request.Hello); err != nil {
		request.stream.Close()
		return nil, err
	}
	return request, nil
}

// Admit welcomes the agent, and returns the client for the agent's node.
func (r *JoinRequest) Admit() (*Client, error) {
	welcome := r.newWelcome()
	if err := writeMessage(r.stream, welcome); err != nil {
		r.stream.Close()
		return nil, err
	}
	_ = r.stream.SetDeadline(time.Time{})
	return newClient(newConn(r.stream, welcome.Direct, r.Hello.Process)), nil
}

// Refuse tells the agent why it may not join, and closes the connection.
func (r *JoinRequest) Refuse(reason string, attemptOver bool) {
	welcome := r.newWelcome()
	welcome.Refusal = reason
	welcome.AttemptOver = attemptOver
	_ = writeMessage(r.stream, welcome) // An agent that misses the refusal dials again.
	r.stream.Close()
}

func (r *JoinRequest) newWelcome() Welcome {
	remote := r.stream.RemoteAddr()
	return Welcome{Process: ownProcess(), Direct: remote.Network() == "unix" || remote.String() == r.Hello.From}
}
