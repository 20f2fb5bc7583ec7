package cluster

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/host"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

var brokenGPU = probes.Fault{Message: "the GPU has fallen off the bus"}

// TestPeersOnUnhealthyNodesEndTogether runs a real leader and a real agent on loopback. Neither starts a command.
func TestPeersOnUnhealthyNodesEndTogether(t *testing.T) {
	t.Setenv(SecretVariable, "the secret of this test's job")
	configOf := func(index int, name, address string) Config {
		return Config{
			Node: node.Config{Name: name, Command: []string{"unused"}, Warn: func(error) {}},
			Role: Role{Index: index, Size: 2, Peers: true, Address: address},
		}
	}
	leader := NewLeader(configOf(0, "pod0", "127.0.0.1:0"))
	leader.startupFault = brokenGPU
	attempt, _, err := leader.Launch(1)
	must(t, err)
	agent := NewAgent(configOf(1, "pod1", leader.contact.Addresses[0]))
	defer agent.Close(0)
	agent.Start(t.Context(), brokenGPU)
	leader.await(func() bool { return len(leader.membership.Agents()) == 1 })

	code, exited := attempt.AwaitExit()
	ending := attempt.AwaitResult().Ending
	if code != machine.ExitCordoned || !exited || len(ending.Nodes) != 2 || !ending.Nodes[1].FatalFault.Found() {
		t.Errorf("the exit code is %d, and the ending %+v", code, ending)
	}
	if fatal := attempt.Poll().FatalFault; fatal.Host != "pod0" {
		t.Errorf("the fatal fault is %+v", fatal)
	}
	if checks := attempt.Probe("", false).Checks; len(checks) != 2 || checks[1].Host != "pod1" {
		t.Errorf("the checks are %+v", checks)
	}
	must(t, agent.CheckLeader())

	leader.Close(42)
	if exit := <-agent.Dismissed(); exit.Code != 42 {
		t.Errorf("the agent is dismissed with %d", exit.Code)
	}
}

// fakePeer stands in for the connection to a peer. Only the calls that the tests make are implemented.
type fakePeer struct {
	node.Service
	// answer runs inside each call, and gives the call's error.
	answer func(context.Context) error

	mu sync.Mutex
	// signals has each Signal call that the peer has received.
	signals []node.SignalCall
	// saveProgress is the answer to SignalToSave.
	saveProgress node.SaveProgress
}

func (p *fakePeer) SignalToSave(ctx context.Context, _ node.SaveCall) (node.SaveProgress, error) {
	p.mu.Lock()
	progress := p.saveProgress
	p.mu.Unlock()
	return progress, p.answer(ctx)
}

func (p *fakePeer) setSaveProgress(progress node.SaveProgress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.saveProgress = progress
}

func (p *fakePeer) Signal(ctx context.Context, call node.SignalCall) error {
	p.mu.Lock()
	p.signals = append(p.signals, call)
	p.mu.Unlock()
	return p.answer(ctx)
}

func (p *fakePeer) Look(ctx context.Context, _ node.LookCall) (node.LookReply, error) {
	return node.LookReply{Work: diagnose.Work{Activity: diagnose.Idle}}, p.answer(ctx)
}

func (p *fakePeer) Probe(ctx context.Context, _ node.ProbeCall) (host.Report, error) {
	return host.Report{}, p.answer(ctx)
}

func answerAtOnce(context.Context) error { return nil }

func answerNever(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// peerFixture is a leader with one fake peer, on synctest's clock. The peer falls silent unless keepAlive runs.
type peerFixture struct {
	leader  *Leader
	attempt *Attempt
	peer    *member
}

func runWithPeer(t *testing.T, test func(*testing.T, peerFixture)) {
	synctest.Test(t, func(t *testing.T) {
		config := Config{Node: node.Config{Name: "pod0", Warn: func(error) {}}, Role: Role{Size: 2, Peers: true}}
		command := launcher.Unchanged([]string{"unused"}, launcher.Host{})
		leader := newLeader(config, membership.Peers, command, "", node.NewLocalService(config.Node, true))
		defer leader.Close(0)
		leader.listening.Do(leader.startTicking) // No socket is opened.
		leader.startupFault = brokenGPU
		attempt, _, err := leader.Launch(1)
		must(t, err)
		peer, _ := leader.admit(transport.Hello{Node: "pod1", Index: 1, Size: 2})
		test(t, peerFixture{leader: leader, attempt: attempt, peer: peer})
	})
}

// connect gives the peer a new connection, on which calls end as answer says.
func (f peerFixture) connect(answer func(context.Context) error) *fakePeer {
	service := &fakePeer{answer: answer}
	f.leader.mu.Lock()
	defer f.leader.mu.Unlock()
	f.peer.service = service
	f.peer.wakeCalls()
	f.leader.handle(membership.Connected{Member: f.peer.state.ID, WelcomedAt: time.Now()})
	return service
}

// keepAlive lets the peer answer the calls for its status until the leader is closed.
func (f peerFixture) keepAlive() {
	for {
		select {
		case now := <-time.After(time.Second):
			f.leader.lockAndHandle(membership.Answered{Member: f.peer.state.ID, CalledAt: now})
		case <-f.leader.ctx.Done():
			return
		}
	}
}

func TestPeerThatWasCutOffGetsItsOrdersInSequence(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		broken := f.connect(func(context.Context) error { return transport.ErrDisconnected })
		f.leader.Signal(syscall.SIGUSR1)
		f.leader.await(func() bool { return f.peer.state.Presence == membership.Silent })
		f.leader.Signal(syscall.SIGUSR2)
		healed := f.connect(answerAtOnce)
		f.leader.await(func() bool { return f.peer.state.Presence == membership.Present })
		synctest.Wait()

		if len(broken.signals) != 1 || len(healed.signals) != 2 {
			t.Fatalf("the connections have carried %v and %v", broken.signals, healed.signals)
		}
		if healed.signals[0] != broken.signals[0] || healed.signals[1].Signal != syscall.SIGUSR2 {
			t.Errorf("after %v, the peer has got %v", broken.signals, healed.signals)
		}
	})
}

func TestLookEndsWhenANodeFallsSilent(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		f.connect(answerNever)
		began := time.Now()
		peer := f.attempt.Look(t.Context(), false).Nodes[1]
		if peer.Absence != diagnose.NodeSilent || time.Since(began) > membership.SilenceTimeout+time.Second {
			t.Errorf("after %v the peer is %+v", time.Since(began), peer)
		}
	})
}

func TestLookThatFailsOnOneNodeCannotEndTheJob(t *testing.T) {
	for name, answer := range map[string]func(context.Context) error{
		"at its deadline": answerNever,
		"with an error":   func(context.Context) error { return errors.New("stepwatch has failed to answer") },
	} {
		t.Run(name, func(t *testing.T) {
			runWithPeer(t, func(t *testing.T, f peerFixture) {
				f.connect(answer)
				go f.keepAlive()
				look := f.attempt.Look(t.Context(), false)
				look.Nodes[0].Work.Activity = diagnose.Idle
				activity := diagnose.NewRules().JudgeLook(look).Work.Activity
				if look.Nodes[1].Answered || look.Nodes[1].Absence != "" || activity != diagnose.ActivityUnknown {
					t.Errorf("the job counts as %v, and the peer is %+v", activity, look.Nodes[1])
				}
			})
		})
	}
}

func TestProbeBlamesANodeThatHasStoppedAnswering(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		f.connect(answerNever)
		checks := f.attempt.Probe(diagnose.NodeLost, true).Checks
		blamed := slices.ContainsFunc(checks, func(finding probes.Finding) bool {
			return finding.Host == "pod1" && finding.Reason == string(diagnose.NodeLost)
		})
		if !blamed {
			t.Errorf("the checks are %+v", checks)
		}
		if reason := f.attempt.AwaitResult().CannotRestartReason; !strings.HasSuffix(reason, "without pod1") {
			t.Errorf("the reason against a restart is %q", reason)
		}
	})
}

func TestLeaderOutlivesAPanicOfItsClock(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		f.leader.locked(func() { f.leader.config.Node.Warn = func(error) { panic("on purpose") } })
		panicsBefore := guard.PanicCount()
		f.connect(answerAtOnce)
		f.leader.await(func() bool { return f.peer.state.Presence == membership.Silent })
		if guard.PanicCount() == panicsBefore {
			t.Error("the warning of the silent peer has not panicked")
		}
	})
}

func TestLeaderOutlivesAPanicOfAnOrder(t *testing.T) {
	runWithPeer(t, func(t *testing.T, f peerFixture) {
		peer := f.connect(func(context.Context) error { panic("on purpose") })
		f.leader.Signal(syscall.SIGUSR1)
		f.leader.Signal(syscall.SIGUSR2)
		synctest.Wait()
		if len(peer.signals) != 2 {
			t.Errorf("the peer has got %v", peer.signals)
		}
	})
}

func TestLeaderlessAgentTakesOverItsAttempt(t *testing.T) {
	agent := NewAgent(Config{Node: node.Config{Command: []string{"unused"}}})
	agent.own.RecordFailedLaunch(3, 1, probes.Fault{})
	alone := agent.Alone()
	defer alone.Close(1)
	attempt, _, err := alone.Launch(1)
	must(t, err)
	code, _ := attempt.AwaitExit()
	reason := attempt.AwaitResult().CannotRestartReason
	if attempt.Number() != 3 || code != 1 || !strings.Contains(reason, "never restarts alone") {
		t.Errorf("attempt %d has exited with %d, and cannot restart because %q", attempt.Number(), code, reason)
	}
}
