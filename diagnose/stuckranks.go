package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	"stepwatch/probes/stacks"
)

// This file explains ranks that make no progress although they wait for no other rank.

// blocker is the thread that holds up a rank, with the cause that follows from that thread's kind.
type blocker struct {
	// cause is RankStuck if nothing more specific is known.
	cause Cause
	class threadClass
	// process has the thread. It is set only if that thread is not the rank's main thread.
	process stacks.Process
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
	call := r.main.thread.Call
	waitsForNoThread := call != nil && (call.Name == "sleep" && !r.main.isPolling() || awaitedConnection(call) != nil)
	for _, p := range append([]stacks.Process{r.process}, r.descendants...) {
		for _, thread := range p.Threads {
			class := s.rules.classifyThread(thread)
			prompts := class.kind == kindReadingInput && class.promptsOnTerminal()
			if prompts || !waitsForNoThread && (class.kind == kindFileLock || class.kind == kindStorage) {
				return blocker{cause: causeOfKind(class.kind), class: class, process: p}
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

// explainStuckRanks blames some ranks, and explains them by the most specific of their blockers. missed says what
// the culprits have failed to do for the other ranks, as in "never joined all_reduce #7", or is empty.
func (s *stall) explainStuckRanks(culprits []*rank, missed string) Diagnosis {
	example := s.firstWithSpecificCause(culprits)
	blocked := s.blockerOf(example)
	// The summary speaks only of the culprits that have the same cause as the example.
	alikeRanks := filter(culprits, func(r *rank) bool { return s.blockerOf(r).cause == blocked.cause })
	alike := rankNumbers(alikeRanks)
	ranksAre := RanksWithVerb(alike, "is", "are")
	ranksWait := RanksWithVerb(alike, "waits", "wait")
	var andMissed string
	if missed != "" {
		andMissed = ", and " + missed
	}

	d := Diagnosis{Cause: blocked.cause, Culprits: rankNumbers(culprits)}
	switch {
	case d.Cause == InputWait:
		d.Summary = ranksWait + " for input, at a prompt or a breakpoint" + andMissed
		d.WaitsForUser = s.sample.Interactive || blocked.class.promptsOnTerminal()
		d.NoRetryReason = "the job waits for input, but its standard input is not a terminal"
	case d.Cause == Lock:
		details, noRetryReason := s.describeLock(blocked.class.thread.Lock, example.process.Host)
		d.Summary = ranksWait + " for a file lock" + details + andMissed
		d.NoRetryReason = noRetryReason
	case d.Cause == Storage:
		d.Summary = ranksAre + " blocked on a file system: " + blocked.class.doing() + andMissed
	case d.Cause == Dataloader:
		d.Summary = ranksWait + " for a loader worker" + andMissed
	case d.Cause == DeviceHang:
		d.Summary = ranksAre + " stuck in " + cmp.Or(blocked.class.doing(), "a CUDA call") + andMissed
		d.Notes = []string{cudaRunsAhead}
		if slices.ContainsFunc(blocked.class.thread.Frames, s.rules.isOfROCm) {
			d.Notes = []string{hipRunsAhead}
		}
		d.Device = s.deviceOf(alikeRanks)
	case example.main.isStopped():
		d.Summary = ranksAre + " stopped" + andMissed
	case example.isExiting():
		d.Summary = RanksWithVerb(alike, "has", "have") + " finished early" + andMissed
	case missed != "":
		d.Summary = FormatRanks(alike) + " " + missed
	default:
		d.Summary = ranksAre + " stuck"
	}
	d.Summary += s.describeWhatHoldsUp(alike, example)
	d.Notes = append(d.Notes, s.stuckRankNotes(example, d.Cause)...)
	d.BackgroundFailures = failureNotes(example, s.backgroundFailures(example))
	return d
}

// These are the notes for a device hang whose kernel is unknown.
const (
	cudaRunsAhead = "CUDA is asynchronous, so the fault may be in any kernel that was launched before this call"
	hipRunsAhead  = "HIP is asynchronous, so the fault may be in any kernel that was launched before this call"
)

// deviceOf names the GPU on which some ranks hang. It returns "" unless they are just one rank.
func (s *stall) deviceOf(ranks []*rank) string {
	if len(ranks) != 1 {
		return ""
	}
	return deviceOrRank(s.sample.Devices[ranks[0].process.PID], ranks[0].number)
}

// deviceOrRank returns the name of a rank's GPU, or describes that GPU by the rank if the name is empty.
func deviceOrRank(device string, rank int) string {
	return cmp.Or(device, fmt.Sprintf("the GPU of rank %d", rank))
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
