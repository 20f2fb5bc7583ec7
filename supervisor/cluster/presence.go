package cluster

import (
	"slices"
	"time"
)

const (
	// silenceLimit is how long either end may say nothing before it counts as lost.
	silenceLimit = 15 * time.Second
	// rejoinLimit is how long we wait after a connection has ended before we may conclude that the other end has
	// exited. By then a live agent has dialled again, and the keeper of a killed agent has ended that agent's
	// processes.
	rejoinLimit = 3 * time.Second
	watchPeriod = 100 * time.Millisecond
)

// presence is whether a member can be asked.
type presence int

const (
	present presence = iota
	// silent is a node that has died, is frozen or is cut off. Its processes may live on.
	silent
	// departed is an agent whose exit is confirmed, or an inner agent that has no process left.
	departed
)

// watch notices members that have fallen silent, exited or come back.
func (l *Leader) watch() {
	ticker := time.NewTicker(watchPeriod)
	defer ticker.Stop()
	warnedOfUnjoined := false
	for range ticker.C {
		var lost, found []*member
		l.mu.Lock()
		for _, m := range l.members[1:] {
			was := m.presence
			l.updatePresence(m)
			if was != silent && m.presence == silent {
				lost = append(lost, m)
			} else if was == silent && m.presence == present {
				found = append(found, m)
			}
		}
		unjoined := l.unjoinedTasks()
		closed := l.closed
		l.changed.Broadcast()
		l.mu.Unlock()
		if closed {
			return
		}
		if len(lost) > 0 {
			l.warn("warning: no word from %s for %v", names(lost), silenceLimit)
		}
		if unjoined > 0 && !warnedOfUnjoined {
			warnedOfUnjoined = true
			l.warn("warning: no agent has joined for %d of the tasks, so %s; check that their nodes can run %s and reach this node", unjoined, withoutAgents, l.self)
		}
		if len(found) > 0 {
			l.warn("in touch with %s again", names(found))
		}
	}
}

// unjoinedTasks counts the tasks of srun whose agents are overdue, though others have joined. It needs the lock.
func (l *Leader) unjoinedTasks() int {
	if l.srun == nil || len(l.members) == 1 || time.Since(l.members[len(l.members)-1].joined) < silenceLimit {
		return 0
	}
	return l.attempt.missing()
}

// updatePresence decides whether a member is present, silent or departed. It needs the lock.
func (l *Leader) updatePresence(m *member) {
	silence := m.silence.since(m.heard)
	disconnected := !m.disconnected.IsZero()
	switch {
	case disconnected && m.presence == departed:
	case disconnected && m.settling != nil && m.pulse.Remains != nil:
		m.presence = departed
	case disconnected && time.Since(m.disconnected) > rejoinLimit && l.confirmExit(m):
		m.presence = departed
	case silence > silenceLimit:
		m.presence = silent
	default:
		m.presence = present
	}
}

// confirmExit reports whether a disconnected agent is known to have exited, and notes whether it was killed.
// It needs the lock.
func (l *Leader) confirmExit(m *member) bool {
	// An agent that has had no call for silenceLimit closes its connection and carries on alone, and it
	// exits when its command does. Before that time, an agent closes its connection or exits only if it is killed.
	calledRecently := time.Since(m.called) < silenceLimit
	exited := m.conn.otherHasExited()
	m.killed = calledRecently && (exited || m.conn.closedByOtherKernel())
	job := l.station.current().job
	if l.srun != nil && job != nil && reportsKilledTask(job.Output(), m.Index) {
		m.killed = true
	}
	return m.killed || exited || l.launcherHasExited()
}

// launcherHasExited reports whether the launcher of inner agents has exited by itself, which srun and mpirun
// do when all their tasks have. It needs the lock.
func (l *Leader) launcherHasExited() bool {
	return !l.peers() && l.members[0].pulse.Exit != nil && !l.attempt.launcherKilled
}

// unsettled reports whether a member still has processes, or an exit that is about to be confirmed. It needs the lock.
func (l *Leader) unsettled(m *member) bool {
	return !m.done() || m.presence == silent && !m.disconnected.IsZero() && l.launcherHasExited()
}

// unanswering returns the members that have fallen silent with their connection open. A connection that was
// closed or reset is no evidence against a node, since its agent may have been killed. It needs the lock.
func (l *Leader) unanswering() []*member {
	return slices.DeleteFunc(slices.Clone(l.members), func(m *member) bool { return m.presence != silent || m.closedByRemote })
}
