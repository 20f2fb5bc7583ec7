package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"stepwatch/probes"
	"stepwatch/record"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

const (
	redialPause = 250 * time.Millisecond
	// unmetPatience is how long a job that is over waits for nodes that have never met.
	unmetPatience = 10 * time.Second
	// restartPatience is how long a peer waits for a silent leader that is likely to restart the job.
	restartPatience = 3 * silenceLimit
)

// Agent serves a leader with its station, and dials it for as long as it has none.
type Agent struct {
	config  Config
	station *NodeService
	hello   Hello
	// These belong to the dialling goroutine. address is the one that has worked.
	contact Contact
	address string
	last    *connection

	mu      sync.Mutex
	conn    net.Conn
	problem error // why the last dial has failed

	// leaderExited is set only on evidence. A refused connection is not enough, since a firewall or a proxy may
	// have refused it.
	met, leaderExited atomic.Bool
	silence           stopwatch
}

// NewAgent returns an agent that has yet to start.
func NewAgent(config Config) *Agent {
	if config.Role.Outer != nil {
		node.BecomeAgent()
	}
	config.Node.SpansNodes = config.Role.Peers && !config.Role.Local
	a := &Agent{config: config, station: newStation(config.Node, true), hello: config.hello()}
	a.hello.Instance = rand.Text()
	a.hello.Process = ownProcess()
	return a
}

// Check checks the node before the first launch.
func (a *Agent) Check(ctx context.Context) probes.Fault { return a.station.check(ctx).Fault() }

// Start launches the command, unless a fault is given, and joins the leader. It does both in the background.
// The agent stays joined until ctx ends.
func (a *Agent) Start(ctx context.Context, fault probes.Fault) {
	number := max(a.hello.Attempt, 1)
	if fault.Found() {
		a.station.recordFailedLaunch(number, machine.ExitCordoned, fault)
	} else {
		a.station.launchOwnCommand(number)
	}
	server := rpc.NewServer()
	_ = server.Register(a.station)
	go func() {
		for pause := redialPause; ctx.Err() == nil; time.Sleep(pause) {
			if conn := a.dial(ctx); conn != nil {
				serve(server, conn)
				pause = 0
			} else {
				pause = min(max(2*pause, redialPause), time.Second)
			}
		}
	}()
}

// serve answers calls until the connection breaks. Unlike ServeConn, it does not wait for calls that are still
// running, because a slow probe would keep the agent from dialling again.
func serve(server *rpc.Server, conn *connection) {
	served := make(chan struct{})
	go func() {
		defer close(served)
		server.ServeConn(conn)
	}()
	select {
	case <-conn.broken:
	case <-served:
	}
}

func (a *Agent) dial(ctx context.Context) *connection {
	contact, err := a.config.findLeader()
	if err != nil { // a leader takes its contact away as it exits
		contact = a.contact
	}
	a.contact = contact
	refused := false
	if slices.Contains(contact.Addresses, a.address) {
		contact.Addresses = []string{a.address}
	}
	for _, address := range contact.Addresses {
		conn, welcome, failure := greet(ctx, address, contact.Secret, a.hello)
		if failure != nil {
			err, refused = failure, address == a.address && errors.Is(failure, syscall.ECONNREFUSED)
			continue
		}
		if welcome.Over {
			a.abandon(welcome.Refusal)
		}
		if welcome.Refusal != "" {
			conn.Close()
			err, refused = errors.New(welcome.Refusal), false
			break
		}
		a.address = address
		a.last = newConnection(conn, welcome.Direct, welcome.Process)
		a.station.noteCall()
		a.mu.Lock()
		defer a.mu.Unlock()
		a.conn = conn
		a.met.Store(true)
		a.leaderExited.Store(false)
		return a.last
	}
	a.leaderExited.Store(a.last != nil && (a.last.otherHasExited() || refused && a.last.closedByOtherKernel()))
	a.mu.Lock()
	defer a.mu.Unlock()
	a.problem = err
	return nil
}

// abandon ends a command that belongs to an attempt which is over.
func (a *Agent) abandon(why string) {
	r := a.station.current()
	if r.pending != nil {
		<-r.pending.finished
		r = a.station.current()
	}
	if r.job != nil && a.config.Node.Restarts {
		a.config.Node.Warn(fmt.Errorf("ending the job on this node: %s", why))
		r.kill(false)
		<-r.ctx.Done()
		_ = a.station.Dismiss(Request{Attempt: r.state.Attempt, Code: &Exit{machine.ExitStalled}}, nil)
	}
}

// Dismissed yields the exit code, or nil for the command's own, once the leader is done with us.
func (a *Agent) Dismissed() <-chan *Exit { return a.station.dismissed }

// Signal passes on a signal that we have received, and reports whether it means anything to the job.
func (a *Agent) Signal(sig syscall.Signal) bool { return a.station.signal(sig, false) }

// Leaderless must be called a few times a second. It says why we are without a leader, if we have been for long.
func (a *Agent) Leaderless() error {
	a.station.mu.Lock()
	called := a.station.called
	r := a.station.run
	over := r.state.Remains != nil
	// A peer that exits cannot take part in the restart that follows a failure.
	awaitsRestart := a.config.Role.Peers && a.config.Node.Restarts && r.endReported && r.state.Cancelled == 0 && r.failed()
	a.station.mu.Unlock()
	silence := a.silence.since(called)
	a.mu.Lock()
	defer a.mu.Unlock()
	if silence > silenceLimit && a.conn != nil { // it may only be the connection that is dead
		go a.conn.Close()
		a.conn = nil
		a.problem = fmt.Errorf("it has not called for %v", silenceLimit)
	}
	limit := silenceLimit
	switch {
	case a.leaderExited.Load():
		limit = rejoinLimit
	case over && !a.met.Load():
		limit = unmetPatience
	case awaitsRestart:
		limit = restartPatience
	}
	if silence <= limit {
		return nil
	}
	return fmt.Errorf("this node has no leader: %w", cmp.Or(a.problem, errors.New("it does not answer")))
}

// Outcome returns the exit code of an attempt that is over, and with which nothing is left to do.
func (a *Agent) Outcome() (code int, over bool) {
	a.station.mu.Lock()
	defer a.station.mu.Unlock()
	r := a.station.run
	if code = machine.ExitStalled; r.state.Exit != nil && !r.killed {
		code = r.state.Exit.Code
	}
	return code, r.state.Remains != nil && !r.state.Fatal.Found()
}

// Launching reports whether the command is still being started.
func (a *Agent) Launching() bool { return a.station.current().pending != nil }

// Alone returns a leader for this node only, which takes over the running attempt and never starts another.
func (a *Agent) Alone() *Leader {
	l := newLeader(a.config, a.station)
	l.agent = a
	return l
}

// Close frees all that belongs to the agent.
func (a *Agent) Close() { a.station.close() }

func (c Config) hello() Hello {
	hello := Hello{
		Version: c.Version, Node: c.Node.Name, Index: c.Role.Index, Size: c.Role.Size,
		Step: os.Getenv("SLURM_STEP_ID") + os.Getenv("PMIX_NAMESPACE"), GPUs: os.Getenv("CUDA_VISIBLE_DEVICES"),
	}
	if c.Role.Outer != nil {
		hello.Attempt = c.Role.Outer.Attempt
	}
	return hello
}

// findLeader reads the meeting place anew each time, since it may still hold an earlier run's leader.
func (c Config) findLeader() (contact Contact, err error) {
	switch secret := os.Getenv(SecretVariable); {
	case c.Role.Outer != nil:
		return *c.Role.Outer, nil
	case secret != "" && c.Role.Address != "":
		return Contact{Addresses: []string{c.Role.Address}, Secret: secret}, nil
	}
	path, err := c.meetingPlace()
	if err == nil {
		err = record.ReadJSON(path, &contact)
	}
	if err != nil {
		return contact, fmt.Errorf("%w; nodes that share no home need --leader and %s", err, SecretVariable)
	}
	return contact, nil
}

// stopwatch measures a silence, less the time for which we were suspended ourselves.
type stopwatch struct {
	began, read time.Time
	elapsed     time.Duration
}

// since must be called at least every machine.MaxGap.
func (w *stopwatch) since(event time.Time) time.Duration {
	now := time.Now()
	if !event.Equal(w.began) || w.read.IsZero() {
		w.began, w.read, w.elapsed = event, now, 0
	}
	w.elapsed, w.read = w.elapsed+min(now.Sub(w.read), machine.MaxGap), now
	return w.elapsed
}
