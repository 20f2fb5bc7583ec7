package diagnose

import (
	"cmp"
	"slices"
	"time"

	"stepwatch/probes/stacks"
)

// This file has the signs of work that the kernel counts for a whole process.

const (
	// busyShare is the share of the time for which a thread must be runnable to count as busy.
	busyShare = 0.15
	// busyChildrenShare is the share of one CPU that the reaped children of a process must have used to count as busy.
	busyChildrenShare = 2 * busyShare

	// These rates, in bytes a second, lie above what logging and monitoring cause.
	minReadRate         = 256 << 10
	minWriteRate        = 32 << 10
	minMemoryGrowthRate = 1 << 20
)

// These are facts that a tracker remembers.
type (
	fileOffsetFact struct {
		path   string
		offset int64
	}
	collectiveFact struct {
		pid    int
		group  string
		number int64
		p2p    bool
	}
)

// processChange is one process in two consecutive samples. Its methods that end in Sign each describe a sign of work,
// or return nothing.
type processChange struct {
	tracker *WorkTracker
	// sample is the later sample, and awaited holds the threads for which the job waits in it.
	sample  *Sample
	awaited *awaitedThreads
	// before is empty for a new process.
	before, now             stacks.Process
	pythonBefore, pythonNow PythonState
	// threads is set by signOfWork.
	threads []threadChange
	// rank is the rank that the process is or descends from. It is 0 for a process outside any rank.
	rank    int
	elapsed time.Duration
}

// signOfWork returns the strongest sign of work. It runs every check, so that the tracker remembers every fact.
func (c processChange) signOfWork() sign {
	c.threads = c.threadChanges()
	threads := c.threads
	// The kernel does not say which thread has moved a file's offset or filled the memory.
	byRunningThreads := strengthOfCounter(threads, threadChange.wasScheduled)
	byTransferringThreads := min(byRunningThreads, strengthOfCounter(threads, threadChange.hasTransferred))

	signs := []sign{
		{text: c.collectivesSign(), strength: signAwaited},
		{text: c.filesSign(), strength: byTransferringThreads},
	}
	for _, thread := range threads {
		signs = append(signs, thread.signOfWork())
	}
	signs = append(signs,
		c.requestsOfEndedThreadsSign(),
		sign{text: cmp.Or(c.trafficSign(), c.childrenSign(), c.memorySign()), strength: byRunningThreads})
	for _, thread := range threads {
		signs = append(signs, thread.gpuSign())
	}
	return strongest(signs...)
}

// strengthOfCounter says what a counter of the whole process means for the job. couldHaveMoved picks the threads that
// may have moved the counter. If it picks none, any thread may have.
func strengthOfCounter(threads []threadChange, couldHaveMoved func(threadChange) bool) signStrength {
	if slices.ContainsFunc(threads, couldHaveMoved) {
		threads = filter(threads, couldHaveMoved)
	}
	if slices.ContainsFunc(threads, func(thread threadChange) bool { return thread.certainty != notAwaited }) {
		return signAwaited
	}
	return signUnawaited
}

func (c processChange) collectivesSign() string {
	hasNewCount := false
	for group, number := range c.pythonNow.Joined {
		if c.tracker.remember(collectiveFact{pid: c.now.PID, group: group, number: number}) {
			hasNewCount = true
		}
	}
	// NCCL's sends and receives advance no count, but each has a number of its own.
	for _, op := range c.pythonNow.Pending {
		if op.P2P && c.tracker.remember(collectiveFact{pid: c.now.PID, group: op.Group, number: op.Number, p2p: true}) {
			hasNewCount = true
		}
	}
	// A rank that could not answer before has done no work merely by answering this time.
	if hasNewCount && c.pythonBefore.Joined != nil {
		return "issues collectives"
	}
	return ""
}

func (c processChange) filesSign() string {
	var text string
	writesLog := false
	for _, file := range c.now.Usage.Files {
		position := fileOffsetFact{path: file.Path, offset: file.Offset}
		isLog := file.FD == stdoutFD || file.FD == stderrFD || c.tracker.rules.patterns.logFile.Matches(file.Path)
		if isLog {
			// Every log's position must be remembered, and not only the first new one.
			isNew := c.tracker.remember(position)
			writesLog = writesLog || isNew
		} else if c.tracker.remember(position) && file.Offset > 0 {
			text = "moves through " + file.Path
		}
	}
	// After the script has failed, a monitoring thread may keep writing an occasional line.
	owner := c.awaited.ranks[c.now.PID]
	hasFailed := owner != nil && owner.exception != ""
	switch {
	case text != "" && !hasFailed:
		return text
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
		return "runs busy child processes"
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
		return "uses more and more memory"
	}
	return ""
}

func (c processChange) shareOfElapsed(d time.Duration) float64 {
	return d.Seconds() / c.elapsed.Seconds()
}

func (c processChange) bytesPerSecond(before, now uint64) float64 {
	return (float64(now) - float64(before)) / max(c.elapsed.Seconds(), 1)
}
