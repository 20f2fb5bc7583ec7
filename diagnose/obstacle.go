package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// maxShown bounds the workers or threads of a culprit that the notes show.
const maxShown = 4

// obstacle is what holds up a rank that waits for no other.
type obstacle struct {
	cause Cause
	stance
}

var causes = map[kind]Cause{readingInput: InputWait, locking: Lock, onStorage: Storage, loading: Dataloader, onDevice: DeviceHang}

func obstacleOf(r *rank) obstacle {
	if r.stopped() {
		return obstacle{RankStuck, r.stance}
	}
	if cause, specific := causes[r.kind]; specific {
		return obstacle{cause, r.stance}
	}
	// The main thread may be waiting for a thread or a child that is the one to be blocked.
	for _, p := range append([]stacks.Process{r.process}, r.children...) {
		for _, thread := range p.Threads {
			if s := stanceOf(thread); s.kind == locking || s.kind == onStorage || s.kind == readingInput && s.promptsOnTerminal() {
				return obstacle{causes[s.kind], s}
			}
		}
	}
	return obstacle{RankStuck, r.stance}
}

// promptsOnTerminal reports whether the thread has opened its controlling terminal to ask a person, as a login does.
func (s stance) promptsOnTerminal() bool {
	return s.thread.Call != nil && s.thread.Call.Path == controllingTerminal
}

// blame explains ranks that are stuck by the most specific of their obstacles. lapse is what the others
// hold against them, if anything.
func (s *scene) blame(culprits []*rank, lapse string) Diagnosis {
	first, o := culprits[0], obstacleOf(culprits[0])
	for _, r := range culprits[1:] {
		if o.cause != RankStuck {
			break
		}
		if other := obstacleOf(r); other.cause != RankStuck {
			first, o = r, other
		}
	}
	d := Diagnosis{Cause: o.cause, Culprits: numbers(culprits)}
	same, _ := split(culprits, func(r *rank) bool { return obstacleOf(r).cause == o.cause })
	who := numbers(same)

	switch o.cause {
	case InputWait:
		d.Summary = RanksWithVerb(who, "waits", "wait") + " for input, at a prompt or a breakpoint"
		d.WaitsForUser = s.Interactive || o.promptsOnTerminal()
		d.NoRetryReason = "the job waits for input, and nobody can type any"
	case Lock:
		d.Summary, d.NoRetryReason = s.describeLock(who, first.process.Host, o.thread.Lock)
	case Storage:
		d.Summary = RanksWithVerb(who, "is", "are") + " blocked on a file system: " + o.doing()
	case Dataloader:
		d.Summary = RanksWithVerb(who, "waits", "wait") + " for a loader worker"
	case DeviceHang:
		d.Summary = RanksWithVerb(who, "is", "are") + " stuck in " + cmp.Or(o.doing(), "a CUDA call")
		d.Notes = []string{"CUDA runs ahead, so the fault may be in any kernel that was launched before this call"}
		if len(who) == 1 {
			d.Device = cmp.Or(s.Devices[first.process.PID], "the GPU of "+FormatRanks(who))
		}
	default:
		d.Summary = RanksWithVerb(who, "is", "are") + " stuck"
		switch {
		case first.stopped():
			d.Summary = RanksWithVerb(who, "is", "are") + " stopped"
		case first.kind == tearingDown:
			d.Summary = RanksWithVerb(who, "has", "have") + " finished early"
		case lapse != "":
			d.Summary, lapse = FormatRanks(who)+" "+lapse, ""
		}
	}
	if lapse != "" {
		d.Summary += ", and " + lapse
	}
	d.Notes = append(d.Notes, company(first, o)...)
	return d
}

func (s *scene) describeLock(who []int, host string, lock *stacks.Lock) (summary, hopeless string) {
	summary = RanksWithVerb(who, "waits", "wait") + " for a file lock"
	if lock == nil {
		return summary, ""
	}
	summary += " on " + lock.Path
	switch {
	case lock.Holder != 0:
		holder := fmt.Sprintf("pid %d, which is not part of the job", lock.Holder)
		if i := slices.IndexFunc(s.Processes, func(p stacks.Process) bool { return RealPID(p.PID) == lock.Holder && p.Host == host }); i >= 0 {
			holder = fmt.Sprintf("pid %d of this job", lock.Holder)
			if number := s.Processes[i].Rank; number != launcher.NoRank {
				holder = fmt.Sprintf("rank %d (pid %d)", number, lock.Holder)
			}
		}
		return summary + ", held by " + holder, ""
	case lock.Marker:
		// Even if a stuck rank of ours has made the file, our kill will leave it there.
		return summary + ", which nobody is going to release", "the lock is stale: remove " + lock.Path
	}
	return summary + ", held on another node", ""
}

// company shows the workers and threads that a stuck rank may be waiting for.
func company(r *rank, o obstacle) (notes []string) {
	note := func(text string) {
		if len(notes) < maxShown {
			notes = append(notes, text)
		}
	}
	if call := r.thread.Call; o.cause == Dataloader || call != nil && call.Name != "sleep" {
		// A healthy worker waits in library code for its next task, so those in the user's code come first.
		children := slices.DeleteFunc(slices.Clone(r.children), func(p stacks.Process) bool {
			return strings.Contains(stanceOf(p.Main()).site(), "resource_tracker.py")
		})
		slices.SortStableFunc(children, func(a, b stacks.Process) int { return dullness(a) - dullness(b) })
		for _, p := range children {
			what := stanceOf(p.Main()).String()
			if isDead(p) {
				what = "has died"
			}
			if dullness(p) == 0 || dullness(children[0]) != 0 {
				note(fmt.Sprintf("child %d (%s) of rank %d: %s", RealPID(p.PID), p.Name, r.number, what))
			}
		}
	}
	for _, thread := range r.process.Threads[min(1, len(r.process.Threads)):] {
		own := slices.ContainsFunc(thread.Frames, func(f stacks.Frame) bool { return !f.Native && isOwn(f) })
		if own && o.cause != Dataloader {
			note(fmt.Sprintf("thread %d of rank %d: %s", thread.ID, r.number, stanceOf(thread)))
		}
	}
	return notes
}

// dullness is 0 for a child that is dead, stopped or fetching, and 1 for one that waits for a task.
func dullness(p stacks.Process) int {
	s := stanceOf(p.Main())
	site := s.site()
	if isDead(p) || s.stopped() || !strings.Contains(site, "get queues.py") {
		return 0
	}
	return 1
}
