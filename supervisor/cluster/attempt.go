package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

// launcherPatience is how long a launcher gets to exit by itself once its agents have.
const launcherPatience = 3 * time.Second

// Attempt is one start of the job on all nodes. The leader's lock guards what changes.
type Attempt struct {
	*Leader
	number int
	local  *run
	// ending means that the kill has begun, so no agent may join.
	ending bool
	// launcherKilled means that we have had to end the launcher of the inner agents.
	launcherKilled bool
	source         node.StepSource // of the step that we report
	step           int64
}

// Launch starts the job. If that fails, it returns the exit code for it too. All nodes of the last
// attempt have said that its processes are gone by now.
//
// Launch can block on a hung file system. Signal and Close may be called meanwhile, and do not wait. If a
// signal ends the job, Launch returns within launchGrace, with an attempt that has exited by that signal.
func (l *Leader) Launch(number int) (*Attempt, int, error) {
	a := &Attempt{Leader: l, number: number}
	l.mu.Lock()
	if l.attempt = a; !l.peers() {
		l.forget()
	}
	for _, m := range l.members {
		m.tenure = tenure{}
	}
	excluded := l.excluded
	l.mu.Unlock()

	switch own := l.station; {
	case l.agent != nil:
		l.mu.Lock()
		l.offset = own.current().state.Attempt - number
		l.mu.Unlock()
	case l.peers() && l.config.RefuseUnhealthyNode && number == 1 && own.baseline.Fault().Found():
		l.listening.Do(l.open)
		own.recordFailedLaunch(number, machine.ExitCordoned, own.baseline.Fault())
	default:
		admits := l.peers() || startsAgents(l.config.Node.Command)
		if admits {
			l.listening.Do(l.open)
		}
		command, env := l.config.Node.Command, []string(nil)
		if l.srun != nil {
			command = l.srun.command(l.self, excluded)
			env = l.srun.variables(l.self)
			warning := l.srun.warning(l.self)
			if number == 1 && warning != "" {
				l.warn("%s", warning)
			}
		}
		if contact := l.contact; admits && !l.peers() {
			contact.Attempt = number
			data, _ := json.Marshal(contact)
			env = append(env, ContactVariable+"="+string(data))
		}
		code, err := own.launch(number, command, env...).wait()
		if err != nil && !l.peers() {
			return nil, code, err
		}
		if err != nil {
			l.config.Node.Warn(err)
		}
		a.order(l.all()[1:], "Launch", (*NodeService).Launch, Request{})
	}
	a.local = l.station.current()
	go a.listenLocally(l.all()[0])
	return a, 0, nil
}

// listenLocally hears of our own command's end at once. Its progress is taken by Poll.
func (a *Attempt) listenLocally(m *member) {
	for {
		pulse := m.station.pulse(a.local)
		if a.take(m, pulse); pulse.Remains != nil {
			return
		}
		select {
		case <-a.local.changed:
		case <-a.gone:
			return
		}
	}
}

func (a *Attempt) request(request Request) Request {
	a.mu.Lock()
	defer a.mu.Unlock()
	request.Attempt = a.number + a.offset
	request.ID = rand.Uint64()
	return request
}

// Local is the attempt on our own node, or nil if its command never started.
func (a *Attempt) Local() *node.Attempt { return a.local.job }

// JobUpdate is what has happened on all nodes.
type JobUpdate struct {
	// Progress is that since the last call, and Phase the timeout that the job's phases ask for.
	Progress []machine.Progressed
	Phase    *time.Duration
	// Origin is the number of steps that were done before the attempt's first, if that is known.
	Origin *int64
	// Fatal tells of a fault of the hardware with which the attempt cannot go on.
	Fatal probes.Fault
	// Signal is one that a peer has received from its scheduler.
	Signal syscall.Signal
}

// Poll merges the members' pulses.
func (a *Attempt) Poll() (news JobUpdate) {
	a.take(a.all()[0], a.station.pulse(a.local))
	a.mu.Lock()
	defer a.mu.Unlock()
	originDoubted := false
	for i, m := range a.members {
		pulse := &m.pulse
		for _, progress := range m.news {
			// Numbers from a weaker source would not compare: the launcher's output has the agents' lines.
			if progress.Kind >= machine.ProgressBar && pulse.Source >= a.source {
				a.source, a.step = pulse.Source, progress.Step
			}
			progress.Attempt, progress.Step = a.number, a.step
			news.Progress = append(news.Progress, progress)
		}
		m.news = m.news[:0]
		if pulse.Phase.Set && !m.done() {
			news.Phase = node.Longer(news.Phase, pulse.Phase.Pointer())
		}
		if pulse.Origin.Set && pulse.Source >= a.source && (news.Origin == nil || pulse.Origin.Value > *news.Origin) {
			news.Origin = pulse.Origin.Pointer()
		}
		if pulse.Source > 0 && pulse.Source >= a.source && !pulse.Origin.Set {
			originDoubted = true
		}
		if pulse.Fatal.Found() && !news.Fatal.Found() {
			news.Fatal = pulse.Fatal
			if a.spread() {
				news.Fatal.Host = m.Node
			}
		}
		if i > 0 && a.peers() && pulse.Notices > m.notices {
			m.notices, news.Signal = pulse.Notices, cmp.Or(news.Signal, syscall.SIGUSR1)
		}
		if i > 0 && a.peers() && pulse.Cancelled != 0 {
			news.Signal = pulse.Cancelled
		}
	}
	// One node may report origin 0 because it saw nothing loaded. Ignore that origin if another node is unsure of
	// its own, since that node may have resumed.
	if originDoubted && news.Origin != nil && *news.Origin <= 0 {
		news.Origin = nil
	}
	return news
}

// Ranks tells where each rank was at its node's last pulse.
func (a *Attempt) Ranks() map[int]node.RankStatus {
	a.mu.Lock()
	defer a.mu.Unlock()
	seats := map[int]node.RankStatus{}
	for _, m := range a.workers() {
		for _, seat := range m.pulse.Ranks {
			seat.Node = m.Node
			seats[seat.Rank] = seat
		}
	}
	return seats
}

// spread reports whether the job has more than our own station. It needs the lock.
func (a *Attempt) spread() bool { return len(a.members) > 1 || a.peers() }

// on says where something is, if there is a choice. It needs the lock.
func (a *Attempt) on(m *member, text string) string {
	if a.spread() {
		return m.Node + ": " + text
	}
	return text
}

// workers are the members that have the job's ranks. It needs the lock.
func (a *Attempt) workers() []*member {
	if len(a.members) > 1 && !a.peers() {
		return a.members[1:]
	}
	return a.members
}

// missing counts the agents that were started and have not joined. It needs the lock.
func (a *Attempt) missing() int {
	if !a.spread() {
		return 0
	}
	workers := a.workers()
	return max(workers[len(workers)-1].Size-len(workers), 0)
}

// AwaitExit returns the job's exit code, unless it cannot be killed. Of peers that is the first failure,
// or 0 once all have succeeded.
func (a *Attempt) AwaitExit() (code int, exited bool) {
	a.await(func() bool {
		own := a.members[0]
		if exited = own.pulse.Exit != nil; exited {
			code = own.pulse.Exit.Code
		}
		if !a.peers() {
			return exited || own.done()
		}
		if a.missing() > 0 && exited && time.Since(own.exited) < unmetPatience && own.pulse.Cancelled == 0 {
			return false
		}
		if first := a.firstToFail(); first != nil {
			if code, exited = 128+int(syscall.SIGKILL), true; first.pulse.Exit != nil {
				code = first.pulse.Exit.Code
			}
			return true
		}
		return !slices.ContainsFunc(a.members, func(m *member) bool { return m.pulse.Exit == nil && !m.done() })
	})
	return code, exited
}

// firstToFail returns the first worker whose command has exited with an error, or that was killed together
// with its command. It needs the lock.
func (a *Attempt) firstToFail() (first *member) {
	ended := func(m *member) time.Time { return cmp.Or(m.exited, m.heard) }
	for _, m := range a.workers() {
		if (m.failed() || m.pulse.Exit == nil && m.killed) && (first == nil || ended(m).Before(ended(first))) {
			first = m
		}
	}
	return first
}

// KillOptions says how an attempt is ended.
type KillOptions struct {
	// Leftovers means that the command has exited, and only what it has left behind is ended.
	Leftovers bool
	// RunDir is the run directory, in which each node of many leaves its whole snapshot.
	RunDir string
	// Cause and Stepped describe the failure, for the probe of the nodes whose agents end with the attempt.
	Cause   diagnose.Cause
	Stepped bool
}

// Kill ends the processes on all nodes. Inner agents go first and are probed, since they end with their launcher.
func (a *Attempt) Kill(options KillOptions) {
	request := Request{Leftovers: options.Leftovers, Dir: options.RunDir, Cause: options.Cause, Stepped: options.Stepped}
	a.mu.Lock()
	a.ending = true
	own := a.members[:1]
	agents := a.members[1:]
	targets := a.members
	if a.peers() && request.Leftovers && a.firstToFail() == nil {
		// All commands that we know of have succeeded. A peer that is cut off may still be finishing.
		targets = slices.DeleteFunc(slices.Clone(targets), func(m *member) bool { return m.pulse.Exit == nil })
	}
	a.mu.Unlock()
	if len(agents) == 0 {
		request.Dir = "" // the incident has it all
	}
	if a.peers() || len(agents) == 0 {
		a.tell(targets, "Kill", (*NodeService).Kill, request)
		return
	}
	a.tell(agents, "Kill", (*NodeService).Kill, request)
	a.await(func() bool { return !slices.ContainsFunc(agents, func(m *member) bool { return !m.done() }) })
	probers := a.probers(agents)
	each(agents, func(_ int, m *member) {
		if probers[m] {
			a.probe(m, request)
		}
	})
	each(agents, func(_ int, m *member) { a.settle(m, request, false) })
	began := time.Now()
	a.await(func() bool { return own[0].pulse.Exit != nil || time.Since(began) > launcherPatience })
	a.mu.Lock()
	a.launcherKilled = own[0].pulse.Exit == nil
	a.mu.Unlock()
	request.Dir = ""
	request.Leftovers = true
	a.tell(own, "Kill", (*NodeService).Kill, request)
}

// settle dismisses an inner agent whose processes are gone, and probes its node first if it has failed.
func (a *Attempt) settle(m *member, request Request, failed bool) {
	m.settling.Do(func() {
		if failed {
			a.probe(m, request)
		}
		a.tell([]*member{m}, "Dismiss", (*NodeService).Dismiss, Request{})
	})
}

// Release leaves the remaining processes running.
func (a *Attempt) Release() {
	if !a.peers() { // each peer releases its own as its command exits
		a.order(a.all()[:1], "Release", (*NodeService).Release, Request{})
	}
}

// AwaitResult returns once no node that answers has a process left but survivors.
func (a *Attempt) AwaitResult() AttemptResult {
	a.await(func() bool { return !slices.ContainsFunc(a.members, a.unsettled) })
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ending = true
	return a.result()
}

// Pace asks all ranks at one moment how many collectives they have issued. In a large job the answers
// would be too many, and too far apart.
func (a *Attempt) Pace(ctx context.Context) map[int]diagnose.PythonState {
	const most = 32
	members, merged := a.all(), map[int]diagnose.PythonState{}
	if len(members) > most {
		return merged
	}
	var mu sync.Mutex
	request := a.request(Request{})
	each(members, func(_ int, m *member) {
		insights, _ := call(ctx, a.Leader, m, "Pace", (*NodeService).Pace, request)
		mu.Lock()
		defer mu.Unlock()
		maps.Copy(merged, insights)
	})
	return merged
}
