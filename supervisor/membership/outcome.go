package membership

// This file answers what has become of an attempt, and whether another may follow.

import (
	"fmt"
	"slices"
	"time"

	"stepwatch/launcher"
)

const (
	// lateJoinTimeout is how long a stepwatch whose command has exited still waits for the others to join.
	lateJoinTimeout = 10 * time.Second
	// exitKilled is the exit code of a process that SIGKILL has ended.
	exitKilled = 128 + 9
)

// JobExit says how the job as a whole has exited.
type JobExit struct {
	// HasCode is false if the leader's own command cannot be killed, and so has no exit code.
	HasCode bool
	Code    int
}

// Exit returns the job's exit. decided is false while the leader must wait. Among peers, the exit code is that of the
// first failure, or 0 once all commands have succeeded. Otherwise the leader's own command decides.
func (r *Roster) Exit(now time.Time) (exit JobExit, decided bool) {
	own := r.own()
	exit = JobExit{HasCode: own.Report.CommandExited, Code: own.Report.ExitCode}
	if !r.hasPeers() {
		return exit, own.Report.CommandExited || own.NothingToAwait()
	}
	justExited := own.Report.CommandExited && now.Sub(own.ExitedAt) < lateJoinTimeout
	if r.missing() > 0 && justExited && !own.Report.Cancelled {
		return exit, false
	}
	first := r.FirstToFail()
	switch {
	case first == nil:
		awaited := func(member *Member) bool { return !member.Report.CommandExited && !member.NothingToAwait() }
		return exit, !slices.ContainsFunc(r.members, awaited)
	case first.Report.CommandExited:
		return JobExit{HasCode: true, Code: first.Report.ExitCode}, true
	default:
		return JobExit{HasCode: true, Code: exitKilled}, true
	}
}

// FirstToFail returns the first worker whose command has exited with an error, or whose agent was killed together
// with its command. It returns nil if there is none.
func (r *Roster) FirstToFail() *Member {
	var first *Member
	for _, worker := range r.Workers() {
		killedWithCommand := worker.connection.killed && !worker.Report.CommandExited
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
	if m.Report.CommandExited {
		return m.ExitedAt
	}
	return m.LastHeard
}

// AllDone reports whether the attempt is over on every node that answers. It waits for a silent agent only if the
// agent's exit is about to be confirmed by the exit of its launcher.
func (r *Roster) AllDone() bool {
	return !slices.ContainsFunc(r.members, func(member *Member) bool {
		exitIsImminent := member.Presence == Silent && member.disconnected() && r.launcherHasExited()
		return !member.NothingToAwait() || exitIsImminent
	})
}

// CannotRestartReason says why the job must not be started again, whatever has gone wrong. It is empty if the job may.
func (r *Roster) CannotRestartReason() string {
	blocked := filter(r.members, func(member *Member) bool { return member.Report.LaunchBlocked })
	// A silent node may still run the old attempt. A peer that has exited cannot start the next attempt, whereas the
	// launcher starts new inner agents.
	absent := filter(r.members, func(member *Member) bool {
		return member.Presence == Silent || member.Presence == Exited && r.hasPeers()
	})
	usedMPI := slices.ContainsFunc(r.members, func(member *Member) bool { return member.Report.UsedMPI })
	switch {
	case len(blocked) > 0 && r.ManyNodes():
		return blocked[0].Identity.Node + ": the launch of the command is still blocked"
	case len(blocked) > 0:
		return "the launch of the command is still blocked"
	case r.config.Topology == Leaderless:
		return "this node has no leader, and never restarts alone"
	case len(absent) > 0:
		return "the job cannot start again without " + formatNodesOf(absent)
	case r.hasPeers() && r.missing() > 0:
		return fmt.Sprintf("%d of the %d nodes never joined, and all must restart together",
			r.missing(), r.config.Self.Size)
	case r.hasPeers() && usedMPI:
		return launcher.CannotRestartMPI("srun")
	}
	return r.config.CannotRestartReason
}

// LostNodes returns the names of the nodes that count as unhealthy because they have stopped answering. If most nodes
// are silent at once, the leader is more likely the one that is cut off, and no node counts.
func (r *Roster) LostNodes() []string {
	silent := nodesOf(filter(r.members, isSilent))
	if 2*len(silent) > len(nodesOf(r.members)) {
		return nil
	}
	return nodesOf(filter(r.members, (*Member).SilentWithOpenConnection))
}

// useSpares excludes bad nodes from later attempts, unless processes of the old attempt may still be running.
func (r *Roster) useSpares(e SparesRequested) {
	mayStillRunOldAttempt := func(member *Member) bool {
		return isRunning(member) || isSilent(member) || member.Report.HasSurvivors || member.Report.LaunchBlocked
	}
	if !e.EnoughNodes || !r.HasInnerAgents() || slices.ContainsFunc(r.members, mayStillRunOldAttempt) {
		return
	}
	r.excluded = append(r.excluded, e.BadNodes...)
	r.emit(Exclude{Nodes: e.BadNodes})
}

// ExcludedNodes returns the nodes that spares have replaced.
func (r *Roster) ExcludedNodes() []string {
	return slices.Clone(r.excluded)
}
