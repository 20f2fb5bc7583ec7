package heartbeat

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"stepwatch/launcher"

	"golang.org/x/sys/unix"
)

// maxDeparted bounds the clients that are remembered after they have closed.
const maxDeparted = 1024

// Server is the socket of one attempt.
type Server struct {
	listener     *net.UnixListener
	identify     Identify
	helloTimeout time.Duration
	asking       sync.Mutex      // one question at a time
	ctx          context.Context // ends when the server is closed
	cancel       context.CancelFunc
	peerLimit    int

	mu            sync.Mutex
	closed        bool
	hooked        bool
	history       History
	peers         []*peer
	leftoverPages []*peer
	departed      []Client
	news          map[int]Progress     // by rank
	steps         map[int]int64        // the last step that came in a line, by rank
	lasting       map[int]lastingPhase // the phases of one-shot clients, by rank
	dropped       int
	admitted      int
}

type lastingPhase struct {
	Phase
	serial int // of the peer that has set it
}

// Progress says that some counter of a rank has changed.
type Progress struct {
	Rank int
	// Source is Beats or Optimizer for a real step, with its number in Step. It is Batches for all else.
	Source Counter
	Step   int64
}

// Identify reads a process's environment and its ancestors. It may block.
type Identify func(pid int) (environ []string, ancestors []int)

// Listen serves a socket at path, which must lie in a private folder.
func Listen(path string, identify Identify) (*Server, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, fmt.Errorf("cannot open the heartbeat socket: %w", err)
	}
	s := &Server{
		listener: listener, identify: identify, helloTimeout: helloTimeout,
		news: map[int]Progress{}, steps: map[int]int64{}, lasting: map[int]lastingPhase{},
		history: History{Origins: map[Counter]int64{}},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.peerLimit = peerLimit()
	go s.ServeAlso(listener)
	return s, nil
}

// peerLimit leaves at least half of our descriptors for other uses. A peer takes two.
func peerLimit() int {
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) != nil {
		return maxPeers
	}
	return int(min(files.Cur/4, maxPeers))
}

func (s *Server) admit(conn *net.UnixConn) {
	who := credentials(conn)
	s.mu.Lock()
	defer s.mu.Unlock()
	same := 0
	for _, p := range s.peers {
		if who != nil && p.PID == int(who.Pid) {
			same++
		}
	}
	if s.closed || who == nil || int(who.Uid) != os.Geteuid() || same >= maxPerProcess || len(s.peers) >= s.peerLimit {
		conn.Close()
		s.dropped++
		return
	}
	s.admitted++
	p := &peer{conn: conn, serial: s.admitted, Client: Client{PID: int(who.Pid), Rank: launcher.NoRank}}
	s.peers = append(s.peers, p)
	_ = conn.SetReadDeadline(time.Now().Add(s.helloTimeout))
	go s.serve(p)
}

func credentials(conn *net.UnixConn) (who *unix.Ucred) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { who, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	return who
}

func (s *Server) drop(p *peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.conn.Close()
	s.peers = slices.DeleteFunc(s.peers, func(other *peer) bool { return other == p })
	s.notice(p) // the page outlives its process, so the last count is never lost
	p.awaited = false
	p.answer = nil
	if p.page != nil && (!p.Farewell || p.replaced) && !s.closed {
		s.keepLeftoverPage(p)
	} else {
		p.page.Close()
	}
	// A one-shot client closes its connection while its process lives on.
	stillRuns := p.replaced || p.oneShot && p.Ending == ""
	if p.Farewell && !p.Child && !stillRuns {
		p.Closed = true
		if p.Ending == "" {
			p.Ended = time.Now()
		}
		s.departed = append(s.departed[max(len(s.departed)-maxDeparted+1, 0):], p.Client)
	}
}

// notice turns the changes of a peer's counters into news.
func (s *Server) notice(p *peer) {
	if p.greeted {
		s.readPage(p)
	}
	p.Saving = p.counters[Saves]%2 == 1
	if !p.greeted || p.counters == p.seen {
		return
	}
	news := Progress{Rank: p.Rank, Source: Batches}
	switch {
	case p.counters[Beats] != p.seen[Beats], p.counters[Step] != p.seen[Step]:
		news.Source, news.Step = Beats, p.counters[Step]
	case p.counters[Optimizer] != p.seen[Optimizer]:
		news.Source, news.Step = Optimizer, p.counters[Optimizer]
	}
	if earlier, had := s.news[p.Rank]; !had || news.Source < earlier.Source || news.Source == earlier.Source && news.Step > earlier.Step {
		s.news[p.Rank] = news
	}
	p.seen = p.counters
}

// Poll returns each rank's progress since the last call.
func (s *Server) Poll() (progress []Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range slices.Concat(s.peers, s.leftoverPages) {
		s.notice(p)
	}
	for _, news := range s.news {
		progress = append(progress, news)
	}
	clear(s.news)
	return progress
}

// Clients returns the processes that are connected, and those that promised a farewell and have gone.
// A phase set by a one-shot client shows as a client with no PID.
func (s *Server) Clients() []Client {
	s.mu.Lock()
	defer s.mu.Unlock()
	clients := slices.Clone(s.departed)
	for _, p := range s.peers {
		if p.greeted && !p.oneShot {
			clients = append(clients, p.Client)
		}
	}
	for rank, phase := range s.lasting {
		if phase.Name != "" {
			clients = append(clients, Client{Rank: rank, Phase: phase.Phase})
		}
	}
	return clients
}

// Hooked reports whether any client has watched PyTorch's optimizers.
func (s *Server) Hooked() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hooked
}

// Dropped counts the lines and connections that were thrown away.
func (s *Server) Dropped() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.dropped
}

// Drain waits, until ctx ends, for all that dead clients have sent to be read.
func (s *Server) Drain(ctx context.Context) {
	// Connections are accepted in order, so once one of our own has been served no other is waiting.
	if conn, err := net.Dial("unix", s.listener.Addr().String()); err == nil {
		defer conn.Close()
		deadline, _ := ctx.Deadline()
		_ = conn.SetDeadline(deadline)
		_, _ = conn.Write([]byte("hello " + version + "\n"))
		_ = conn.(*net.UnixConn).CloseWrite()
		_, _ = conn.Read(make([]byte, 1))
	}
	for ctx.Err() == nil {
		s.mu.Lock()
		open := len(s.peers)
		s.mu.Unlock()
		if open == 0 {
			return
		}
		time.Sleep(time.Millisecond)
	}
}

// Close closes the socket and all connections.
func (s *Server) Close() {
	s.listener.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.cancel()
	for _, p := range s.leftoverPages {
		p.page.Close()
	}
	s.leftoverPages = nil
	for _, p := range s.peers {
		p.conn.Close()
	}
}
