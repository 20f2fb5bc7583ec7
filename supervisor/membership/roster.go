// Package membership decides which nodes belong to a job, which of them are present, silent or known to have exited,
// and what follows from that: the exit code, the node that failed first, and whether the job may start again.
//
// The package has no clock and does no I/O. Package cluster gives a Roster the time and an event, carries out the
// effects that come back, and asks the Roster questions in between. Begin with events.go and presence.go. The
// scenarios in testdata show the Roster at work. LeaderWatch is the other side: an agent's view of its leader.
//
// One rule runs through the package: a broken connection is by itself no evidence of an exit. A firewall can reset a
// connection and a proxy can close one, while the node's processes run on.
package membership

import (
	"fmt"
	"slices"
	"time"
)

// Topology says how the stepwatches of a job are arranged.
type Topology int

// The four topologies.
const (
	// OneNode is a leader whose command is known to start no agents, such as python or torchrun. No agent can join.
	OneNode Topology = iota
	// InnerAgents is a leader whose command may start agents, as srun, a script or any unknown program may. Each such
	// agent lasts for one attempt. For as long as no agent has joined, the leader behaves as on one node.
	InnerAgents
	// Peers is a leader that the user's launcher has started beside its agents. The peers last for the whole run, and
	// each starts its own command again when the leader says so.
	Peers
	// Leaderless is an agent that has lost its leader and watches its own node. It never starts another attempt.
	Leaderless
)

// Config describes the leader.
type Config struct {
	Topology Topology
	// Self is the leader's own identity. Among peers, Self.Size is the number of nodes that must join.
	Self Identity
	// Address is the value of --leader, or empty. A warning about missing peers names that address.
	Address string
	// Binary is the path of the leader's binary, which the tasks of srun must be able to run.
	Binary string
	// StartsTasksTogether means that the launcher starts all inner agents at once, so a late agent is overdue.
	StartsTasksTogether bool
	// KillsTasksOnTERM means that the launcher answers TERM by killing its tasks at once.
	KillsTasksOnTERM bool
	// CannotRestartReason is set if the leader knows from the start that its command cannot run twice.
	CannotRestartReason string
}

// Roster is the leader's knowledge of all nodes, for the length of a run. It is not safe for concurrent use.
type Roster struct {
	config Config

	// members has the leader's own node first, and then the agents in the order in which they have joined.
	members []*Member
	byID    map[ID]*Member
	bySlot  map[slot]*Member
	lastID  ID

	attempt attempt
	// excluded lists the nodes that spares have replaced.
	excluded []string
	closed   bool

	// sinceLastJoin measures the time since the newest agent has joined, or else since the attempt began.
	sinceLastJoin stopwatch
	// warnedOfRefusal holds the reasons for a refusal that the user has been told.
	warnedOfRefusal map[string]bool
	// refusedPeers holds the indexes of the peers that were refused for one of those reasons.
	refusedPeers    map[int]bool
	warnedOfMissing bool

	// effects collects the effects of the event that is being handled.
	effects []Effect
}

// attempt is the state that begins anew with each attempt.
type attempt struct {
	number int
	// ending means that the kill has begun or the attempt is over, so no new agent may join.
	ending bool
	// launcherKilled means that the leader has had to end the launcher of the inner agents.
	launcherKilled bool
}

// New returns a Roster whose only member is the leader's own node.
func New(config Config) *Roster {
	own := &Member{ID: Own, Identity: config.Self}
	return &Roster{
		config:          config,
		members:         []*Member{own},
		byID:            map[ID]*Member{Own: own},
		bySlot:          map[slot]*Member{},
		warnedOfRefusal: map[string]bool{},
		refusedPeers:    map[int]bool{},
	}
}

// Handle applies an event that has happened at the time now, and returns what the caller must do, in order.
func (r *Roster) Handle(now time.Time, event Event) []Effect {
	r.effects = nil
	switch e := event.(type) {
	case Ticked:
		r.updatePresence(now)
		r.warnOfOverdueAgents(now)
	case AttemptBegan:
		r.beginAttempt(now, e.Attempt)
	case JoinRequested:
		r.admit(now, e.Agent)
	case Connected:
		r.withAgent(e.Member, func(agent *Member) { agent.connect(now, e.WelcomedAt) })
	case Answered:
		r.withAgent(e.Member, func(agent *Member) { agent.noteAnswer(now, e.CalledAt) })
	case Disconnected:
		r.withAgent(e.Member, func(agent *Member) { agent.disconnect(now, e) })
	case ExitChecked:
		r.withAgent(e.Member, func(agent *Member) { r.judgeExit(now, agent, e) })
	case Reported:
		r.takeReport(now, e)
	case KillBegan:
		r.withAttempt(e.Attempt, func() { r.attempt.ending = true })
	case LauncherKilled:
		r.withAttempt(e.Attempt, func() { r.attempt.launcherKilled = true })
	case AttemptEnded:
		r.withAttempt(e.Attempt, r.endAttempt)
	case SparesRequested:
		r.useSpares(e)
	case Closed:
		r.closed = true
		r.dropAgents()
	}
	return r.effects
}

func (r *Roster) emit(effect Effect) {
	r.effects = append(r.effects, effect)
}

func (r *Roster) warn(format string, args ...any) {
	r.emit(Warn{Message: fmt.Sprintf(format, args...)})
}

// withAgent calls apply, unless the agent has been dropped.
func (r *Roster) withAgent(id ID, apply func(*Member)) {
	agent := r.byID[id]
	if agent != nil && id != Own {
		apply(agent)
	}
}

// withAttempt calls apply, unless another attempt has begun since.
func (r *Roster) withAttempt(number int, apply func()) {
	if number == r.attempt.number {
		apply()
	}
}

func (r *Roster) beginAttempt(now time.Time, number int) {
	r.attempt = attempt{number: number}
	r.sinceLastJoin.restart(now)
	if !r.hasPeers() {
		r.dropAgents()
	}
	for _, member := range r.members {
		member.Report = Report{}
		member.ExitedAt = time.Time{}
	}
}

func (r *Roster) endAttempt() {
	r.attempt.ending = true
	if r.hasPeers() && !r.own().Report.Cancelled {
		r.warnOfMissingPeers()
	}
}

// takeReport notes the state of a member's command. An exit, or the end of the last process, is never taken back.
func (r *Roster) takeReport(now time.Time, e Reported) {
	member := r.byID[e.Member]
	if member == nil || e.Attempt != r.attempt.number {
		return
	}
	before := member.Report
	if before.CommandExited && !e.Report.CommandExited || before.ProcessesGone && !e.Report.ProcessesGone {
		return
	}
	member.Report = e.Report
	if e.Report.CommandExited && !before.CommandExited {
		member.ExitedAt = now
	}
	if e.Report.ProcessesGone && !before.ProcessesGone && r.isInnerAgent(member) && !r.attempt.ending {
		r.emit(Dismiss{Member: member.ID, ProbeFirst: member.Failed() && !e.Report.Cancelled})
	}
}

// Members returns all members, with the leader's own node first. The caller must not change them. The list stays as
// it is when agents join or are dropped, but Handle goes on changing the members in it.
func (r *Roster) Members() []*Member {
	return slices.Clip(r.members)
}

// Agents returns all members but the leader's own node.
func (r *Roster) Agents() []*Member {
	return r.Members()[1:]
}

// Workers returns the members that run the job's ranks. A leader with inner agents runs only their launcher.
func (r *Roster) Workers() []*Member {
	if r.HasInnerAgents() {
		return r.Agents()
	}
	return r.Members()
}

// HasInnerAgents reports whether an agent that the leader's command has started is a member.
func (r *Roster) HasInnerAgents() bool {
	return !r.hasPeers() && len(r.members) > 1
}

// ManyNodes reports whether the job has a stepwatch besides the leader, or ought to have one.
func (r *Roster) ManyNodes() bool {
	return r.hasPeers() || r.HasInnerAgents()
}

func (r *Roster) own() *Member {
	return r.members[0]
}

func (r *Roster) hasPeers() bool {
	return r.config.Topology == Peers
}

func (r *Roster) isInnerAgent(member *Member) bool {
	return member.ID != Own && !r.hasPeers()
}
