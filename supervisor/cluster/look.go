package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/record"
)

const (
	// maxKept bounds the ranks whose processes an incident of many nodes holds. Each node has the rest.
	maxKept = 64
	// With more members than restAbove, looks are further apart, so that they take a bounded share of a core.
	restAbove = 256
)

// Look samples all nodes, and returns what it would make of a stall, and whether the job is working.
// After a panic the activity is diagnose.Unseen, which never gets a job killed.
func (a *Attempt) Look(ctx context.Context, request Request) (incident record.Incident, work diagnose.Work) {
	finished := probes.Guard("diagnosing the job", func() { incident, work = a.look(ctx, request) })
	if !finished {
		incident = record.NewIncident(diagnose.Diagnosis{Cause: diagnose.Unknown, Summary: "the diagnosis has failed"}, nil)
		incident.Attempt = a.number + a.offset
		incident.Host = a.config.Node.Name
	}
	return incident, work
}

func (a *Attempt) look(ctx context.Context, request Request) (record.Incident, diagnose.Work) {
	members, request := a.all(), a.request(request)
	if !request.Fresh && !request.Aside && len(members) > restAbove {
		time.Sleep(time.Duration(len(members)) * time.Millisecond)
	}
	seen := newLibrary()
	summaries, answered := make([]Summary, len(members)), make([]bool, len(members))
	each(members, func(i int, m *member) {
		a.mu.Lock()
		over := m.station == nil && m.done()
		a.mu.Unlock()
		if over {
			return
		}
		summary, err := call(ctx, a.Leader, m, "Look", (*Station).look, request)
		seen.unpack(&summary)
		summaries[i], answered[i] = summary, err == nil
		a.take(m, summary.Pulse)
	})

	sample, work, spread := a.combine(members, summaries, answered)
	incident := record.NewIncident(diagnose.Stall(sample.Evidence), sample.Processes)
	incident.Attempt, incident.Host, incident.Phases = a.number+a.offset, a.config.Node.Name, sample.Phases
	if spread {
		narrow(&incident)
	}
	if a.agent != nil && a.agent.leaderExited.Load() { // the leader's ranks have ended with the leader
		incident.Elsewhere = false
	}
	return incident, work
}

// combine returns the sample of the whole job, and reports whether that sample is of several stations.
func (a *Attempt) combine(members []*member, summaries []Summary, answered []bool) (sample node.Sample, work diagnose.Work, spread bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// Once its agents have all gone, a script is on its own again.
	if a.peers() || slices.ContainsFunc(members[1:], func(m *member) bool { return m.presence == silent || !m.done() }) {
		sample, work = a.merge(members, summaries, answered)
		return sample, work, true
	}
	sample = summaries[0].Sample
	if a.agent != nil && members[0].steps == 0 { // the job's steps may all be counted on other nodes
		sample.Partial = true
	}
	return sample, summaries[0].Work, false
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

// merge joins the members' samples into that of one machine. It needs the lock.
func (a *Attempt) merge(members []*member, summaries []Summary, answered []bool) (all node.Sample, work diagnose.Work) {
	all = node.Sample{Phases: map[int]string{}, Evidence: diagnose.Evidence{
		Time: time.Now(), Interactive: summaries[0].Interactive, Insights: map[int]diagnose.Insight{}, Devices: map[int]string{},
	}}
	work.Activity = diagnose.Idle
	var lost []*member
	var unanswered bool
	for i, m := range members {
		s := summaries[i]
		switch {
		case m.presence == silent:
			lost = append(lost, m)
		case !answered[i] && m.pulse.Remains != nil:
			s.Gone, s.World = m.pulse.Remains.Gone, m.pulse.Remains.World
		case !answered[i] && m.killed:
			all.Vanished = append(all.Vanished, m.Node)
		case !answered[i] && m.presence == departed:
			lost = append(lost, m)
		case !answered[i]:
			all.Partial = true
			unanswered = true
		}
		if i == 0 && !a.peers() { // only the launcher, whose work counts all the same
			s.Evidence, s.Work.IdleRanks = diagnose.Evidence{OutputBlocked: s.OutputBlocked}, nil
		}
		if s.Fault != "" {
			s.Fault = a.on(m, s.Fault)
		}
		all.Add(i, m.Node, m.skew, s.Evidence)
		maps.Copy(all.Phases, s.Phases)
		work.IdleRanks = append(work.IdleRanks, s.Work.IdleRanks...)
		if s.Work.Activity == diagnose.Working && work.Activity != diagnose.Working {
			work.Activity, work.Reason = diagnose.Working, a.on(m, s.Work.Reason)
		} else if answered[i] && s.Work.Activity == diagnose.Unseen && work.Activity == diagnose.Idle {
			work.Activity = diagnose.Unseen
		}
	}
	slices.SortStableFunc(all.Gone, func(x, y diagnose.Departure) int { return x.Time.Compare(y.Time) })
	if unanswered && work.Activity == diagnose.Idle { // that node may be working
		work.Activity = diagnose.Unseen
	}
	all.Lost = nodesOf(lost)
	all.Partial = all.Partial || a.missing() > 0 || a.progressIsOutOfSight()
	if !all.Partial && len(lost) == 0 && holdsAllRanks(all.Evidence) {
		all.Local = all.World
	}
	if diagnose.AllStopped(all.Processes) {
		work = diagnose.Work{Activity: diagnose.Suspended}
	}
	return all, work
}

// holdsAllRanks reports whether every rank is, or was, on one of our nodes.
func holdsAllRanks(e diagnose.Evidence) bool {
	count := len(e.Gone)
	for _, p := range e.Processes {
		if p.Rank != probes.NoRank {
			count++
		}
	}
	return count >= e.World
}

// narrow gives an incident its culprit's node and real pids, and keeps the processes that tell most.
func narrow(incident *record.Incident) {
	wanted := map[int]bool{}
	for _, g := range incident.Groups {
		for _, rank := range g.Ranks {
			wanted[rank] = true
		}
	}
	if len(wanted) > maxKept {
		clear(wanted)
	}
	for _, rank := range incident.Culprits[:min(len(incident.Culprits), maxKept)] {
		wanted[rank] = true
	}
	for i, g := range incident.Groups {
		wanted[g.Ranks[0]] = wanted[g.Ranks[0]] || i < maxKept
	}
	var kept []stacks.Process
	owned := map[int]bool{}
	for _, p := range incident.Processes {
		if wanted[p.Rank] || p.Rank == probes.NoRank && owned[p.Parent] {
			owned[p.PID] = true
			p.PID, p.Parent = diagnose.RealPID(p.PID), diagnose.RealPID(p.Parent)
			kept = append(kept, p)
		}
	}
	incident.Processes, incident.Host = kept, cmp.Or(incident.Node, incident.Host)
}

// Collect runs --collect on the nodes of the ranks that it is for.
func (a *Attempt) Collect(ctx context.Context, incident record.Incident) (all []record.Collected) {
	if a.config.Node.Collect == "" {
		return nil
	}
	chosen := node.ToCollect(incident)
	var mu sync.Mutex
	each(a.all(), func(_ int, m *member) {
		own := incident
		own.Processes = slices.DeleteFunc(slices.Clone(chosen), func(p stacks.Process) bool { return p.Host != "" && p.Host != m.Node })
		if len(own.Processes) == 0 {
			return
		}
		collected, _ := call(ctx, a.Leader, m, "Collect", (*Station).Collect, a.request(Request{Incident: &own}))
		mu.Lock()
		defer mu.Unlock()
		all = append(all, collected...)
	})
	slices.SortStableFunc(all, func(x, y record.Collected) int { return x.Rank - y.Rank })
	return all
}
