package membership

// This file answers what has become of an attempt, and whether another may follow.

import (
	"fmt"
	"slices"
	"time"

	"stepwatch/launcher"
)

const (
	// lateJoinTimeout is how long a stepwatch whose command is over waits for a first meeting with the others.
	lateJoinTimeout = 10 * time.Second
	// exitKilled is the exit code of a process that SIGKILL has ended.
	exitKilled = 128 + 9
)

// JobExit says how the job as a whole has exited.
type JobExit struct {
	// Exited is false if the leader's own command cannot be killed, and so has no exit code.
	Exited bool
	Code   int
}

// Exit returns the job's exit, or false if the leader must wait longer. Among peers, the exit code is that of the
// first failure, or 0 once all commands have succeeded. Otherwise the leader's own command decides.
func (m *Machine) Exit(now time.Time) (exit JobExit, decided bool) {
	own := m.own()
	exit = JobExit{Exited: own.Report.Exited, Code: own.Report.ExitCode}
	if !m.hasPeers() {
		return exit, own.Report.Exited || own.Done()
	}
	justExited := own.Report.Exited && now.Sub(own.ExitedAt) < lateJoinTimeout
	if m.missing() > 0 && justExited && !own.Report.Cancelled {
		return exit, false
	}
	first := m.FirstToFail()
	switch {
	case first == nil:
		awaited := func(member *Member) bool { return !member.Report.Exited && !member.Done() }
		return exit, !slices.ContainsFunc(m.members, awaited)
	case first.Report.Exited:
		return JobExit{Exited: true, Code: first.Report.ExitCode}, true
	default:
		return JobExit{Exited: true, Code: exitKilled}, true
	}
}

// FirstToFail returns the first worker whose command has exited with an error, or whose agent was killed together
// with its command. It returns nil if there is none.
func (m *Machine) FirstToFail() *Member {
	var first *Member
	for _, worker := range m.Workers() {
		killedWithCommand := worker.connection.killed && !worker.Report.Exited
		if !worker.Failed() && !killedWithCommand {
			continue
		}
		if first == nil || worker.endedAt().Before(first.endedAt()) {
			first = worker
		}
	}
	return first
}

// endedAt estimates when the member's command has ended.
func (m *Member) endedAt() time.Time {
	if m.Report.Exited {
		return m.ExitedAt
	}
	return m.LastHeard
}

// AllDone reports whether the attempt is over on every node that answers. It waits for a silent agent only if the
// agent's exit is about to be confirmed by the exit of its launcher.
func (m *Machine) AllDone() bool {
	return !slices.ContainsFunc(m.members, func(member *Member) bool {
		exitIsDue := member.Presence == Silent && member.disconnected() && m.launcherHasExited()
		return !member.Done() || exitIsDue
	})
}

// CannotRestartReason says why the job must not be started again, whatever has gone wrong. It is empty if the job may.
func (m *Machine) CannotRestartReason() string {
	blocked := filter(m.members, func(member *Member) bool { return member.Report.LaunchBlocked })
	// A silent node may still run the old attempt. A peer that has exited cannot start the next attempt, whereas the
	// launcher starts new inner agents.
	absent := filter(m.members, func(member *Member) bool {
		return member.Presence == Silent || member.Presence == Exited && m.hasPeers()
	})
	usedMPI := slices.ContainsFunc(m.members, func(member *Member) bool { return member.Report.UsedMPI })
	switch {
	case len(blocked) > 0 && m.ManyNodes():
		return blocked[0].Identity.Node + ": the launch of the command is still blocked"
	case len(blocked) > 0:
		return "the launch of the command is still blocked"
	case m.config.Topology == Leaderless:
		return "this node has no leader, and never restarts alone"
	case len(absent) > 0:
		return "the job cannot start again without " + formatNodesOf(absent)
	case m.hasPeers() && m.missing() > 0:
		return fmt.Sprintf("%d of the %d nodes never joined, and all must restart together",
			m.missing(), m.config.Self.Size)
	case m.hasPeers() && usedMPI:
		return launcher.CannotRestartMPI("srun")
	}
	return m.config.CannotRestartReason
}

// LostNodes returns the names of the nodes that count as unhealthy because they have stopped answering. If most nodes
// are silent at once, the leader is more likely the one that is cut off, and no node counts.
func (m *Machine) LostNodes() []string {
	silent := nodesOf(filter(m.members, isSilent))
	if 2*len(silent) > len(nodesOf(m.members)) {
		return nil
	}
	return nodesOf(filter(m.members, (*Member).SilentWithOpenConnection))
}

// useSpares excludes bad nodes from later attempts, unless processes of the old attempt may still be running.
func (m *Machine) useSpares(e SparesRequested) {
	mayHaveProcesses := func(agent *Member) bool { return agent.Presence == Silent || agent.Report.HasSurvivors }
	if !e.EnoughNodes || !m.HasInnerAgents() || slices.ContainsFunc(m.Agents(), mayHaveProcesses) {
		return
	}
	m.excluded = append(m.excluded, e.BadNodes...)
	m.emit(Exclude{Nodes: e.BadNodes})
}

// ExcludedNodes returns the nodes that spares have replaced.
func (m *Machine) ExcludedNodes() []string {
	return slices.Clone(m.excluded)
}
