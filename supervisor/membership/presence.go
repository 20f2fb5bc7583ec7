package membership

import "time"

const (
	// SilenceTimeout is how long a leader or an agent may say nothing before the other counts it as lost.
	SilenceTimeout = 15 * time.Second
	// rejoinTimeout is how long one end waits after a connection has ended, before it may conclude that the other end
	// has exited. By then a live agent has dialled again, and the keeper of a killed agent has ended that agent's
	// processes.
	rejoinTimeout = 3 * time.Second
)

// Presence says whether a member can be called.
type Presence int

// The kinds of presence. The leader's own node is always present.
const (
	// Present is a member that has answered within SilenceTimeout.
	Present Presence = iota
	// Silent is a node that has died, is frozen or is cut off. The node's processes may live on.
	Silent
	// Exited is an agent whose exit is confirmed, or an inner agent that has hung up with no process left.
	Exited
)

func (p Presence) String() string {
	return [...]string{Present: "present", Silent: "silent", Exited: "exited"}[p]
}

// connection is what the leader knows about an agent's latest connection.
type connection struct {
	// lastCallAt is when the leader sent the last call that the agent is known to have received.
	lastCallAt time.Time
	// endedAt is when the connection ended. It is zero while the connection lasts.
	endedAt time.Time
	// closedWhilePresent means that the connection was closed or reset before the agent had fallen silent.
	closedWhilePresent bool
	// closedByItsKernel is as in Disconnected.
	closedByItsKernel bool
	// checkingExit means that a CheckExit has yet to be answered.
	checkingExit bool
	// killed means that the agent is known to have been killed, and its processes with it.
	killed bool
}

func (m *Member) disconnected() bool {
	return !m.connection.endedAt.IsZero()
}

func (m *Member) connect(now, welcomedAt time.Time) {
	m.connection = connection{}
	m.noteAnswer(now, welcomedAt)
}

// noteAnswer notes that the agent has received a call that was sent at calledAt.
func (m *Member) noteAnswer(now, calledAt time.Time) {
	m.LastHeard = now
	m.silence.restart(now)
	m.connection.lastCallAt = calledAt
}

func (m *Member) disconnect(now time.Time, e Disconnected) {
	m.connection.endedAt = now
	// m.Presence changes only at a tick, so it may still be Silent for an agent that has just connected again.
	present := m.silence.read(now) <= SilenceTimeout
	m.connection.closedWhilePresent = present && (e.ClosedOrReset || e.ClosedByLeader)
	m.connection.closedByItsKernel = e.ClosedByItsKernel
}

// updatePresence notices the agents that have fallen silent or come back, and asks about those that may have exited.
func (r *Roster) updatePresence(now time.Time) {
	var fallenSilent, backInTouch []*Member
	for _, agent := range r.Agents() {
		before := agent.Presence
		r.setPresence(agent, r.presenceAt(now, agent))
		if before != Silent && agent.Presence == Silent {
			fallenSilent = append(fallenSilent, agent)
		}
		if before == Silent && agent.Presence == Present {
			backInTouch = append(backInTouch, agent)
		}
		r.askAboutExit(now, agent)
	}
	if len(fallenSilent) > 0 {
		r.warn("warning: no answer from %s for %v", formatNodesOf(fallenSilent), SilenceTimeout)
	}
	if len(backInTouch) > 0 {
		r.warn("in touch with %s again", formatNodesOf(backInTouch))
	}
}

func (r *Roster) presenceAt(now time.Time, agent *Member) Presence {
	silence := agent.silence.read(now)
	switch {
	case agent.disconnected() && agent.Presence == Exited:
		return Exited
	case agent.disconnected() && r.isInnerAgent(agent) && agent.Report.ProcessesGone:
		return Exited
	case silence > SilenceTimeout:
		return Silent
	default:
		return Present
	}
}

func (r *Roster) setPresence(agent *Member, presence Presence) {
	if agent.Presence != presence {
		agent.Presence = presence
		r.emit(SetPresence{Member: agent.ID, Presence: presence})
	}
}

// askAboutExit emits CheckExit for an agent that has had the time to dial again, and has not done so.
func (r *Roster) askAboutExit(now time.Time, agent *Member) {
	overdue := agent.disconnected() && now.Sub(agent.connection.endedAt) > rejoinTimeout
	if overdue && agent.Presence != Exited && !agent.connection.checkingExit {
		agent.connection.checkingExit = true
		r.emit(CheckExit{Member: agent.ID})
	}
}

// judgeExit decides whether a check shows that a disconnected agent has exited, and whether it was killed.
func (r *Roster) judgeExit(now time.Time, agent *Member, check ExitChecked) {
	if !agent.connection.checkingExit { // The agent has connected again since the question was asked.
		return
	}
	agent.connection.checkingExit = false
	// An agent that has had no call for SilenceTimeout closes its connection and carries on alone, and exits when its
	// command does. Before that time, an agent closes its connection or exits only if it is killed.
	calledRecently := now.Sub(agent.connection.lastCallAt) < SilenceTimeout
	vanished := check.ProcessGone || agent.connection.closedByItsKernel
	agent.connection.killed = check.ReportedKilled || calledRecently && vanished
	if agent.connection.killed || check.ProcessGone || r.launcherHasExited() {
		r.setPresence(agent, Exited)
	}
}

// launcherHasExited reports whether the launcher of the inner agents has exited by itself, as srun and mpirun do when
// all their tasks have exited.
func (r *Roster) launcherHasExited() bool {
	return !r.hasPeers() && r.own().Report.CommandExited && !r.attempt.launcherKilled
}
