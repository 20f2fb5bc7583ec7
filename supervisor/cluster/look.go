package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

const (
	// With more members than restAbove, looks are further apart, so that they take a bounded share of a core.
	restAbove = 256
	// maxWholeSamples is the most agents that send their whole samples, with which a replay can repeat their work.
	maxWholeSamples = 16
)

// Look samples all nodes. Each compares its sample with its last one, unless fresh is set.
func (a *Attempt) Look(ctx context.Context, fresh bool) diagnose.Look {
	return a.look(ctx, Request{Fresh: fresh})
}

// Snapshot samples all nodes without any effect on later looks.
func (a *Attempt) Snapshot(ctx context.Context) diagnose.Look {
	return a.look(ctx, Request{Aside: true})
}

// Number is the attempt's number as the nodes know it.
func (a *Attempt) Number() int { return a.request(Request{}).Attempt }

func (a *Attempt) look(ctx context.Context, request Request) diagnose.Look {
	members, request := a.all(), a.request(request)
	request.Whole = len(members)-1 <= maxWholeSamples && !request.Aside
	if !request.Fresh && !request.Aside && len(members) > restAbove {
		time.Sleep(time.Duration(len(members)) * time.Millisecond)
	}
	seen := newLibrary()
	look := diagnose.Look{Nodes: make([]diagnose.NodeLook, len(members))}
	each(members, func(i int, m *member) {
		a.mu.Lock()
		over := m.station == nil && m.done()
		a.mu.Unlock()
		if over {
			return
		}
		summary, err := call(ctx, a.Leader, m, "Look", (*NodeService).look, request)
		seen.unpack(&summary)
		look.Nodes[i] = diagnose.NodeLook{
			Answered: err == nil, Evidence: summary.Evidence, Work: summary.Work, WholeSample: summary.Whole,
			Launching: summary.Launching, ProgressUnread: summary.Pulse.Unread,
		}
		a.take(m, summary.Pulse)
	})

	a.mu.Lock()
	defer a.mu.Unlock()
	// Once its agents have all gone, a script is on its own again.
	look.ManyNodes = a.peers() || slices.ContainsFunc(members[1:], func(m *member) bool { return m.presence == silent || !m.done() })
	look.LeaderExited = a.agent != nil && a.agent.leaderExited.Load()
	if look.ManyNodes {
		look.RanksOutOfSight = a.missing() > 0 || a.progressIsOutOfSight()
	} else { // the job's steps may all be counted on other nodes
		look.RanksOutOfSight = a.agent != nil && members[0].steps == 0
	}
	for i, m := range members {
		n := &look.Nodes[i]
		n.Name, n.ClockSkew, n.Remote, n.LauncherOnly = m.Node, m.skew, m.station == nil, i == 0 && look.ManyNodes && !a.peers()
		switch {
		case m.presence == silent:
			n.Absence = diagnose.NodeSilent
		case n.Answered:
		case m.pulse.Remains != nil:
			n.Absence = diagnose.NodeFinished
			exit := m.pulse.Remains.Exit.Evidence
			n.Evidence = diagnose.Evidence{RankExits: exit.RankExits, WorldSize: exit.WorldSize}
		case m.killed:
			n.Absence = diagnose.NodeKilled
		case m.presence == departed:
			n.Absence = diagnose.NodeExited
		}
	}
	return look
}

// progressIsOutOfSight reports whether the job's steps may all be counted on nodes that have gone silent. A
// lack of steps is then no sign of a stall. It needs the lock.
func (a *Attempt) progressIsOutOfSight() bool {
	var anySilent, silentHasStepped, anyAnswers bool
	for _, m := range a.workers() {
		switch {
		case m.presence == silent:
			anySilent = true
			silentHasStepped = silentHasStepped || m.steps > 0
		case m.failed():
			return false
		case m.done():
		case m.steps > 0:
			return false
		default:
			anyAnswers = true
		}
	}
	return silentHasStepped || anySilent && !anyAnswers
}

// Collect runs --collect for some processes, each on its own node. stdin returns the standard input for a node.
func (a *Attempt) Collect(ctx context.Context, cause diagnose.Cause, chosen []stacks.Process, stdin func([]stacks.Process) []byte) (all []record.Collected) {
	var mu sync.Mutex
	each(a.all(), func(_ int, m *member) {
		own := slices.DeleteFunc(slices.Clone(chosen), func(p stacks.Process) bool { return p.Host != "" && p.Host != m.Node })
		if len(own) == 0 {
			return
		}
		request := node.CollectRequest{Cause: cause, Stdin: stdin(own)}
		for _, p := range own {
			request.Processes = append(request.Processes, stacks.Process{PID: p.PID, Rank: p.Rank})
		}
		collected, _ := call(ctx, a.Leader, m, "Collect", (*NodeService).Collect, a.request(Request{Collect: &request}))
		mu.Lock()
		defer mu.Unlock()
		all = append(all, collected...)
	})
	slices.SortStableFunc(all, func(x, y record.Collected) int { return x.Rank - y.Rank })
	return all
}
