package membership

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
)

var update = flag.Bool("update", false, "rewrite the transcripts with what the machine does")

// TestTranscripts plays the scenarios in testdata. Each plain line is a command, and the indented lines below it are
// the effects and answers that must follow. The commands are:
//
//	new TOPOLOGY      begins a run and its first attempt; the options are size=, address=, srun and cannot-restart=
//	launch            begins the next attempt
//	join NODE         an agent dials; the options are index=, size=, attempt=, version=, instance=, step= and gpus=
//	wait DURATION     time passes, and every connected agent answers unless it is frozen
//	suspend DURATION  time passes without ticks
//	freeze NODE       the agent stops answering, and "thaw NODE" lets it answer again
//	break NODE HOW    the connection ends by timeout, reset, proxy-close or kernel-close
//	evidence NODE     later checks for an exit find process-gone or reported-killed
//	report NODE       the node's command changes; see updateReport for the options
//	kill, kill-launcher, end, spares NODE, close
//	ask QUESTION      prints an answer of the roster; see answer for the questions
//
// The leader's own node is named "leader".
func TestTranscripts(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("there are no transcripts")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			want, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			got := playTranscript(t, string(want))
			if *update {
				if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
					t.Fatal(err)
				}
			} else if got != string(want) {
				t.Errorf("the transcript differs; run with -update and read the diff. Got:\n%s", got)
			}
		})
	}
}

func playTranscript(t *testing.T, transcript string) string {
	p := &player{t: t}
	for line := range strings.Lines(transcript) {
		if strings.HasPrefix(line, " ") {
			continue
		}
		p.output.WriteString(line)
		words := strings.Fields(line)
		if len(words) > 0 && words[0] != "#" {
			p.play(parseCommand(words))
		}
	}
	return p.output.String()
}

// command is one line of a transcript.
type command struct {
	verb    string
	subject string
	// options has every word after the verb. A word without "=" has an empty value.
	options map[string]string
}

func parseCommand(words []string) command {
	c := command{verb: words[0], options: map[string]string{}}
	if len(words) > 1 {
		c.subject = words[1]
	}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		c.options[key] = value
	}
	return c
}

func (c command) has(key string) bool {
	_, set := c.options[key]
	return set
}

func (c command) text(key, fallback string) string {
	if c.has(key) {
		return c.options[key]
	}
	return fallback
}

func (c command) number(key string, fallback int) int {
	if number, err := strconv.Atoi(c.options[key]); err == nil {
		return number
	}
	return fallback
}

var startOfRun = time.Date(2025, time.January, 1, 0, 0, 0, 0, time.UTC)

const tickPeriod = 100 * time.Millisecond

// scriptedNode is a node of a transcript.
type scriptedNode struct {
	member   *Member
	frozen   bool
	evidence ExitChecked
}

type player struct {
	t      *testing.T
	output strings.Builder

	machine *Roster
	now     time.Time
	size    int
	attempt int
	nodes   map[string]*scriptedNode
	// names has the node of each ID, even after the member has been dropped.
	names map[ID]string
}

func (p *player) play(c command) {
	switch c.verb {
	case "new":
		p.beginRun(c)
	case "launch":
		p.launch()
	case "join":
		p.join(c)
	case "wait":
		p.wait(p.duration(c))
	case "suspend":
		p.now = p.now.Add(p.duration(c))
	case "freeze", "thaw":
		p.node(c).frozen = c.verb == "freeze"
	case "break":
		p.handle(Disconnected{
			Member:            p.node(c).member.ID,
			ClosedOrReset:     !c.has("timeout"),
			ClosedByItsKernel: c.has("kernel-close"),
		})
	case "evidence":
		p.node(c).evidence = ExitChecked{ProcessGone: c.has("process-gone"), ReportedKilled: c.has("reported-killed")}
	case "report":
		member := p.node(c).member
		report := updateReport(member.Report, c)
		p.handle(Reported{Member: member.ID, Attempt: c.number("attempt", p.attempt), Report: report})
	case "kill":
		p.handle(KillBegan{Attempt: c.number("attempt", p.attempt)})
	case "kill-launcher":
		p.handle(LauncherKilled{Attempt: p.attempt})
	case "end":
		p.handle(AttemptEnded{Attempt: p.attempt})
	case "spares":
		p.handle(SparesRequested{BadNodes: []string{c.subject}, EnoughNodes: !c.has("too-few")})
	case "close":
		p.handle(Closed{})
	case "ask":
		fmt.Fprintf(&p.output, "    %s\n", p.answer(c))
	default:
		p.t.Fatalf("unknown command %q", c.verb)
	}
}

func (p *player) duration(c command) time.Duration {
	duration, err := time.ParseDuration(c.subject)
	if err != nil {
		p.t.Fatal(err)
	}
	return duration
}

func (p *player) node(c command) *scriptedNode {
	if p.nodes[c.subject] == nil {
		p.t.Fatalf("the node %q has not joined", c.subject)
	}
	return p.nodes[c.subject]
}

func (p *player) beginRun(c command) {
	topologies := map[string]Topology{
		"one-node": OneNode, "inner-agents": InnerAgents, "peers": Peers, "leaderless": Leaderless,
	}
	p.size = c.number("size", 1)
	config := Config{
		Topology:            topologies[c.subject],
		Self:                Identity{Version: "1.0", Node: "leader", Size: 1},
		Address:             c.options["address"],
		Binary:              "/opt/stepwatch",
		StartsTasksTogether: c.has("srun"),
		KillsTasksOnTERM:    c.has("srun"),
		CannotRestartReason: c.options["cannot-restart"],
	}
	if config.Topology == Peers {
		config.Self.Size = p.size
	}
	p.machine = New(config)
	p.now = startOfRun
	p.attempt = 0
	p.nodes = map[string]*scriptedNode{"leader": {member: p.machine.own()}}
	p.names = map[ID]string{Own: "leader"}
	p.launch()
}

func (p *player) launch() {
	p.attempt++
	p.handle(AttemptBegan{Attempt: p.attempt})
}

// join takes the agent's index from the last digit of its name, unless the command gives an index.
func (p *player) join(c command) {
	effects := p.handle(JoinRequested{Agent: Identity{
		Version:   c.text("version", "1.0"),
		Instance:  c.text("instance", c.subject),
		Node:      c.text("node", c.subject),
		Index:     c.number("index", int(c.subject[len(c.subject)-1]-'0')),
		Size:      c.number("size", p.size),
		SlurmStep: c.options["step"],
		Attempt:   c.number("attempt", p.attempt),
		GPUs:      c.options["gpus"],
	}})
	for _, effect := range effects {
		if admission, admitted := effect.(Admit); admitted {
			p.nodes[c.subject] = &scriptedNode{member: admission.Member}
			p.names[admission.Member.ID] = c.subject
			p.handle(Connected{Member: admission.Member.ID, WelcomedAt: p.now})
		}
	}
}

func updateReport(report Report, c command) Report {
	if c.has("afresh") {
		report = Report{}
	}
	if c.has("exit") {
		report.CommandExited = true
		report.ExitCode = c.number("exit", 0)
	}
	for option, field := range map[string]*bool{
		"stepped":   &report.Stepped,
		"finished":  &report.ProcessesGone,
		"survivors": &report.HasSurvivors,
		"cancelled": &report.Cancelled,
		"blocked":   &report.LaunchBlocked,
		"mpi":       &report.UsedMPI,
		"fault":     &report.HasFatalFault,
	} {
		*field = *field || c.has(option)
	}
	return report
}

func (p *player) wait(duration time.Duration) {
	for range duration / tickPeriod {
		p.now = p.now.Add(tickPeriod)
		for _, agent := range p.machine.Agents() {
			if !agent.disconnected() && !p.nodes[p.names[agent.ID]].frozen {
				p.handle(Answered{Member: agent.ID, CalledAt: p.now})
			}
		}
		p.handle(Ticked{})
	}
}

// handle prints the effects of an event, except for CheckExit, which it answers.
func (p *player) handle(event Event) []Effect {
	effects := p.machine.Handle(p.now, event)
	for _, effect := range effects {
		if check, isCheck := effect.(CheckExit); isCheck {
			evidence := p.nodes[p.names[check.Member]].evidence
			evidence.Member = check.Member
			p.handle(evidence)
		} else {
			fmt.Fprintf(&p.output, "    %v %s\n", p.now.Sub(startOfRun), p.describe(effect))
		}
	}
	return effects
}

func (p *player) describe(effect Effect) string {
	switch e := effect.(type) {
	case Admit:
		return fmt.Sprintf("Admit as member %d", e.Member.ID)
	case Refuse:
		if e.AttemptOver {
			return "Refuse, and end its command: " + e.Reason
		}
		return "Refuse: " + e.Reason
	case Drop:
		return "Drop " + p.names[e.Member]
	case SetPresence:
		return fmt.Sprintf("%s is %v", p.names[e.Member], e.Presence)
	case Dismiss:
		if e.ProbeFirst {
			return "Probe and dismiss " + p.names[e.Member]
		}
		return "Dismiss " + p.names[e.Member]
	case Exclude:
		return fmt.Sprint("Exclude ", e.Nodes)
	case Warn:
		return "Warn: " + e.Message
	}
	return fmt.Sprintf("%#v", effect)
}

func (p *player) answer(c command) string {
	m := p.machine
	switch c.subject {
	case "exit":
		exit, decided := m.Exit(p.now)
		if !decided {
			return "not decided"
		}
		return fmt.Sprintf("%+v", exit)
	case "first-to-fail":
		return p.list(m.FirstToFail())
	case "all-done":
		return fmt.Sprint(m.AllDone())
	case "restart":
		if reason := m.CannotRestartReason(); reason != "" {
			return "no: " + reason
		}
		return "yes"
	case "lost":
		return fmt.Sprint(m.LostNodes())
	case "excluded":
		return fmt.Sprint(m.ExcludedNodes())
	case "signal":
		route := m.RouteSignal(c.has("TERM"))
		return fmt.Sprintf("own command: %v, agents: %s", route.OwnCommand, p.list(route.Agents...))
	case "to-kill":
		return p.list(m.ToKill(c.has("leftovers"))...)
	case "to-probe":
		return p.list(m.ToProbe()...)
	case "to-dismiss":
		return p.list(m.ToDismiss(c.number("exit", 0))...)
	case "coverage":
		return fmt.Sprintf("%+v", m.CoverageOf(m.Members()))
	case "absence":
		return fmt.Sprintf("%q", p.nodes[c.options["of"]].member.Absence(false))
	}
	p.t.Fatalf("unknown question %q", c.subject)
	return ""
}

func (p *player) list(members ...*Member) string {
	var names []string
	for _, member := range members {
		if member != nil {
			names = append(names, p.names[member.ID])
		}
	}
	return fmt.Sprint(names)
}
