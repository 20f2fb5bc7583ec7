package diagnose

import (
	"cmp"
	"fmt"
	"time"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

const (
	// busyShare is the share of the time for which a thread must be runnable to count as busy.
	busyShare = 0.15
	// busyChildrenShare is the share of one CPU that the reaped children of a process must have used to count as busy.
	busyChildrenShare = 2 * busyShare

	// These rates, in bytes a second, lie above what logging and monitoring cause.
	minReadRate         = 256 << 10
	minWriteRate        = 32 << 10
	minMemoryGrowthRate = 1 << 20

	// maxSeenFacts bounds the memory of a tracker. Only work can fill that memory, so forgetting hides no stall.
	maxSeenFacts = 1 << 16
)

// WorkTracker tells work from waiting on one node, over one quiet period.
//
// CPU time is not enough for that, because many waits spin. A changing stack is not enough either, because a polling
// loop changes too. A process counts as working when it reaches a line, a file offset or a value that it has not
// reached before. So each result depends on all the earlier samples of the quiet period.
type WorkTracker struct {
	rules *Rules
	// previous is the last sample.
	previous Sample
	// seen holds the facts that the samples have shown so far. It is nil before the first sample.
	seen map[any]struct{}
	// peakRSS has the largest resident size of each process so far, by pid.
	peakRSS map[int]uint64
	// hadNewLocals says, by thread id, whether the caller of the thread's collective had new variables last time.
	hadNewLocals map[int]bool
}

// These are the facts that a tracker remembers.
type (
	fileOffsetFact struct {
		path   string
		offset int64
	}
	// callSiteFact has the rank and not the pid, because a script that polls with sleep starts a new process each time.
	callSiteFact struct {
		rank        int
		processName string
		callSite    string
	}
	collectiveFact struct {
		pid    int
		group  string
		number int64
	}
	// registerFact holds a value of stacks.Thread.Samples. Stored evidence has an ordinal in place of each such value,
	// so the rules may only compare the values for equality.
	registerFact struct {
		threadID int
		value    uint64
	}
	// localsFact holds a value of stacks.Frame.Locals. That too is stored as an ordinal, and may only be compared for
	// equality.
	localsFact struct {
		threadID int
		value    uint64
	}
)

// NewWorkTracker returns a tracker that has seen no sample.
func (r *Rules) NewWorkTracker() *WorkTracker { return &WorkTracker{rules: r} }

// Observe takes the next sample, and says what the node has been doing since the previous sample.
func (t *WorkTracker) Observe(sample Sample) Work {
	isFirst := t.seen == nil
	if isFirst || len(t.seen) > maxSeenFacts {
		t.seen = map[any]struct{}{}
		t.peakRSS = map[int]uint64{}
		t.hadNewLocals = map[int]bool{}
	}
	firstSign, workingRankPIDs := t.compareWithPrevious(sample)
	t.previous = sample

	switch {
	case isReplacingRanks(sample):
		return Work{Activity: Working, Reason: "torchrun is replacing its ranks"}
	case AllStopped(sample.Processes):
		return Work{Activity: Suspended}
	case isFirst:
		return Work{Activity: ActivityUnknown}
	}
	work := Work{Activity: Idle, Reason: cmp.Or(sample.GPUWork, firstSign)}
	if work.Reason != "" {
		work.Activity = Working
	}
	for _, r := range t.rules.liveRanks(sample) {
		waitsForBusyGPU := r.main.kind == kindCUDA && sample.GPUWork != ""
		if !workingRankPIDs[r.process.PID] && !r.waitsForOthers() && !waitsForBusyGPU {
			work.IdleRanks = append(work.IdleRanks, r.number)
		}
	}
	return work
}

// isReplacingRanks reports whether the launcher may still start a missing rank again.
func isReplacingRanks(sample Sample) bool {
	missingSince := sample.ReplaceableRankMissingSince
	return !missingSince.IsZero() && asStored(sample.Time).Sub(missingSince) < launcher.RankReplacementTime
}

// compareWithPrevious remembers the facts of a sample. It returns the first sign of work, or "", and the pids of the
// ranks that work themselves or have a descendant that works.
func (t *WorkTracker) compareWithPrevious(sample Sample) (firstSign string, workingRankPIDs map[int]bool) {
	previousByPID := map[int]stacks.Process{}
	for _, p := range t.previous.Processes {
		previousByPID[p.PID] = p
	}
	// If the clock was set back, no time has passed, and any CPU time counts as busy.
	elapsed := max(asStored(sample.Time).Sub(t.previous.Time), 0)
	rankPIDs := owningRankPIDs(sample.Processes)
	rankByPID := map[int]int{}
	workingRankPIDs = map[int]bool{}
	for _, p := range sample.Processes {
		rankByPID[p.PID] = p.Rank
		change := processChange{
			tracker: t,
			before:  previousByPID[p.PID],
			now:     p,
			rank:    rankByPID[rankPIDs[p.PID]],
			elapsed: elapsed,
		}
		sign := change.signOfWork(sample.PythonStates[p.PID])
		if sign == "" {
			continue
		}
		workingRankPIDs[rankPIDs[p.PID]] = true
		if firstSign == "" {
			firstSign = fmt.Sprintf("pid %d (%s) %s", p.PID, p.Name, sign)
		}
	}
	return firstSign, workingRankPIDs
}

// remember adds a fact to the tracker's memory, and reports whether that fact is new.
func (t *WorkTracker) remember(fact any) (isNew bool) {
	_, seen := t.seen[fact]
	t.seen[fact] = struct{}{}
	return !seen
}

// processChange is one process in two consecutive samples. Its methods that end in Sign each describe a sign of work,
// or return "".
type processChange struct {
	tracker *WorkTracker
	// before is empty for a new process.
	before stacks.Process
	now    stacks.Process
	// rank is the rank that the process is or descends from. It is 0 for a process outside any rank.
	rank    int
	elapsed time.Duration
}

// signOfWork returns the first sign of work, or "". It runs every check, so that the tracker remembers every fact.
func (c processChange) signOfWork(python PythonState) string {
	return cmp.Or(c.collectivesSign(python), c.filesSign(), c.threadsSign(), c.childrenSign(), c.memorySign())
}

func (c processChange) collectivesSign(python PythonState) string {
	hasNewCount := false
	for group, number := range python.Joined {
		if c.tracker.remember(collectiveFact{pid: c.now.PID, group: group, number: number}) {
			hasNewCount = true
		}
	}
	// A rank that could not answer before has done no work merely by answering this time.
	answeredBefore := c.tracker.previous.PythonStates[c.now.PID].Joined != nil
	if hasNewCount && answeredBefore {
		return "issues collectives"
	}
	return ""
}

func (c processChange) filesSign() string {
	var sign string
	writesLog := false
	for _, file := range c.now.Usage.Files {
		position := fileOffsetFact{path: file.Path, offset: file.Offset}
		isLog := file.FD == stdoutFD || file.FD == stderrFD || c.tracker.rules.patterns.logFile.Matches(file.Path)
		if isLog {
			writesLog = writesLog || c.tracker.remember(position)
		} else if c.tracker.remember(position) && file.Offset > 0 {
			sign = "moves through " + file.Path
		}
	}
	switch {
	case sign != "":
		return sign
	case c.before.PID == 0: // Starting a program reads files, whatever the program then does.
		return ""
	case c.bytesPerSecond(c.before.Usage.Read, c.now.Usage.Read) >= minReadRate:
		return "reads data"
	case !writesLog && c.bytesPerSecond(c.before.Usage.Stored, c.now.Usage.Stored) >= minWriteRate:
		return "writes files"
	}
	return ""
}

func (c processChange) childrenSign() string {
	if c.shareOfElapsed(c.now.Usage.ChildCPU-c.before.Usage.ChildCPU) >= busyChildrenShare {
		return "runs busy children"
	}
	return ""
}

func (c processChange) memorySign() string {
	peak := c.tracker.peakRSS[c.now.PID]
	if c.now.RSS <= peak {
		return ""
	}
	c.tracker.peakRSS[c.now.PID] = c.now.RSS
	if peak > 0 && c.bytesPerSecond(peak, c.now.RSS) >= minMemoryGrowthRate {
		return "fills its memory"
	}
	return ""
}

// threadsSign looks at the main thread, and at every other thread that is busy.
func (c processChange) threadsSign() string {
	runnableBefore := map[int]time.Duration{}
	for _, thread := range c.before.Threads {
		runnableBefore[thread.ID] = thread.Runnable
	}
	var sign string
	for i, thread := range c.now.Threads {
		isMain := i == 0
		isBusy := c.shareOfElapsed(thread.Runnable-runnableBefore[thread.ID]) >= busyShare
		if isMain || isBusy {
			sign = cmp.Or(sign, c.threadSign(thread, isMain, isBusy))
		}
	}
	return sign
}

func (c processChange) threadSign(thread stacks.Thread, isMain, isBusy bool) string {
	class := c.tracker.rules.classifyThread(thread)
	inKnownWait := class.mayBusyWait()

	// The call site of a running thread says nothing: a poller that is caught awake, or a spin, may be at any line.
	hasStableCallSite := len(thread.Frames) > 0 && (thread.State != stateRunning || inKnownWait)
	reachedNewCallSite := isMain && hasStableCallSite &&
		c.tracker.remember(callSiteFact{rank: c.rank, processName: c.now.Name, callSite: class.callSite()})
	// The registers of a known wait are no evidence, because they are full of clock readings.
	hasNewRegisterValues := !inKnownWait && c.hasNewRegisterValues(thread)
	loopsOverCollective := isMain && c.loopsOverCollective(class)

	switch {
	case loopsOverCollective:
		return "goes from one " + class.operation + " to the next"
	case reachedNewCallSite:
		return "has moved on to " + class.describe()
	case hasNewRegisterValues && isBusy:
		return "computes in " + class.describe()
	}
	return ""
}

// hasNewRegisterValues tells a computation from a spin, whose registers go through the same few values. A thread with
// too few samples of its registers gets the benefit of the doubt. The values may only be compared for equality: see
// registerFact.
func (c processChange) hasNewRegisterValues(thread stacks.Thread) bool {
	const (
		minSamples    = 3
		minNewSamples = 2
	)
	newSamples := 0
	for _, registers := range thread.Samples {
		hasNewValue := false
		for _, value := range registers {
			if c.tracker.remember(registerFact{threadID: thread.ID, value: value}) {
				hasNewValue = true
			}
		}
		if hasNewValue {
			newSamples++
		}
	}
	return newSamples >= minNewSamples || len(thread.Samples) < minSamples
}

// loopsOverCollective recognises a native loop that spends nearly all its time in one blocking collective. The stack of
// such a loop never changes, but the variables of the collective's caller are new twice in a row. Those variables may
// only be compared for equality: see localsFact.
func (c processChange) loopsOverCollective(class threadClass) bool {
	frames := class.stableFrames()
	if class.kind != kindCollective || !class.wholeGroup || len(frames) < 2 || !frames[1].Native {
		return false
	}
	threadID := class.thread.ID
	caller := frames[1]
	hadNewLocals := c.tracker.hadNewLocals[threadID]
	hasNewLocals := c.tracker.remember(localsFact{threadID: threadID, value: caller.Locals})
	c.tracker.hadNewLocals[threadID] = hasNewLocals
	return hadNewLocals && hasNewLocals
}

func (c processChange) shareOfElapsed(d time.Duration) float64 {
	return d.Seconds() / c.elapsed.Seconds()
}

func (c processChange) bytesPerSecond(before, now uint64) float64 {
	return (float64(now) - float64(before)) / max(c.elapsed.Seconds(), 1)
}
