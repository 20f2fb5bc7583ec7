package membership

import (
	"slices"
	"time"

	"stepwatch/diagnose"
)

// ID names a member. No ID is used twice in a run.
type ID int

// Own is the ID of the leader's own node.
const Own ID = 0

// Identity is what a stepwatch says about itself.
type Identity struct {
	Version string
	// Instance tells a process that dials again from another process that claims the same index.
	Instance string
	// Node is the name of the node. Several agents may share a node.
	Node string
	// Index is the stepwatch's number among the Size that were started together.
	Index, Size int
	// SlurmStep tells the agents of one srun or mpirun from those of another.
	SlurmStep string
	// Attempt is the attempt for which an inner agent was started. It is 0 for a peer.
	Attempt int
	// GPUs is the stepwatch's CUDA_VISIBLE_DEVICES.
	GPUs string
}

// Report is the state of one node's command in the current attempt.
type Report struct {
	// Stepped means that the node has seen a training step.
	Stepped bool
	// CommandExited means that the command has exited, with ExitCode.
	CommandExited bool
	ExitCode      int
	// ProcessesGone means that the node has no process left, except those that cannot be killed.
	ProcessesGone bool
	// HasSurvivors means that some of the node's processes cannot be killed.
	HasSurvivors bool
	// Cancelled means that a signal has told the node's command to end.
	Cancelled bool
	// LaunchBlocked means that the node has given up a launch that hangs. The command may yet start.
	LaunchBlocked bool
	// UsedMPI means that the processes were MPI ranks of a launcher above stepwatch.
	UsedMPI bool
	// HasFatalFault means that the node's hardware has failed.
	HasFatalFault bool
}

// Member is one stepwatch of the job: the leader itself or an agent. ID and Identity never change.
type Member struct {
	ID       ID
	Identity Identity
	Presence Presence
	// LastHeard is when the agent last joined, connected or answered. It is zero for the leader's own node.
	LastHeard time.Time
	Report    Report
	// ExitedAt is when the leader heard that the member's command has exited, or zero.
	ExitedAt time.Time

	silence    stopwatch
	connection connection
}

// NothingToAwait reports whether the leader has nothing more to wait for from the member in this attempt.
func (m *Member) NothingToAwait() bool {
	return m.Report.ProcessesGone || m.Presence != Present
}

// Failed reports whether the member's command has exited with an error.
func (m *Member) Failed() bool {
	return m.Report.CommandExited && m.Report.ExitCode != 0
}

// SilentWithOpenConnection reports whether the member has fallen silent although its connection is open. Only then is
// the node taken to be unhealthy. If the connection was closed or reset, the agent alone may have been killed.
func (m *Member) SilentWithOpenConnection() bool {
	return m.Presence == Silent && !m.connection.closedWhilePresent
}

func isSilent(member *Member) bool {
	return member.Presence == Silent
}

func isRunning(member *Member) bool {
	return !member.NothingToAwait()
}

// filter returns the members for which keep is true, in a new list.
func filter(members []*Member, keep func(*Member) bool) []*Member {
	var kept []*Member
	for _, member := range members {
		if keep(member) {
			kept = append(kept, member)
		}
	}
	return kept
}

// nodesOf returns the sorted names of the members' nodes, each once.
func nodesOf(members []*Member) []string {
	var nodes []string
	for _, member := range members {
		nodes = append(nodes, member.Identity.Node)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

func formatNodesOf(members []*Member) string {
	return diagnose.FormatNodes(nodesOf(members))
}
