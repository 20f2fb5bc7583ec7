package membership

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// simulatedAgent is the truth about one agent's process, of which the Roster sees only the events.
type simulatedAgent struct {
	identity Identity
	// member is nil until the agent has been admitted.
	member *Member
	// connected means that the leader has not seen the agent's latest connection end.
	connected bool
	// cutOff means that the network drops all packets of the agent.
	cutOff bool
	dead   bool
	// lastHeard is when an event last told the Roster of the agent.
	lastHeard time.Time
	// dismissals counts the Dismiss effects for the agent.
	dismissals int
}

// timedEvent is an input of the Roster.
type timedEvent struct {
	time  time.Time
	event Event
}

// simulation runs a job with random faults. Its exported methods are the actions that rapid chooses from.
type simulation struct {
	config  Config
	size    int
	machine *Roster
	now     time.Time
	attempt int
	ending  bool
	agents  []*simulatedAgent

	inputs   []timedEvent
	warnings []string
}

func newSimulation(t *rapid.T) *simulation {
	s := &simulation{size: rapid.IntRange(2, 4).Draw(t, "size"), now: startOfRun, attempt: 1}
	s.config = Config{
		Topology:            rapid.SampledFrom([]Topology{Peers, InnerAgents}).Draw(t, "topology"),
		Self:                Identity{Node: "leader", Size: s.size},
		StartsTasksTogether: true,
	}
	s.machine = New(s.config)
	s.handle(AttemptBegan{Attempt: 1})
	return s
}

func (s *simulation) handle(event Event) []Effect {
	s.inputs = append(s.inputs, timedEvent{time: s.now, event: event})
	effects := s.machine.Handle(s.now, event)
	for _, effect := range effects {
		switch e := effect.(type) {
		case Warn:
			s.warnings = append(s.warnings, e.Message)
		case Drop:
			agent := s.agentOf(e.Member)
			agent.member = nil
			agent.connected = false
		case Dismiss:
			s.agentOf(e.Member).dismissals++
		case CheckExit: // The agents with an even index share the leader's host.
			agent := s.agentOf(e.Member)
			s.handle(ExitChecked{Member: e.Member, ProcessGone: agent.dead && agent.identity.Index%2 == 0})
		}
	}
	return effects
}

func (s *simulation) agentOf(id ID) *simulatedAgent {
	hasID := func(agent *simulatedAgent) bool { return agent.member != nil && agent.member.ID == id }
	return s.agents[slices.IndexFunc(s.agents, hasID)]
}

// pick draws one of the agents that fit, and skips the action if there is none.
func (s *simulation) pick(t *rapid.T, fits func(*simulatedAgent) bool) *simulatedAgent {
	var indexes []int
	for i, agent := range s.agents {
		if fits(agent) {
			indexes = append(indexes, i)
		}
	}
	if len(indexes) == 0 {
		t.Skip()
	}
	return s.agents[rapid.SampledFrom(indexes).Draw(t, "agent")]
}

func (a *simulatedAgent) canDial() bool   { return !a.dead && !a.cutOff }
func (a *simulatedAgent) canAnswer() bool { return a.canDial() && a.connected }

// StartAgent starts an agent that may be late, or may claim the index of another agent.
func (s *simulation) StartAgent(t *rapid.T) {
	index := rapid.IntRange(0, s.size-1).Draw(t, "index")
	agent := &simulatedAgent{identity: Identity{
		Instance: fmt.Sprint(len(s.agents)),
		Node:     fmt.Sprint("node", index),
		Index:    index,
		Size:     s.size,
		Attempt:  s.attempt - rapid.SampledFrom([]int{0, 0, 0, 1}).Draw(t, "attempts late"),
	}}
	s.agents = append(s.agents, agent)
	s.dial(t, agent)
}

func (s *simulation) Redial(t *rapid.T) {
	s.dial(t, s.pick(t, (*simulatedAgent).canDial))
}

func (s *simulation) dial(t *rapid.T, agent *simulatedAgent) {
	var admitted *Member
	answers := 0
	for _, effect := range s.handle(JoinRequested{Agent: agent.identity}) {
		switch e := effect.(type) {
		case Admit:
			admitted = e.Member
			answers++
		case Refuse:
			answers++
		}
	}
	late := s.ending || s.config.Topology == InnerAgents && agent.identity.Attempt != s.attempt ||
		s.config.Topology == Peers && s.attempt > 1
	switch {
	case answers != 1:
		t.Fatalf("an agent has got %d answers", answers)
	case agent.member != nil && admitted != agent.member && !s.wasReplaced(agent):
		t.Fatal("a member that dials again is not recognised")
	case agent.member == nil && admitted != nil && late:
		t.Fatal("an agent has joined an attempt that is over")
	}
	if admitted != nil {
		agent.member = admitted
		agent.connected = true
		agent.lastHeard = s.now
		s.handle(Connected{Member: admitted.ID, WelcomedAt: s.now})
	}
}

// wasReplaced reports whether an agent had finished and hung up, and another agent has taken its index.
func (s *simulation) wasReplaced(agent *simulatedAgent) bool {
	return s.machine.bySlot[s.machine.slotOf(agent.identity)] != agent.member
}

// BreakConnection is a firewall's reset, a proxy's close or a timeout. The agent lives on.
func (s *simulation) BreakConnection(t *rapid.T) {
	agent := s.pick(t, func(agent *simulatedAgent) bool { return agent.connected && !agent.dead })
	agent.connected = false
	s.handle(Disconnected{Member: agent.member.ID, ClosedOrReset: rapid.Bool().Draw(t, "closed or reset")})
}

func (s *simulation) TogglePartition(t *rapid.T) {
	agent := s.pick(t, func(agent *simulatedAgent) bool { return !agent.dead })
	agent.cutOff = !agent.cutOff
}

func (s *simulation) KillAgent(t *rapid.T) {
	agent := s.pick(t, func(agent *simulatedAgent) bool { return !agent.dead })
	if agent.canAnswer() {
		agent.connected = false
		direct := rapid.Bool().Draw(t, "no proxy")
		s.handle(Disconnected{Member: agent.member.ID, ClosedOrReset: true, ClosedByItsKernel: direct})
	}
	agent.dead = true
}

func (s *simulation) EndCommand(t *rapid.T) {
	agent := s.pick(t, func(agent *simulatedAgent) bool {
		return agent.canAnswer() && !agent.member.Report.CommandExited
	})
	report := Report{CommandExited: true, ExitCode: rapid.IntRange(0, 2).Draw(t, "exit code"), ProcessesGone: true}
	s.handle(Reported{Member: agent.member.ID, Attempt: s.attempt, Report: report})
}

func (s *simulation) BeginKill(*rapid.T) {
	s.ending = true
	s.handle(KillBegan{Attempt: s.attempt})
}

// Restart begins the next attempt if the Roster allows that.
func (s *simulation) Restart(t *rapid.T) {
	for _, agent := range s.agents {
		if agent.canAnswer() && !agent.member.Report.ProcessesGone {
			report := Report{CommandExited: true, ExitCode: 143, ProcessesGone: true}
			s.handle(Reported{Member: agent.member.ID, Attempt: s.attempt, Report: report})
		}
	}
	allAgentsDone := !slices.ContainsFunc(s.machine.Agents(), isRunning)
	if !allAgentsDone || s.machine.CannotRestartReason() != "" {
		return
	}
	for _, agent := range s.agents {
		if agent.member != nil && !agent.dead && !agent.member.Report.ProcessesGone {
			t.Fatalf("the job restarts while the processes of %s may run", agent.identity.Node)
		}
	}
	if s.config.Topology == Peers && len(s.machine.Members()) != s.size {
		t.Fatal("peers restart without one that never joined")
	}
	s.attempt++
	s.ending = false
	s.handle(AttemptBegan{Attempt: s.attempt})
}

func (s *simulation) Wait(t *rapid.T) {
	const period = 500 * time.Millisecond
	for range rapid.SampledFrom([]int{1, 8, 32, 64}).Draw(t, "ticks") {
		s.now = s.now.Add(period)
		for _, agent := range s.agents {
			if agent.canAnswer() {
				agent.lastHeard = s.now
				s.handle(Answered{Member: agent.member.ID, CalledAt: s.now})
			}
		}
		s.handle(Ticked{})
	}
	for _, agent := range s.agents {
		if agent.member == nil {
			continue
		}
		silence := s.now.Sub(agent.lastHeard)
		presence := agent.member.Presence
		if presence == Present && silence > SilenceTimeout || presence == Silent && silence <= SilenceTimeout {
			t.Fatalf("%s is %v after a silence of %v", agent.identity.Node, presence, silence)
		}
		if agent.canAnswer() && presence != Present {
			t.Fatalf("%s answers, and is %v", agent.identity.Node, presence)
		}
	}
}

// Check holds the properties that must be true after every action.
func (s *simulation) Check(t *rapid.T) {
	holders := map[int]int{}
	for _, agent := range s.agents {
		if agent.dismissals > 1 {
			t.Fatalf("%s was dismissed %d times", agent.identity.Node, agent.dismissals)
		}
		member := agent.member
		if member == nil {
			continue
		}
		// A broken connection is no evidence of an exit.
		hungUpWithNothingLeft := s.config.Topology == InnerAgents && member.Report.ProcessesGone
		if !agent.dead && (member.connection.killed || member.Presence == Exited && !hungUpWithNothingLeft) {
			t.Fatalf("%s is alive, and counts as gone", agent.identity.Node)
		}
		if !member.Report.ProcessesGone && member.Presence != Exited {
			holders[agent.identity.Index]++
		}
	}
	for index, count := range holders {
		if count > 1 {
			t.Fatalf("%d running agents have the index %d", count, index)
		}
	}
	s.checkFirstFailure(t)
	if count := s.countWarnings("did not join") + s.countWarnings("no agent has joined"); count > 1 {
		t.Fatalf("there are %d warnings of missing agents", count)
	}
}

func (s *simulation) checkFirstFailure(t *rapid.T) {
	first := s.machine.FirstToFail()
	if first != nil && !first.Failed() && !s.agentOf(first.ID).dead {
		t.Fatalf("%s is blamed, though it is alive and has not failed", first.Identity.Node)
	}
	for _, agent := range s.machine.Agents() {
		if agent.Failed() && (first == nil || agent.ExitedAt.Before(first.ExitedAt)) {
			t.Fatalf("%s has failed before the first failure", agent.Identity.Node)
		}
	}
	exit, decided := s.machine.Exit(s.now)
	if s.config.Topology == Peers && first != nil && (!decided || exit.Code == 0) {
		t.Fatalf("a peer has failed, and the job's exit is %+v", exit)
	}
}

func (s *simulation) countWarnings(text string) int {
	return strings.Count(strings.Join(s.warnings, "\n"), text)
}

// TestRandomFaults prints the seed of a failure, with which -rapid.seed repeats that failure.
func TestRandomFaults(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSimulation(t)
		t.Repeat(rapid.StateMachineActions(s))

		replay := New(s.config)
		for _, input := range s.inputs {
			replay.Handle(input.time, input.event)
		}
		if !reflect.DeepEqual(replay, s.machine) {
			t.Fatal("the same events have led to another state")
		}
	})
}

func TestBrokenConnectionIsNoEvidenceOfAnExit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSimulation(t)
		t.Repeat(map[string]func(*rapid.T){
			"start":     s.StartAgent,
			"redial":    s.Redial,
			"break":     s.BreakConnection,
			"partition": s.TogglePartition,
			"wait":      s.Wait,
			"": func(t *rapid.T) {
				for _, agent := range s.machine.Agents() {
					if agent.Presence == Exited {
						t.Fatal("an agent counts as exited")
					}
				}
				_, decided := s.machine.Exit(s.now)
				if decided || s.machine.FirstToFail() != nil {
					t.Fatal("the job counts as ended")
				}
			},
		})
	})
}

func TestMissingPeersAreNamedOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(2, 6).Draw(t, "size")
		joining := rapid.SliceOfDistinct(rapid.IntRange(1, size-1), rapid.ID).Draw(t, "indexes")
		s := &simulation{machine: New(Config{Topology: Peers, Self: Identity{Size: size}}), now: startOfRun}
		tickFor := func(seconds int) {
			for range 2 * seconds {
				s.now = s.now.Add(time.Second / 2)
				s.handle(Ticked{})
			}
		}
		s.handle(AttemptBegan{Attempt: 1})
		for _, index := range joining {
			tickFor(rapid.IntRange(0, 29).Draw(t, "seconds before the next peer"))
			s.handle(JoinRequested{Agent: Identity{Instance: fmt.Sprint(index), Index: index, Size: size}})
		}
		tickFor(100)
		s.handle(AttemptEnded{Attempt: 1})

		missing := size - 1 - len(joining)
		if s.countWarnings("did not join") != min(missing, 1) ||
			s.countWarnings(fmt.Sprintf("%d of the %d nodes did not join", missing, size)) != min(missing, 1) {
			t.Fatalf("%d peers are missing, and the warnings are %q", missing, s.warnings)
		}
	})
}
