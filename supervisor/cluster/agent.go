package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"syscall"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

// Exit is the exit code with which a leader dismisses an agent.
type Exit = node.ExitCode

// Agent runs the command on one node and answers the leader's calls. It dials the leader for as long as it has no
// connection. An Agent is safe for concurrent use.
type Agent struct {
	config Config
	own    *node.LocalService
	// stopHosting ends the standby, if this agent keeps it.
	stopHosting func()

	// mu guards the fields below.
	mu     sync.Mutex
	leader membership.LeaderWatch
	// conn is the latest connection to the leader, or nil.
	conn *transport.Conn
	// endReportedFor is the latest attempt of whose end a status has told the leader, or 0.
	endReportedFor int
}

// NewAgent returns an agent that has yet to start.
func NewAgent(config Config) *Agent {
	if config.Role.Outer != nil {
		node.BecomeAgent()
	}
	config.Node.SpansNodes = config.Role.hasPeersOnOtherNodes()
	local := config.withStandby(config.standbyKey())
	a := &Agent{config: config, own: node.NewLocalService(local, true), stopHosting: func() {}}
	if config.WarmRestart && config.Role.Peers {
		a.stopHosting = node.HostStandby(local.StandbyAddress)
	}
	return a
}

// Check checks the node before the first launch.
func (a *Agent) Check(ctx context.Context) probes.Fault {
	return a.own.Check(ctx).Fault()
}

// Start launches the command, unless a fault is given, and joins the leader. It does both in the background. The agent
// stays joined until ctx ends.
func (a *Agent) Start(ctx context.Context, fault probes.Fault) {
	hello := a.config.hello()
	hello.Instance = rand.Text()
	number := max(hello.Attempt, 1)
	if fault.Found() {
		a.own.RecordFailedLaunch(number, machine.ExitCordoned, fault)
	} else {
		a.own.StartInBackground(number)
	}
	guard.Go("answering the leader", func() { a.stayJoined(ctx, hello) })
}

func (a *Agent) stayJoined(ctx context.Context, hello transport.Hello) {
	redialer := transport.Redialer{
		Hello:      hello,
		FindLeader: a.config.findLeader,
		OnFailure:  func(err error, leaderExited bool) { a.noteDialFailure(ctx, err, leaderExited) },
	}
	for {
		conn, err := redialer.Connect(ctx)
		if err != nil {
			return
		}
		a.mu.Lock()
		a.conn = conn
		a.leader.Connected(time.Now())
		a.mu.Unlock()
		transport.Serve(ctx, conn, a.own, a.noteStatusSent)
	}
}

// noteDialFailure also ends the command, and dismisses the agent, if the leader has said that the attempt is over.
func (a *Agent) noteDialFailure(ctx context.Context, err error, leaderExited bool) {
	refusal, refused := errors.AsType[*transport.RefusedError](err)
	if refused && refusal.AttemptOver && a.own.Abandon(refusal.Reason) {
		current := node.Call{Attempt: a.own.State().Status.Attempt}
		_ = a.own.Dismiss(ctx, node.DismissCall{Call: current, Exit: &Exit{Code: machine.ExitStalled}})
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.leader.DialFailed(err, leaderExited)
}

func (a *Agent) noteStatusSent(status node.Status) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.leader.Called(time.Now())
	if status.Result != nil {
		a.endReportedFor = status.Attempt
	}
}

// CheckLeader says why the agent is without a leader, if it has been so for too long. Otherwise it returns nil.
// CheckLeader must be called a few times a second, since it also closes a connection that has fallen silent.
func (a *Agent) CheckLeader() error {
	own := a.own.State()
	failed := own.Killed || own.Status.Exit != nil && own.Status.Exit.Code != 0
	mayRestart := a.config.Role.Peers && a.config.Node.Restarts && own.Status.CancelledBy == 0

	a.mu.Lock()
	defer a.mu.Unlock()
	leader := a.leader.Check(time.Now(), membership.AgentJob{
		Finished:      own.Status.Result != nil,
		AwaitsRestart: failed && mayRestart && a.endReportedFor == own.Status.Attempt,
	})
	if leader.Redial {
		go a.conn.Close()
	}
	return leader.Lost
}

func (a *Agent) leaderExited() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.leader.LeaderExited()
}

// Dismissed yields the agent's exit code once the leader is done with the agent. nil stands for the code of Outcome.
func (a *Agent) Dismissed() <-chan *Exit {
	return a.own.Dismissed()
}

// Signal passes on a signal that this process has received, and reports whether the signal means anything to the job.
func (a *Agent) Signal(sig syscall.Signal) bool {
	return a.own.ForwardSignal(sig)
}

// Outcome returns the exit code of the agent's attempt. over is false while the attempt runs. It is also false after a
// fatal fault, which still needs a cordon.
func (a *Agent) Outcome() (code int, over bool) {
	own := a.own.State()
	code = machine.ExitStalled
	if own.Status.Exit != nil && !own.Killed {
		code = own.Status.Exit.Code
	}
	return code, own.Status.Result != nil && !own.Status.FatalFault.Found()
}

// Launching reports whether the command is still being started.
func (a *Agent) Launching() bool {
	return a.own.State().Launching
}

// Close frees all that belongs to the agent.
func (a *Agent) Close(exitCode int) {
	if a.config.Role.Peers { // An inner agent ends with each attempt, and does not know whether another follows.
		a.own.PublishHeldError(exitCode)
	}
	a.own.Close()
	a.stopHosting()
}
