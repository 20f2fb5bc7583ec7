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

// locked runs work under l.mu, and releases the lock even if work panics.
func (l *Leader) locked(work func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	work()
}

func (l *Leader) lockAndHandle(event membership.Event) {
	l.locked(func() { l.handle(event) })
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
		l.members[e.Member].wakeCalls()
	case membership.CheckExit:
		agent := l.members[e.Member]
		client := agent.client
		guard.Go(checkingExit, func() { l.checkExit(agent, client) })
	case membership.Dismiss:
		attempt := l.attempt
		agent := l.members[e.Member]
		guard.Go("dismissing an agent", func() { attempt.dismissFinished(agent, e.ProbeFirst) })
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

// checkingExit names the task of checkExit in the warning of a panic.
const checkingExit = "checking whether an agent has exited"

// checkExit gathers the signs that a disconnected agent has exited. client is nil if the agent was never welcomed.
func (l *Leader) checkExit(agent *member, client *transport.Client) {
	check := membership.ExitChecked{Member: agent.state.ID}
	guard.Run(checkingExit, func() {
		check.ProcessGone = client != nil && client.Conn().OtherProcessIsGone()
		if job := l.own.State().Job; job != nil {
			check.ReportedKilled = l.command.ReportsKilledTask(job.Output(), agent.state.Identity.Index)
		}
	})
	l.lockAndHandle(check)
}

// dismissFinished lets an inner agent exit whose processes have ended by themselves.
func (a *Attempt) dismissFinished(agent *member, probeFirst bool) {
	// With --kill-on-bad-exit, srun would answer the agent's exit by killing the ranks that are still saving.
	a.leader.await(func() bool { return !a.isSaving })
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
