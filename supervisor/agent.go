package supervisor

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/node"
)

// dismissalReplyTime lets the reply to the leader's dismissal get out before the agent exits.
const dismissalReplyTime = 20 * time.Millisecond

// agentRun is the run of a stepwatch that is not the leader of its job. It decides nothing while it has a leader.
type agentRun struct {
	config  Config
	signals <-chan os.Signal
	log     *logger
	agent   *cluster.Agent
	// warnedOfNoLeader means that the user has been told that the leader cannot be reached.
	warnedOfNoLeader bool
	// hasRunOnWarning means that this agent has started the --on-warning command. It may be used on any goroutine.
	hasRunOnWarning atomic.Bool
	// cannotSuperviseAlone is set after a panic in superviseAlone.
	cannotSuperviseAlone bool
}

// runAgent serves a leader until that leader dismisses the agent, or the job has ended without a leader.
func runAgent(config Config, signals <-chan os.Signal, log *logger) (exitCode int) {
	a := &agentRun{config: config, signals: signals, log: log}
	config.Cluster.Node.Warn = a.handleNodeWarning
	a.agent = cluster.NewAgent(config.Cluster)
	defer func() { a.agent.Close(exitCode) }()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	checked := make(chan probes.Fault, 1)
	go func() { checked <- a.agent.Check(ctx) }()
	var ticks <-chan time.Time // This stays nil until the node has been checked.
	for {
		select {
		case fault := <-checked:
			a.start(ctx, fault)
			ticks = time.Tick(tickPeriod)
		case received := <-signals:
			sig := received.(syscall.Signal)
			concernsJob := !mayMeanNewWindowSize(sig) && a.agent.Signal(sig)
			if concernsJob && node.SignalEndsJob(sig) && ticks == nil {
				return 128 + int(sig)
			}
		case exit := <-a.agent.Dismissed():
			time.Sleep(dismissalReplyTime)
			if exit != nil {
				return exit.Code
			}
			code, _ := a.agent.Outcome()
			return code
		case <-ticks:
			if code, over := a.actIfLeaderless(); over {
				return code
			}
		}
	}
}

func (a *agentRun) warn(message string) { a.log.warn(a.config.Cluster.Node.Name + ": " + message) }

func (a *agentRun) start(ctx context.Context, fault probes.Fault) {
	if fault.Found() && !a.config.Cluster.RefuseUnhealthyNode {
		a.warn("warning: " + fault.String() + "; the job starts here all the same")
		fault = probes.Fault{}
	}
	a.agent.Start(ctx, fault)
}

// actIfLeaderless does nothing while the agent has a leader. Otherwise it returns when the job has ended on this
// node, or the leader is back.
func (a *agentRun) actIfLeaderless() (exitCode int, over bool) {
	problem := a.agent.CheckLeader()
	if problem == nil || a.agent.Launching() {
		return 0, false
	}
	if !a.warnedOfNoLeader {
		a.warnedOfNoLeader = true
		a.warn(fmt.Sprintf("warning: %v", problem))
	}
	exitCode, over = a.agent.Outcome()
	if over || a.cannotSuperviseAlone {
		return exitCode, over
	}
	finished := guard.Run("watching this node alone", func() { exitCode, over = a.superviseAlone() })
	a.cannotSuperviseAlone = !finished
	// A leader that has come back meanwhile decides what follows the end of the command.
	return exitCode, over && a.agent.CheckLeader() != nil
}

// superviseAlone runs the leader's loop over this node only. The budget and the metrics stay the real leader's.
func (a *agentRun) superviseAlone() (exitCode int, over bool) {
	config := a.config
	config.BudgetName = ""
	config.RequeueBefore = 0
	config.MetricsAddress = ""
	config.MetricsFile = ""
	r := newRun(config, a.signals, a.log)
	r.leaderIsBack = func() bool { return a.agent.CheckLeader() == nil }
	return r.lead(leader{a.agent.Alone()})
}
