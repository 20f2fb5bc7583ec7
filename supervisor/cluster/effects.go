package cluster

// This file gives events to the membership, and carries out the effects.

import (
	"errors"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/supervisor/membership"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/transport"
)

// handle gives an event to the membership and carries out the effects, without blocking. It returns the effects for
// a caller that waits for an answer. The caller must hold l.mu.
func (l *Leader) handle(event membership.Event) []membership.Effect {
	effects := l.membership.Handle(time.Now(), event)
	for _, effect := range effects {
		l.carryOut(effect)
	}
	return effects
}

func (l *Leader) lockAndHandle(event membership.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handle(event)
}

func (l *Leader) carryOut(effect membership.Effect) {
	switch e := effect.(type) {
	case membership.Warn:
		l.config.Node.Warn(errors.New(e.Message))
	case membership.Admit:
		if l.members[e.Member.ID] == nil {
			l.members[e.Member.ID] = newMember(e.Member)
		}
	case membership.Drop:
		l.members[e.Member].drop()
		delete(l.members, e.Member)
	case membership.SetPresence:
		l.members[e.Member].renewRoute()
	case membership.CheckExit:
		agent := l.members[e.Member]
		go l.checkExit(agent, agent.client.Conn())
	case membership.Dismiss:
		go l.attempt.dismissFinished(l.members[e.Member], e.ProbeFirst)
	}
}

func findEffect[Wanted membership.Effect](effects []membership.Effect) (wanted Wanted, found bool) {
	for _, effect := range effects {
		if wanted, found := effect.(Wanted); found {
			return wanted, true
		}
	}
	return wanted, false
}

// checkExit gathers the evidence that a disconnected agent has exited.
func (l *Leader) checkExit(agent *member, conn *transport.Conn) {
	evidence := membership.ExitChecked{Member: agent.state.ID}
	guard.Run("checking whether an agent has exited", func() {
		evidence.ProcessGone = conn.OtherProcessIsGone()
		if job := l.own.State().Job; job != nil {
			evidence.ReportedKilled = l.command.ReportsKilledTask(job.Output(), agent.state.Identity.Index)
		}
	})
	l.lockAndHandle(evidence)
}

// dismissFinished lets an inner agent exit whose processes have ended by themselves.
func (a *Attempt) dismissFinished(agent *member, probeFirst bool) {
	agent.dismissal.Do(func() {
		if probeFirst {
			a.leader.mu.Lock()
			stepped := agent.state.Report.Stepped
			a.leader.mu.Unlock()
			a.probe(agent, "", stepped)
		}
		a.dismiss(agent)
	})
}

// dismiss lets an inner agent exit as its command has.
func (a *Attempt) dismiss(agent *member) {
	a.leader.sendAndWait([]*member{agent}, dismissTimeout, dismissOrder(node.DismissCall{Call: a.newCall()}))
}
