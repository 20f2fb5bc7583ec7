package diagnose

import (
	"cmp"
	"fmt"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// maxSeenFacts bounds the memory of a tracker. At the bound the tracker forgets all facts, and the job then seems to
// work for one look. It takes thousands of looks to reach the bound.
const maxSeenFacts = 1 << 16

// WorkTracker tells work from waiting on one node, over one quiet period.
//
// CPU time is not enough for that, because many waits spin. A changing stack is not enough either, because a polling
// loop changes too. A process counts as working when it reaches a line, a file offset or a value that it has not
// reached before. So each result depends on all the earlier samples of the quiet period.
//
// processsigns.go, threadsigns.go, networksigns.go and gpusigns.go have the signs of work. awaited.go says whose work
// counts.
type WorkTracker struct {
	rules *Rules
	// previous is the last sample.
	previous Sample
	// seen holds the facts that the samples have shown so far. It is nil before the first sample.
	seen map[any]struct{}
	// peakRSS has the largest resident size of each process so far, by pid.
	peakRSS map[int]uint64
	// connectionBytes has the last count of each connection's bytes, by the name of its socket.
	connectionBytes map[string]uint64
	// registerValues has the values that each thread's registers have held, by thread id. A busy thread soon fills its
	// own set, and must not make the tracker forget anything else.
	registerValues map[int]map[uint64]bool
	// slowPollers is as in awaitedThreads.
	slowPollers map[int]string
	// rayDaemons has the pids of the processes that have been seen to be Ray's services.
	rayDaemons map[int]bool
	// streaks counts the samples in a row in which a condition has held.
	streaks map[streakKey]int
}

// streakKey names one condition of one thread.
type streakKey struct {
	what     streakKind
	threadID int
}

type streakKind int

const (
	newCallerVariables streakKind = iota
	newVariablesAroundCUDA
	movesData
	wakesEarly
)

// NewWorkTracker returns a tracker that has seen no sample.
func (r *Rules) NewWorkTracker() *WorkTracker { return &WorkTracker{rules: r} }

// Observe takes the next sample, and says what the node has been doing since the previous sample.
func (t *WorkTracker) Observe(sample Sample) Work {
	isFirst := t.seen == nil
	size := len(t.seen) + len(t.connectionBytes) + len(t.streaks) + len(t.slowPollers) + len(t.registerValues)
	if isFirst || size > maxSeenFacts {
		t.slowPollers = map[int]string{}
		t.rayDaemons = map[int]bool{}
		t.registerValues = map[int]map[uint64]bool{}
		t.seen = map[any]struct{}{}
		t.peakRSS = map[int]uint64{}
		t.connectionBytes = map[string]uint64{}
		t.streaks = map[streakKey]int{}
	}
	sample = t.rules.withRayTasksFirst(sample)
	t.noteRayDaemons(sample.Processes)
	t.noteSlowPollers(sample)
	ranks := t.rules.liveRanks(sample)
	awaited := t.rules.findAwaitedThreads(sample, ranks, t.slowPollers)
	signs := t.compareWithPrevious(sample, awaited)
	t.previous = sample

	switch {
	case isReplacingRanks(sample):
		return Work{Activity: Working, Reason: "torchrun is replacing its ranks"}
	case AllStopped(sample.Processes):
		return Work{Activity: Suspended}
	case isFirst:
		return Work{Activity: ActivityUnknown}
	}
	work := summariseSigns(signs, ranks)
	work.WaitsForOtherNodes = awaited.leavesNode
	return work
}

// noteSlowPollers finds the threads that have run since the last sample, and are blocked at the same line again. Such a
// thread is in a loop, however long it sleeps in each round.
func (t *WorkTracker) noteSlowPollers(sample Sample) {
	before := map[int]stacks.Thread{}
	for _, p := range t.previous.Processes {
		for _, thread := range p.Threads {
			before[thread.ID] = thread
		}
	}
	for _, p := range sample.Processes {
		for _, thread := range p.Threads {
			earlier := before[thread.ID]
			if earlier.Call == nil || thread.Call == nil || earlier.Runnable == thread.Runnable {
				continue
			}
			if site := t.rules.classifyThread(thread).callSite(); site == t.rules.classifyThread(earlier).callSite() {
				t.slowPollers[thread.ID] = site
			}
		}
	}
}

// isReplacingRanks reports whether the launcher may still start a missing rank again.
func isReplacingRanks(sample Sample) bool {
	missingSince := sample.ReplaceableRankMissingSince
	return !missingSince.IsZero() && asStored(sample.Time).Sub(missingSince) < launcher.RankReplacementTime
}

// signStrength says how much a sign of work means for the job.
type signStrength int

const (
	// signUnawaited is work for which no rank of this node waits.
	signUnawaited signStrength = iota
	// signGPUBusyInSameCall is the load of a GPU whose host has not come back from one call.
	signGPUBusyInSameCall
	signAwaited
)

// sign is one sign of work. The zero value is no sign.
type sign struct {
	// text follows the name of the process in a sentence, as in "reads data".
	text     string
	strength signStrength
	// location is where the working thread is. It is empty for a sign of a whole process.
	location string
	// onlyGPULoad means that the sign is the load of a GPU, and nothing that the process itself has done.
	onlyGPULoad bool

	// process shows the sign. owner is the rank that the process is or descends from, or nil.
	process stacks.Process
	owner   *rank
}

func (s sign) String() string {
	if s.onlyGPULoad {
		return s.text
	}
	return fmt.Sprintf("pid %d (%s) %s", s.process.PID, s.process.Name, s.text)
}

// isGPULoadOfWaitingRank reports whether the sign may be no more than a collective that spins.
func (s sign) isGPULoadOfWaitingRank() bool {
	return s.onlyGPULoad && s.owner != nil && s.owner.waitsForOthers()
}

// strongest returns the first of the strongest signs, or no sign.
func strongest(signs ...sign) sign {
	var best sign
	for _, candidate := range signs {
		if candidate.text != "" && (best.text == "" || candidate.strength > best.strength) {
			best = candidate
		}
	}
	return best
}

// summariseSigns turns the signs of all processes into the activity of the node.
func summariseSigns(signs []sign, ranks []*rank) Work {
	work := Work{Activity: Idle}
	isWorking := map[*rank]bool{}
	var ownWork, gpuLoadOfWaiting []sign
	for _, s := range signs {
		switch {
		case s.strength == signUnawaited:
			work.Unawaited = cmp.Or(work.Unawaited, s.String())
		case s.isGPULoadOfWaitingRank():
			gpuLoadOfWaiting = append(gpuLoadOfWaiting, s)
		default:
			ownWork = append(ownWork, s)
			isWorking[s.owner] = true
		}
	}
	for _, r := range ranks {
		if !isWorking[r] && !r.waitsForOthers() {
			work.IdleRanks = append(work.IdleRanks, r.number)
		}
	}

	best := strongest(ownWork...)
	if best.text == "" {
		best = strongest(gpuLoadOfWaiting...)
	}
	if best.text == "" {
		return work
	}
	work.Activity = Working
	work.Reason = best.String()
	work.GPUBusyInSameCall = best.strength == signGPUBusyInSameCall
	work.OnlyGPULoadOfWaiters = len(ownWork) == 0
	if best.owner != nil {
		location := cmp.Or(best.location, best.owner.main.location())
		work.WorkingRank = &WorkingRank{Rank: best.owner.number, Location: location}
	}
	return work
}

// compareWithPrevious remembers the facts of a sample, and returns the strongest sign of each process that has one.
func (t *WorkTracker) compareWithPrevious(sample Sample, awaited *awaitedThreads) []sign {
	previousByPID := map[int]stacks.Process{}
	for _, p := range t.previous.Processes {
		previousByPID[p.PID] = p
	}
	// If the clock was set back, no time has passed, and any CPU time counts as busy.
	elapsed := max(asStored(sample.Time).Sub(t.previous.Time), 0)
	rankPIDs := awaited.rankPIDs
	var signs []sign
	for _, p := range sample.Processes {
		change := processChange{
			tracker:      t,
			sample:       &sample,
			awaited:      awaited,
			before:       previousByPID[p.PID],
			now:          p,
			pythonBefore: t.previous.PythonStates[p.PID],
			pythonNow:    sample.PythonStates[p.PID],
			rank:         awaited.byPID[rankPIDs[p.PID]].Rank,
			elapsed:      elapsed,
		}
		signOfWork := change.signOfWork
		if t.rayDaemons[p.PID] {
			signOfWork = change.rayDaemonSign
		}
		if found := signOfWork(); found.text != "" {
			found.process = p
			found.owner = awaited.ranks[rankPIDs[p.PID]]
			signs = append(signs, found)
		}
	}
	return signs
}

// remember adds a fact to the tracker's memory, and reports whether that fact is new.
func (t *WorkTracker) remember(fact any) (isNew bool) {
	_, seen := t.seen[fact]
	t.seen[fact] = struct{}{}
	return !seen
}

// rememberRegister is remember for a value of stacks.Thread.Samples. Stored evidence has an ordinal in place of each
// such value, so the rules may only compare the values for equality.
func (t *WorkTracker) rememberRegister(threadID int, value uint64) (isNew bool) {
	const maxValuesPerThread = 1 << 12
	values := t.registerValues[threadID]
	if values == nil || len(values) >= maxValuesPerThread {
		values = map[uint64]bool{}
		t.registerValues[threadID] = values
	}
	isNew = !values[value]
	values[value] = true
	return isNew
}

// trueTwiceInARow records whether a condition holds for a thread, and reports whether it has held in this sample and in
// the one before.
func (t *WorkTracker) trueTwiceInARow(what streakKind, threadID int, holds bool) bool {
	key := streakKey{what: what, threadID: threadID}
	if !holds {
		delete(t.streaks, key)
		return false
	}
	t.streaks[key]++
	return t.streaks[key] > 1
}
