package supervisor

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/report"
	"stepwatch/supervisor/cluster"
	"stepwatch/supervisor/node"
)

// answerPatience lets the answer to a dismissal get out before we exit.
const answerPatience = 20 * time.Millisecond

// follow is the run of an agent. It decides nothing while it has a leader.
func (s *supervisor) follow() int {
	warn := func(message string) { s.log.Warn(report.Plain(s.config.Node.Name + ": " + message)) }
	config := s.config.Config
	config.Node.Warn = func(err error) { warn(err.Error()) }
	agent := cluster.NewAgent(config)
	defer agent.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	checked := make(chan probes.Fault, 1)
	go func() { checked <- agent.Check(ctx) }()
	var ticks <-chan time.Time
	canProtect := true
	for warned := false; ; {
		select {
		case fault := <-checked:
			if fault.Found() && !config.RefuseUnhealthyNode {
				warn("warning: " + fault.String() + "; the job starts here all the same")
				fault = probes.Fault{}
			}
			agent.Start(ctx, fault)
			ticks = time.Tick(tick)
		case received := <-s.signals:
			if sig := received.(syscall.Signal); sig != unix.SIGWINCH && sig != unix.SIGCONT && agent.Signal(sig) && node.Ends(sig) && ticks == nil {
				return 128 + int(sig)
			}
		case exit := <-agent.Dismissed():
			time.Sleep(answerPatience)
			if exit != nil {
				return exit.Code
			}
			code, _ := agent.Outcome()
			return code
		case <-ticks:
			problem := agent.Leaderless()
			if problem == nil || agent.Launching() {
				continue
			}
			if !warned {
				warn(fmt.Sprintf("warning: %v", problem))
			}
			if code, over := agent.Outcome(); over {
				return code
			}
			warned = true
			var code int
			var over bool
			if canProtect {
				canProtect = guard.Run("watching this node alone", func() { code, over = s.protect(agent) })
			}
			// A leader that has come back meanwhile decides what follows the end of the command.
			if over && agent.Leaderless() != nil {
				return code
			}
		}
	}
}

// protect supervises an agent's node by itself, until the job has ended there or the leader is back.
func (s *supervisor) protect(agent *cluster.Agent) (code int, over bool) {
	alone := &supervisor{config: s.config, signals: s.signals, log: s.log, flush: s.flush}
	alone.config.Ledger, alone.config.MetricsAddress, alone.config.MetricsFile = "", "", ""
	alone.relieved = func() bool { return agent.Leaderless() == nil }
	return alone.lead(agent.Alone())
}
