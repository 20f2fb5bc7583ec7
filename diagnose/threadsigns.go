package diagnose

import (
	"cmp"
	"slices"
	"strings"

	"stepwatch/probes/stacks"
)

// This file has the signs of work that one thread shows by its stack and its registers.

// These are facts that a tracker remembers.
type (
	// callSiteFact has the rank and not the pid, because a script that polls with sleep starts a new process each time.
	callSiteFact struct {
		rank        int
		processName string
		callSite    string
	}
	// awaitedPathFact is a file on which a thread has been blocked.
	awaitedPathFact struct{ path string }
	// localsFact holds a value of stacks.Frame.Locals. Stored evidence has an ordinal in place of each such value, so
	// the rules may only compare the values for equality.
	localsFact struct {
		threadID int
		value    uint64
	}
)

// threadChange is one thread in two consecutive samples. Its methods that end in Sign each describe a sign of work, or
// return nothing.
type threadChange struct {
	process *processChange
	// before is empty for a new thread.
	before, now stacks.Thread
	// class is the class of now.
	class     threadClass
	isMain    bool
	certainty certainty
	// loopHasAdvanced means that a loop of the user's Python code has come to a new position, or a worker of a
	// pool to a new task.
	loopHasAdvanced bool
}

func (c *processChange) threadChanges() []threadChange {
	beforeByID := map[int]stacks.Thread{}
	for _, thread := range c.before.Threads {
		beforeByID[thread.ID] = thread
	}
	changes := make([]threadChange, len(c.now.Threads))
	for i, thread := range c.now.Threads {
		changes[i] = threadChange{
			process:         c,
			before:          beforeByID[thread.ID],
			now:             thread,
			class:           c.tracker.rules.classifyThread(thread),
			isMain:          i == 0,
			certainty:       c.awaited.certaintyOf(c.now.PID, i),
			loopHasAdvanced: c.tracker.hasNewLoopPosition(thread),
		}
	}
	return slices.DeleteFunc(changes, func(change threadChange) bool { return IsResponderThread(change.now) })
}

func (t *WorkTracker) hasNewLoopPosition(thread stacks.Thread) bool {
	isNew := false
	for _, frame := range thread.Frames {
		if isPython(frame) && frame.Locals != 0 && t.remember(localsFact{threadID: thread.ID, value: frame.Locals}) {
			isNew = true
		}
	}
	return isNew
}

func (c threadChange) wasScheduled() bool {
	return c.now.Runnable != c.before.Runnable || c.now.State == stateRunning
}

func (c threadChange) hasTransferred() bool { return c.now.Transferred != c.before.Transferred }

func (c threadChange) isBusy() bool {
	return c.process.shareOfElapsed(c.now.Runnable-c.before.Runnable) >= busyShare
}

// signOfWork returns the thread's first sign of work, apart from its GPU's. It runs every check, so that the tracker
// remembers every fact.
func (c threadChange) signOfWork() sign {
	text := cmp.Or(c.collectiveLoopSign(), c.callSiteSign(), c.computationSign(), c.newFileSign(), c.loopSign(),
		c.requestsSign(), c.connectionSign(), c.pausedExchangeSign(), c.wakingSign(), c.rayTasksSign())
	return c.sign(text)
}

// sign makes a sign of this thread. An empty text makes no sign.
func (c threadChange) sign(text string) sign {
	if text == "" {
		return sign{}
	}
	found := sign{text: text, strength: signAwaited}
	if c.certainty == notAwaited {
		found.strength = signUnawaited
	}
	if c.class.rules.runsUserPython(c.now) {
		found.location = c.class.location()
	}
	return found
}

// callSiteSign finds a thread at a place in the program where it has not been before.
func (c threadChange) callSiteSign() string {
	// The call site of a running thread says nothing: a poller that is caught awake, or a spin, may be at any line.
	isStable := len(c.now.Frames) > 0 && (c.now.State != stateRunning || c.class.mayBusyWait())
	// A daemon's event loop has more native stacks than any quiet period will see.
	followsProgram := c.certainty == surelyAwaited || c.class.rules.runsUserPython(c.now)
	if !isStable || !followsProgram {
		return ""
	}
	fact := callSiteFact{rank: c.process.rank, processName: c.process.now.Name, callSite: c.class.callSite()}
	if !c.process.tracker.remember(fact) {
		return ""
	}
	return "has moved on to " + c.class.describe()
}

// computationSign tells a computation from a spin, whose registers go through the same few values. A busy thread with
// too few samples of its registers counts as computing.
func (c threadChange) computationSign() string {
	const (
		minSamples    = 3
		minNewSamples = 2
	)
	// The registers of a known wait are no evidence, because they are full of clock readings.
	if !c.isMain && !c.isBusy() || c.class.mayBusyWait() || c.isRayWorkerAtRest() {
		return ""
	}
	newSamples := 0
	for _, registers := range c.now.Samples {
		hasNewValue := false
		for _, value := range registers {
			if c.process.tracker.rememberRegister(c.now.ID, value) {
				hasNewValue = true
			}
		}
		if hasNewValue {
			newSamples++
		}
	}
	if c.isBusy() && (newSamples >= minNewSamples || len(c.now.Samples) < minSamples) {
		return "computes in " + c.class.describe()
	}
	return ""
}

// collectiveLoopSign recognises a native loop that spends nearly all its time in one blocking collective. The stack of
// such a loop never changes, but the variables of the collective's caller do.
func (c threadChange) collectiveLoopSign() string {
	if c.isMain && c.class.kind == kindCollective && c.class.wholeGroup && c.callerVariablesKeepChanging() {
		return "goes from one " + c.class.operation + " to the next"
	}
	return ""
}

// callerVariablesKeepChanging reports whether the native function that has made the thread's call has had new variables
// twice in a row. Those variables may only be compared for equality: see localsFact.
func (c threadChange) callerVariablesKeepChanging() bool {
	frames := c.class.stableFrames()
	if len(frames) < 2 || !frames[1].Native {
		return false
	}
	tracker := c.process.tracker
	isNew := tracker.remember(localsFact{threadID: c.now.ID, value: frames[1].Locals})
	return tracker.trueTwiceInARow(newCallerVariables, c.now.ID, isNew)
}

// newFileSign recognises a walk through a slow file system, which is blocked at every look, but on another file.
func (c threadChange) newFileSign() string {
	call := c.now.Call
	if waitsForFile(call) && c.process.tracker.remember(awaitedPathFact{path: call.Path}) {
		return "has come to " + call.Path
	}
	return ""
}

// loopSign recognises a loop that goes through its data, and is blocked for most of the time that an item takes.
func (c threadChange) loopSign() string {
	// The strings of a loop that retries may change too. HTTP 404 is a final answer, so it does not lead to a retry.
	failure := c.process.pythonNow.Requests[c.now.ID].LastFailure
	retries := failure != "" && !strings.HasPrefix(failure, "HTTP 404 ") && c.process.hasNewFailure(c.now.ID)
	if c.loopHasAdvanced && c.now.Call != nil && !retries {
		return "goes from one item to the next in " + c.class.location()
	}
	return ""
}

// runsProgram reports whether the thread is more than a native library's helper.
func (c threadChange) runsProgram() bool {
	return c.isMain || slices.ContainsFunc(c.now.Frames, isPython)
}

// wakingSign stands in for connectionSign where the kernel has no count of bytes, as for a Unix socket to a service
// outside the job. A thread that keeps waking before its timeout is being woken by data.
func (c threadChange) wakingSign() string {
	call := c.now.Call
	waitsForData := call != nil && call.HasUnknownPeer && len(call.Connections) == 0 && c.class.kind == kindOther
	wokeEarly := waitsForData && !isInRayCore(c.now) && c.wasScheduled() && call.Timeout > 2*c.process.elapsed
	if c.process.tracker.trueTwiceInARow(wakesEarly, c.now.ID, wokeEarly) && c.certainty == surelyAwaited {
		return "keeps getting data in " + c.class.describe()
	}
	return ""
}
