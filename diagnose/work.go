package diagnose

import (
	"fmt"
	"slices"
	"time"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

const (
	// busyShare is the part of the time for which a thread must be runnable to count as busy.
	busyShare = 0.15
	// These rates, in bytes a second, lie above what logging and monitoring cause.
	readRate   = 256 << 10
	storeRate  = 32 << 10
	growthRate = 1 << 20
	// A tracker's memory is bounded. Only work can fill it, so forgetting hides no stall.
	maxSeen = 1 << 16
	// rankReplacementTime is how long torchrun may take to replace its ranks. It first waits 30 s for their end.
	rankReplacementTime = 45 * time.Second
)

// WorkTracker tells work from waiting over one stretch without progress. CPU time does not tell them
// apart, since waiters spin, and neither does change, since pollers go round in circles. What does is
// novelty: work keeps meeting places, offsets and values that it has not met before.
type WorkTracker struct {
	last    Evidence
	seen    map[any]struct{}
	peakRSS map[int]uint64
	// unsettled holds the threads whose wait was entered with new variables at the last sample.
	unsettled map[int]bool
}

// Observe takes the next sample.
func (t *WorkTracker) Observe(e Evidence) Work {
	first := t.seen == nil
	if first || len(t.seen) > maxSeen {
		t.seen, t.peakRSS, t.unsettled = map[any]struct{}{}, map[int]uint64{}, map[int]bool{}
	}
	before := map[int]stacks.Process{}
	for _, p := range t.last.Processes {
		before[p.PID] = p
	}
	work := Work{Activity: Idle, Reason: e.GPUWork}
	owner, busy, rankOf := owners(e.Processes), map[int]bool{}, map[int]int{}
	for _, p := range e.Processes {
		rankOf[p.PID] = p.Rank
		c := comparison{WorkTracker: t, now: p, before: before[p.PID], rank: rankOf[owner[p.PID]], elapsed: e.Time.Sub(t.last.Time)}
		if sign := c.sign(e.PythonStates[p.PID]); sign != "" {
			busy[owner[p.PID]] = true
			if work.Reason == "" {
				work.Reason = fmt.Sprintf("pid %d (%s) %s", p.PID, p.Name, sign)
			}
		}
	}
	t.last = e

	switch {
	case !e.ReplaceableRankMissingSince.IsZero() && e.Time.Sub(e.ReplaceableRankMissingSince) < rankReplacementTime:
		return Work{Activity: Working, Reason: "torchrun is replacing its ranks"}
	case AllStopped(e.Processes):
		return Work{Activity: Suspended}
	case first:
		return Work{Activity: ActivityUnknown}
	case work.Reason != "":
		work.Activity = Working
	}
	for _, r := range liveRanks(e) {
		if !busy[r.process.PID] && !r.waiting() && (r.kind != onDevice || e.GPUWork == "") {
			work.IdleRanks = append(work.IdleRanks, r.number)
		}
	}
	return work
}

// AllStopped reports whether all ranks are stopped, or a debugger holds one of them.
func AllStopped(processes []stacks.Process) bool {
	ranks := slices.DeleteFunc(slices.Clone(processes), func(p stacks.Process) bool { return p.Rank == launcher.NoRank || isDead(p) })
	if len(ranks) == 0 {
		ranks = processes
	}
	return slices.ContainsFunc(ranks, func(p stacks.Process) bool { return p.State == "t" }) ||
		len(ranks) > 0 && !slices.ContainsFunc(ranks, func(p stacks.Process) bool { return p.State != "T" })
}

// novel reports whether a fact is new, and remembers it.
func (t *WorkTracker) novel(fact any) bool {
	_, seen := t.seen[fact]
	t.seen[fact] = struct{}{}
	return !seen
}

// The facts that a tracker remembers.
type (
	offsetFact struct {
		path   string
		offset int64
	}
	siteFact struct {
		rank       int // and not the pid, which is a new one each time that a script polls with sleep
		name, site string
	}
	valueFact struct {
		thread int
		value  uint64
	}
	countFact struct {
		pid    int
		group  string
		number int64
	}
)

// comparison is one process at two moments. A new process has an empty before.
type comparison struct {
	*WorkTracker
	now, before stacks.Process
	rank        int // the one that it belongs to
	elapsed     time.Duration
}

// sign returns a sign of work, or "". It goes through all the evidence, so that all is remembered.
func (c comparison) sign(insight PythonState) (sign string) {
	found := func(text string) {
		if sign == "" {
			sign = text
		}
	}
	for group, number := range insight.Joined {
		// A rank that could not answer before has made no headway by answering now.
		answered := c.last.PythonStates[c.now.PID].Joined != nil
		if c.novel(countFact{c.now.PID, group, number}) && answered {
			found("issues collectives")
		}
	}
	found(c.files())
	runnable := map[int]time.Duration{}
	for _, thread := range c.before.Threads {
		runnable[thread.ID] = thread.Runnable
	}
	for i, thread := range c.now.Threads {
		found(c.thread(thread, thread.Runnable-runnable[thread.ID], i == 0))
	}
	if c.share(c.now.Usage.ChildCPU-c.before.Usage.ChildCPU) >= 2*busyShare {
		found("runs busy children")
	}
	if peak := c.peakRSS[c.now.PID]; c.now.RSS > peak {
		if c.peakRSS[c.now.PID] = c.now.RSS; peak > 0 && c.rate(peak, c.now.RSS) >= growthRate {
			found("fills its memory")
		}
	}
	return sign
}

func (c comparison) share(d time.Duration) float64 { return d.Seconds() / c.elapsed.Seconds() }

func (c comparison) rate(before, now uint64) float64 {
	return (float64(now) - float64(before)) / max(c.elapsed.Seconds(), 1)
}

func (c comparison) files() (sign string) {
	logs := false
	for _, file := range c.now.Usage.Files {
		if file.FD == 1 || file.FD == 2 || logFile.Matches(file.Path) {
			logs = logs || c.novel(offsetFact{file.Path, file.Offset})
		} else if c.novel(offsetFact{file.Path, file.Offset}) && file.Offset > 0 {
			sign = "moves through " + file.Path
		}
	}
	switch {
	case sign != "" || c.before.PID == 0: // starting a program reads files, whatever it then does
		return sign
	case c.rate(c.before.Usage.Read, c.now.Usage.Read) >= readRate:
		return "reads data"
	case !logs && c.rate(c.before.Usage.Stored, c.now.Usage.Stored) >= storeRate:
		return "writes files"
	}
	return ""
}

func (c comparison) thread(thread stacks.Thread, runnable time.Duration, main bool) string {
	busy := c.share(runnable) >= busyShare
	if !busy && !main {
		return ""
	}
	s := stanceOf(thread)
	// A poller that happens to be caught awake is not going anywhere, and neither is a spinner.
	settled := thread.State != "R" || s.waits()
	moved := main && settled && len(thread.Frames) > 0 && c.novel(siteFact{c.rank, c.now.Name, s.site()})
	// The registers of a known wait are no evidence: they are full of clock readings.
	computes := !s.waits() && c.meetsNewValues(thread) && busy
	switch {
	case main && c.callsAgain(s):
		return "goes from one " + s.operation + " to the next"
	case moved:
		return "has moved on to " + s.String()
	case computes:
		return "computes in " + s.String()
	}
	return ""
}

// meetsNewValues tells a computation from a spin, whose registers go through the same few values. A
// thread that could not be sampled gets the benefit of the doubt.
func (c comparison) meetsNewValues(thread stacks.Thread) bool {
	fresh := 0
	for _, sample := range thread.Samples {
		known := len(c.seen)
		for _, value := range sample {
			c.novel(valueFact{thread.ID, value})
		}
		if len(c.seen) > known {
			fresh++
		}
	}
	return fresh >= 2 || len(thread.Samples) < 3
}

// callsAgain spots a native loop that spends nearly all its time in one blocking collective: the
// caller's variables keep changing.
func (c comparison) callsAgain(s stance) bool {
	if s.kind != collective || s.open || s.outer+1 >= len(s.thread.Frames) || !s.thread.Frames[s.outer+1].Native {
		return false
	}
	was, is := c.unsettled[s.thread.ID], c.novel(valueFact{-s.thread.ID, s.thread.Frames[s.outer+1].Locals})
	c.unsettled[s.thread.ID] = is
	return was && is
}
