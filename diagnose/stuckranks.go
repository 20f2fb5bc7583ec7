package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepwatch/probes/stacks"
)

// This file explains ranks that make no progress although they wait for no other rank.

// blocker is the thread that holds up a rank, with the cause that follows from that thread's kind.
type blocker struct {
	// cause is RankStuck if nothing more specific is known.
	cause Cause
	class threadClass
}

// causeOfKind returns the cause of a stall in which a thread of this kind holds up its rank.
func causeOfKind(kind threadKind) Cause {
	switch kind {
	case kindReadingInput:
		return InputWait
	case kindFileLock:
		return Lock
	case kindStorage:
		return Storage
	case kindDataLoader:
		return Dataloader
	case kindCUDA:
		return DeviceHang
	default:
		return RankStuck
	}
}

func (s *stall) blockerOf(r *rank) blocker {
	if r.main.isStopped() {
		return blocker{cause: RankStuck, class: r.main}
	}
	if cause := causeOfKind(r.main.kind); cause != RankStuck {
		return blocker{cause: cause, class: r.main}
	}
	// The main thread may be waiting for another thread, or for a child, that is the one to be blocked.
	for _, p := range append([]stacks.Process{r.process}, r.descendants...) {
		for _, thread := range p.Threads {
			class := s.rules.classifyThread(thread)
			prompts := class.kind == kindReadingInput && class.promptsOnTerminal()
			if class.kind == kindFileLock || class.kind == kindStorage || prompts {
				return blocker{cause: causeOfKind(class.kind), class: class}
			}
		}
	}
	return blocker{cause: RankStuck, class: r.main}
}

// firstWithSpecificCause returns the first rank whose blocker has a specific cause, or else the first rank.
func (s *stall) firstWithSpecificCause(ranks []*rank) *rank {
	for _, r := range ranks {
		if s.blockerOf(r).cause != RankStuck {
			return r
		}
	}
	return ranks[0]
}

// explainStuckRanks blames some ranks, and explains them by the most specific of their blockers. missedOperation
// names the operation in which other ranks wait for the culprits, or is empty.
func (s *stall) explainStuckRanks(culprits []*rank, missedOperation string) Diagnosis {
	example := s.firstWithSpecificCause(culprits)
	blocked := s.blockerOf(example)
	// The summary speaks only of the culprits that have the same cause as the example.
	alike := rankNumbers(filter(culprits, func(r *rank) bool { return s.blockerOf(r).cause == blocked.cause }))
	ranksAre := RanksWithVerb(alike, "is", "are")
	ranksWait := RanksWithVerb(alike, "waits", "wait")
	var andNeverJoined string
	if missedOperation != "" {
		andNeverJoined = ", and never joined " + missedOperation
	}

	d := Diagnosis{Cause: blocked.cause, Culprits: rankNumbers(culprits)}
	switch {
	case d.Cause == InputWait:
		d.Summary = ranksWait + " for input, at a prompt or a breakpoint" + andNeverJoined
		d.WaitsForUser = s.sample.Interactive || blocked.class.promptsOnTerminal()
		d.NoRetryReason = "the job waits for input, and nobody can type any"
	case d.Cause == Lock:
		details, noRetryReason := s.describeLock(blocked.class.thread.Lock, example.process.Host)
		d.Summary = ranksWait + " for a file lock" + details + andNeverJoined
		d.NoRetryReason = noRetryReason
	case d.Cause == Storage:
		d.Summary = ranksAre + " blocked on a file system: " + blocked.class.doing() + andNeverJoined
	case d.Cause == Dataloader:
		d.Summary = ranksWait + " for a loader worker" + andNeverJoined
	case d.Cause == DeviceHang:
		d.Summary = ranksAre + " stuck in " + cmp.Or(blocked.class.doing(), "a CUDA call") + andNeverJoined
		d.Notes = []string{"CUDA runs ahead, so the fault may be in any kernel that was launched before this call"}
		if len(alike) == 1 {
			d.Device = cmp.Or(s.sample.Devices[example.process.PID], "the GPU of "+FormatRanks(alike))
		}
	case example.main.isStopped():
		d.Summary = ranksAre + " stopped" + andNeverJoined
	case example.isExiting():
		d.Summary = RanksWithVerb(alike, "has", "have") + " finished early" + andNeverJoined
	case missedOperation != "":
		d.Summary = FormatRanks(alike) + " never joined " + missedOperation
	default:
		d.Summary = ranksAre + " stuck"
	}
	d.Notes = append(d.Notes, s.relatedThreadNotes(example, d.Cause)...)
	return d
}

// describeLock says which file is locked and who holds the lock, in words that continue a summary. host is the node of
// the waiting thread. lock is nil if only the thread's stack shows the wait.
func (s *stall) describeLock(lock *stacks.Lock, host string) (details, noRetryReason string) {
	switch {
	case lock == nil:
		return "", ""
	case lock.Holder != 0:
		return " on " + lock.Path + ", held by " + s.describeLockHolder(lock.Holder, host), ""
	case lock.Marker:
		// Even if a stuck rank of this job has made the file, killing that rank will leave the file there.
		return " on " + lock.Path + ", which nobody is going to release", "the lock is stale: remove " + lock.Path
	}
	return " on " + lock.Path + ", held on another node", ""
}

func (s *stall) describeLockHolder(pid int, host string) string {
	for _, p := range s.sample.Processes {
		if RealPID(p.PID) != pid || p.Host != host {
			continue
		}
		if isRank(p) {
			return fmt.Sprintf("rank %d (pid %d)", p.Rank, pid)
		}
		return fmt.Sprintf("pid %d of this job", pid)
	}
	return fmt.Sprintf("pid %d, which is not part of the job", pid)
}

// relatedThreadNotes describes the child processes and the threads that a stuck rank may be waiting for.
func (s *stall) relatedThreadNotes(r *rank, cause Cause) []string {
	if cause == Dataloader {
		return s.childNotes(r)
	}
	var notes []string
	if call := r.main.thread.Call; call != nil && call.Name != "sleep" {
		notes = s.childNotes(r)
	}
	for i, thread := range r.process.Threads {
		if i > 0 && len(notes) < maxListed && s.rules.runsUserPython(thread) {
			description := s.rules.classifyThread(thread).describe()
			notes = append(notes, fmt.Sprintf("thread %d of rank %d: %s", thread.ID, r.number, description))
		}
	}
	return notes
}

// childNotes describes the descendants of a rank. A healthy worker waits for its next task, so idle workers are shown
// only if there is no other child.
func (s *stall) childNotes(r *rank) []string {
	children := filter(r.descendants, func(p stacks.Process) bool { return !s.isResourceTracker(p) })
	if !every(children, s.isIdleWorker) {
		children = slices.DeleteFunc(children, s.isIdleWorker)
	}
	var notes []string
	for _, p := range firstN(children, maxListed) {
		description := "has died"
		if !isDead(p) {
			description = s.rules.classifyThread(p.MainThread()).describe()
		}
		note := fmt.Sprintf("child %d (%s) of rank %d: %s", RealPID(p.PID), p.Name, r.number, description)
		notes = append(notes, note)
	}
	return notes
}

// isResourceTracker recognises the helper process of Python's multiprocessing, for which no rank ever waits.
func (s *stall) isResourceTracker(p stacks.Process) bool {
	return strings.Contains(s.rules.classifyThread(p.MainThread()).callSite(), "resource_tracker.py")
}

// isIdleWorker reports whether a child waits for its next task, and so is not dead, stopped or fetching data.
func (s *stall) isIdleWorker(p stacks.Process) bool {
	class := s.rules.classifyThread(p.MainThread())
	return !isDead(p) && !class.isStopped() && strings.Contains(class.callSite(), "get queues.py")
}
