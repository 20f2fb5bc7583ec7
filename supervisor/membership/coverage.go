package membership

// This file answers how much of the job a look has seen.

import (
	"slices"

	"stepwatch/diagnose"
)

// Coverage holds the fields of a diagnose.Look that depend on the membership.
type Coverage struct {
	// ManyNodes means that the ranks are spread over the members.
	ManyNodes bool
	// OwnIsLauncherOnly means that the leader's own node runs only the launcher.
	OwnIsLauncherOnly bool
	// RanksOutOfSight means that some ranks may be on nodes that the look has not seen. Those may be all the ranks
	// that report steps.
	RanksOutOfSight bool
}

// CoverageOf describes a look. The argument is what Members returned when the look began.
func (r *Roster) CoverageOf(members []*Member) Coverage {
	// Once all agents have finished, the script that has started them runs on the leader's node alone.
	agentsMayRun := slices.ContainsFunc(members[1:], isSilent) || slices.ContainsFunc(members[1:], isRunning)
	if !r.hasPeers() && !agentsMayRun {
		// An agent that has seen no step cannot tell a stall from a job that reports its steps on other nodes.
		return Coverage{RanksOutOfSight: r.config.Topology == Leaderless && !r.own().Report.Stepped}
	}
	return Coverage{
		ManyNodes:         true,
		OwnIsLauncherOnly: !r.hasPeers(),
		RanksOutOfSight:   r.missing() > 0 || r.progressIsOutOfSight(),
	}
}

// progressIsOutOfSight reports whether the job's steps may all be counted on nodes that have fallen silent. A lack of
// steps is then no sign of a stall.
func (r *Roster) progressIsOutOfSight() bool {
	var anySilent, silentHasStepped, anyRunning bool
	for _, worker := range r.Workers() {
		switch {
		case worker.Presence == Silent:
			anySilent = true
			silentHasStepped = silentHasStepped || worker.Report.Stepped
		case worker.Failed():
			return false
		case worker.NothingToAwait():
		case worker.Report.Stepped:
			return false
		default:
			anyRunning = true
		}
	}
	return silentHasStepped || anySilent && !anyRunning
}

// Absence says why the member cannot be expected to answer a look. answered means that the member has answered.
func (m *Member) Absence(answered bool) diagnose.Absence {
	switch {
	case m.Presence == Silent:
		return diagnose.NodeSilent
	case answered:
		return ""
	case m.Report.ProcessesGone:
		return diagnose.NodeFinished
	case m.connection.killed:
		return diagnose.NodeKilled
	case m.Presence == Exited:
		return diagnose.NodeExited
	}
	return ""
}
