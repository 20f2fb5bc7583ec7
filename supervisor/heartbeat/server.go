package heartbeat

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"
)

// drainPollInterval is the time between Drain's checks for clients that are still being read.
const drainPollInterval = time.Millisecond

// Server serves the heartbeat socket of one attempt. Its methods are safe for concurrent use.
type Server struct {
	listener     *net.UnixListener
	identify     IdentifyFunc
	helloTimeout time.Duration
	clientLimit  int
	// ctx ends when the Server is closed.
	ctx    context.Context
	cancel context.CancelFunc
	// askMu lets Ask put only one question at a time.
	askMu sync.Mutex

	// mu guards the fields below, and every clientState.
	mu     sync.Mutex
	closed bool
	// clients holds the clients that have not ended, in the order in which they were accepted.
	clients []*clientState
	// orphanedPages holds clients that have ended, but on whose pages another process may still count.
	orphanedPages []*clientState
	// closedClients holds the latest clients that had promised to report their exit, and have ended.
	closedClients []Client
	// progressByRank holds the progress that Poll has not yet returned.
	progressByRank map[int]Progress
	// lastStepByRank holds the number in each rank's last "step" line, from whichever connection.
	lastStepByRank map[int]int64
	// oneShotPhaseByRank holds the phases that one-shot clients have set, which outlive those clients.
	oneShotPhaseByRank map[int]oneShotPhase
	history            History
	// hooked means that some client has sent "hooked".
	hooked bool
	// acceptedCount counts the connections that were accepted.
	acceptedCount int
	// droppedCount counts the lines and the connections that were thrown away.
	droppedCount int
}

// Identity is what /proc tells of a client's process. Client explains the fields.
type Identity struct {
	Environ, Args []string
	Ancestors     []int
	InnerPID      int
}

// IdentifyFunc reads the Identity of a process. It may block.
type IdentifyFunc func(pid int) Identity

// Listen serves a socket at path, which must lie in a private folder. The Server calls identify for each new client.
func Listen(path string, identify IdentifyFunc) (*Server, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, fmt.Errorf("cannot open the heartbeat socket: %w", err)
	}
	s := &Server{
		listener:           listener,
		identify:           identify,
		helloTimeout:       helloTimeout,
		clientLimit:        clientLimit(),
		progressByRank:     map[int]Progress{},
		lastStepByRank:     map[int]int64{},
		oneShotPhaseByRank: map[int]oneShotPhase{},
		history:            History{Origins: map[Counter]int64{}},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	go s.ServeAlso(listener)
	return s, nil
}

// Clients returns first the closed clients that had promised to report their exit, and then the open clients.
// One-shot clients are left out, but a phase that one of them has set appears as a Client whose PID is 0.
func (s *Server) Clients() []Client {
	s.mu.Lock()
	defer s.mu.Unlock()
	clients := slices.Clone(s.closedClients)
	for _, c := range s.clients {
		if c.saidHello && !c.oneShot {
			clients = append(clients, c.info)
		}
	}
	for rank, current := range s.oneShotPhaseByRank {
		if current.phase.Name != "" {
			clients = append(clients, Client{Rank: rank, Phase: current.phase})
		}
	}
	return clients
}

// Refresh reads the page of the Python client with this pid without waiting for the next Poll, and returns the client.
func (s *Server) Refresh(pid int) (client Client, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Backward(s.clients) {
		if c.info.PID == pid && c.answersOnPage {
			s.pollClient(c)
			return c.info, true
		}
	}
	for _, closed := range slices.Backward(s.closedClients) {
		if closed.PID == pid {
			return closed, true
		}
	}
	return Client{}, false
}

// HookWatchesOptimizers reports whether the hook has watched PyTorch's optimizers in any client.
func (s *Server) HookWatchesOptimizers() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hooked
}

// Dropped counts the lines and the connections that were thrown away because they broke the protocol or a limit.
func (s *Server) Dropped() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.droppedCount
}

// Drain is called after the job's processes have exited. It returns when all that those processes have sent has been
// read, or when ctx ends.
func (s *Server) Drain(ctx context.Context) {
	s.awaitEmptyBacklog(ctx)
	for ctx.Err() == nil && s.hasOpenClients() {
		time.Sleep(drainPollInterval)
	}
}

// awaitEmptyBacklog returns once every connection that is waiting has been accepted. Connections are accepted in
// order, so the Server connects to itself and waits until that connection has been served.
func (s *Server) awaitEmptyBacklog(ctx context.Context) {
	conn, err := net.Dial("unix", s.listener.Addr().String())
	if err != nil {
		return
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline)
	_, _ = conn.Write([]byte("hello " + protocolVersion + "\n"))
	_ = conn.(*net.UnixConn).CloseWrite()
	_, _ = conn.Read(make([]byte, 1))
}

func (s *Server) hasOpenClients() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.clients) > 0
}

// Close closes the socket and all connections.
func (s *Server) Close() {
	s.listener.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.cancel()
	for _, c := range s.orphanedPages {
		c.page.Close()
	}
	s.orphanedPages = nil
	for _, c := range s.clients {
		c.conn.Close()
	}
}
