package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"
)

const (
	connectTimeout = 2 * time.Second
	// The pause between two rounds of dialling doubles from firstRedialPause to maxRedialPause. The longest pause must
	// stay well below the 3 s after which a leader may conclude that a disconnected agent has exited.
	firstRedialPause = 250 * time.Millisecond
	maxRedialPause   = time.Second
	// redialJitter keeps the agents of a large job from dialling all at the same moment.
	redialJitter = 0.2
)

// Endpoint says where a leader listens.
type Endpoint struct {
	// Addresses are tried in order. An address that begins with @ is an abstract Unix socket.
	Addresses []string
	Secret    string
}

// RefusedError is the error of an agent that has reached its leader, and may not join.
type RefusedError struct {
	Reason string
	// AttemptOver is as in Welcome.
	AttemptOver bool
}

func (e *RefusedError) Error() string {
	return e.Reason
}

// Dial connects to one address of a leader, and does the agent's half of the handshake.
func Dial(ctx context.Context, address, secret string, hello Hello) (*Conn, error) {
	network := "tcp"
	if strings.HasPrefix(address, abstractPrefix) {
		network = "unix"
	}
	dialer := net.Dialer{Timeout: connectTimeout}
	raw, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	hello.Process = ownProcess()
	hello.From = raw.LocalAddr().String()
	stream := tls.Client(raw, tlsConfig(secret))
	welcome, err := introduce(stream, hello)
	if err != nil {
		stream.Close()
		return nil, err
	}
	return newConn(stream, welcome.Direct, welcome.Process), nil
}

func introduce(stream net.Conn, hello Hello) (Welcome, error) {
	var welcome Welcome
	_ = stream.SetDeadline(time.Now().Add(handshakeTimeout))
	if err := writeMessage(stream, hello); err != nil {
		return welcome, err
	}
	if err := readMessage(stream, &welcome); err != nil {
		return welcome, err
	}
	if welcome.Refusal != "" {
		return welcome, &RefusedError{Reason: welcome.Refusal, AttemptOver: welcome.AttemptOver}
	}
	return welcome, stream.SetDeadline(time.Time{})
}

// Redialer connects an agent to its leader, as often as the connection breaks. It is not safe for concurrent use.
type Redialer struct {
	Hello Hello
	// FindLeader is called before each round of dialling.
	FindLeader func() (Endpoint, error)
	// OnFailure is called after each round that has failed. leaderExited means that there is evidence of the exit of
	// the leader to which the agent was last connected.
	OnFailure func(err error, leaderExited bool)

	// endpoint is the last one that FindLeader has found.
	endpoint Endpoint
	// lastConn is the latest connection, or nil, and lastAddress is where that connection led.
	lastConn    *Conn
	lastAddress string
}

// Connect dials at once, and then with exponential backoff until the agent is admitted. It fails only if ctx ends.
func (r *Redialer) Connect(ctx context.Context) (*Conn, error) {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(firstRedialPause),
		backoff.WithMultiplier(2),
		backoff.WithMaxInterval(maxRedialPause),
		backoff.WithRandomizationFactor(redialJitter),
		backoff.WithMaxElapsedTime(0), // An agent never gives up.
	)
	return backoff.RetryNotifyWithData(
		func() (*Conn, error) { return r.dialAll(ctx) },
		backoff.WithContext(pauses, ctx),
		func(err error, _ time.Duration) { r.OnFailure(err, r.leaderExited(err)) },
	)
}

// dialAll tries each address of the leader, or only the address that has worked before. It returns the last error.
func (r *Redialer) dialAll(ctx context.Context) (*Conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// A leader removes its contact file as it exits. The old endpoint is dialled then, to learn of that exit.
	endpoint, err := r.FindLeader()
	if err == nil {
		r.endpoint = endpoint
		err = errors.New("the leader has no address")
	}
	for _, address := range r.addresses() {
		var conn *Conn
		conn, err = Dial(ctx, address, r.endpoint.Secret, r.Hello)
		if err == nil {
			r.lastConn = conn
			r.lastAddress = address
			return conn, nil
		}
		if _, refused := errors.AsType[*RefusedError](err); refused {
			break
		}
	}
	return nil, err
}

func (r *Redialer) addresses() []string {
	if r.knowsAddress() {
		return []string{r.lastAddress}
	}
	return r.endpoint.Addresses
}

func (r *Redialer) knowsAddress() bool {
	return slices.Contains(r.endpoint.Addresses, r.lastAddress)
}

// leaderExited reports whether there is evidence of the leader's exit. A closed port alone is none, since a firewall or
// a proxy may have refused the connection.
func (r *Redialer) leaderExited(dialErr error) bool {
	if r.lastConn == nil {
		return false
	}
	portIsClosed := r.knowsAddress() && errors.Is(dialErr, syscall.ECONNREFUSED)
	return r.lastConn.OtherProcessIsGone() || portIsClosed && r.lastConn.ClosedByOtherKernel()
}
