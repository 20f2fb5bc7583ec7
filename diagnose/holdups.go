package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"stepwatch/probes/stacks"
)

// This file says what to fix: where a stuck rank is, what it waits for, and what has failed beside it. The summary gets
// the most useful of these facts, since a chat message shows nothing else. The notes get the rest.

// describePlace continues a summary with the location of the first of some ranks.
func describePlace(numbers []int, location string) string {
	switch {
	case location == "":
		return ""
	case len(numbers) == 1:
		return "; it is in " + location
	}
	return fmt.Sprintf("; rank %d is in %s", numbers[0], location)
}

// describeWhatHoldsUp continues a summary about the ranks with these numbers. It says where one of them, r, is and what
// r waits for.
func (s *stall) describeWhatHoldsUp(numbers []int, r *rank) string {
	var clauses []string
	if r.isIdleRayWorker() {
		clauses = append(clauses, "waits for its next task from Ray")
	} else if location := r.main.location(); location != "" {
		clauses = append(clauses, "is in "+location)
	}
	last := threadOfRank{process: r.process, class: r.main}
	if awaited, found := s.awaitedBy(r); found {
		last = awaited
		clauses = append(clauses, "waits for "+awaited.describe(r))
	}

	var text string
	if len(clauses) > 0 {
		subject := fmt.Sprintf("rank %d", r.number)
		if len(numbers) == 1 {
			subject = "it"
		}
		text = "; " + subject + " " + strings.Join(clauses, ", and ")
	}
	if reason := s.reasonForWait(r, last); reason != "" {
		text += "; " + reason
	}
	return text
}

// threadOfRank is a thread of a rank or of one of its descendants.
type threadOfRank struct {
	process stacks.Process
	class   threadClass
	// isRayTask means that the process is a worker of Ray's, which need not descend from the rank.
	isRayTask bool
}

func (t threadOfRank) describe(owner *rank) string {
	name := "a thread"
	if t.isRayTask {
		name = describeRayWorker(t.process.PID, t.process.Name)
	} else if t.process.PID != owner.process.PID {
		name = fmt.Sprintf("child %d (%s)", RealPID(t.process.PID), t.process.Name)
	}
	if !slices.ContainsFunc(t.class.thread.Frames, isPython) {
		return name
	}
	return name + " in " + t.class.location()
}

// awaitedBy finds the thread or the child that a rank's main thread waits for, if there is one likely candidate.
// awaitedThreads must not miss any thread that may be awaited, whereas a summary should name only a likely one.
func (s *stall) awaitedBy(r *rank) (awaited threadOfRank, found bool) {
	if blocked := s.blockerOf(r); blocked.process.PID != 0 {
		return threadOfRank{process: blocked.process, class: blocked.class}, true
	}
	if tasks := s.tasksAwaitedBy(r); len(tasks) > 0 {
		return firstIfAllAtOneLocation(tasks)
	}
	call := r.main.thread.Call
	var threads []stacks.Thread
	var children []stacks.Process
	switch {
	case r.main.kind == kindDataLoader:
		children = s.nonIdleDescendants(r)
	case r.main.thread.Joins != 0:
		threads = filter(r.process.Threads, func(thread stacks.Thread) bool { return thread.ID == r.main.thread.Joins })
	case r.main.waitsForPythonThread():
		// The threads of a pool of processes are the library's own, and wait for a worker in turn.
		threads = filter(otherThreads(r.process), s.rules.runsJobCode)
		children = filter(s.nonIdleDescendants(r), func(p stacks.Process) bool {
			return s.runsUserPython(p) && slices.ContainsFunc(r.process.Threads, func(thread stacks.Thread) bool {
				return isStartedByPython(thread) && thread.Call != nil &&
					slices.Contains(thread.Call.PeerPIDs, RealPID(p.PID))
			})
		})
	case call != nil && call.Name == "futex": // A native library may be waiting for a child too.
		children = filter(s.nonIdleDescendants(r), s.runsUserPython)
	case call != nil:
		children = filter(s.nonIdleDescendants(r), func(p stacks.Process) bool {
			isWaitedFor := call.Name == "wait" && (call.Child == 0 || call.Child == RealPID(p.PID))
			return isWaitedFor || slices.Contains(call.PeerPIDs, RealPID(p.PID))
		})
	}

	var candidates []threadOfRank
	for _, thread := range threads {
		candidates = append(candidates, threadOfRank{process: r.process, class: s.rules.classifyThread(thread)})
	}
	for _, child := range filter(children, func(p stacks.Process) bool { return !isDead(p) }) {
		candidates = append(candidates, threadOfRank{process: child, class: s.rules.classifyThread(child.MainThread())})
	}
	return firstIfAllAtOneLocation(candidates)
}

// firstIfAllAtOneLocation picks one of some threads if they are all at one line, as the workers of a pool often are.
func firstIfAllAtOneLocation(candidates []threadOfRank) (first threadOfRank, found bool) {
	if len(groupBy(candidates, func(t threadOfRank) string { return t.class.location() })) != 1 {
		return threadOfRank{}, false
	}
	return candidates[0], true
}

// reasonForWait says why the last thread of a rank's chain of waits cannot go on, or returns "".
func (s *stall) reasonForWait(r *rank, last threadOfRank) string {
	requests := s.sample.PythonStates[last.process.PID].Requests[last.class.thread.ID]
	connection := awaitedConnection(last.class.thread.Call)
	failures := s.backgroundFailures(r)
	mayWaitForFailedPart := r.main.kind == kindDataLoader || r.main.kind == kindOther && r.main.thread.Call != nil &&
		(r.main.thread.Call.Name != "sleep" || r.main.isPolling())
	switch {
	case waitsForRayTask(last.class.thread): // The connections of an idle worker explain nothing.
	case requests.LastFailure != "" && (connection != nil || last.class.isPolling() || last.class.thread.Call == nil):
		return "its last request failed with " + requests.LastFailure
	case connection != nil:
		return describeConnection(*connection)
	case len(failures) > 0 && mayWaitForFailedPart:
		return failures[len(failures)-1]
	}
	return ""
}

// awaitedConnection returns the TCP connection for which a call waits, or nil. call may be nil.
func awaitedConnection(call *stacks.Call) *stacks.Connection {
	// An event loop with a short timeout watches its idle connections while it waits for a timer.
	if call == nil || len(call.Connections) == 0 || call.Name == "epoll_wait" && call.Timeout < stacks.LongWait {
		return nil
	}
	return &call.Connections[0]
}

func describeConnection(connection stacks.Connection) string {
	if connection.Connecting {
		return connection.Peer + " does not accept its connection"
	}
	peer := connection.Peer
	if connection.PeerPID != 0 {
		peer += fmt.Sprintf(" (pid %d of this job)", connection.PeerPID)
	}
	return fmt.Sprintf("nothing has arrived from %s for %s", peer, connection.Silence.Round(time.Second))
}

// stuckRankNotes describes the child processes and the threads that a stuck rank may be waiting for, and those that
// have failed.
func (s *stall) stuckRankNotes(r *rank, cause Cause) []string {
	var notes []string
	if tasks := s.tasksAwaitedBy(r); len(tasks) > 0 {
		notes = rayTaskNotes(tasks)
	} else if call := r.main.thread.Call; cause == Dataloader || call != nil && call.Name != "sleep" {
		notes = s.childNotes(r)
	}
	for _, thread := range otherThreads(r.process) {
		if cause != Dataloader && len(notes) < maxListed && s.rules.runsUserPython(thread) {
			description := s.rules.classifyThread(thread).describe()
			notes = append(notes, fmt.Sprintf("thread %d of rank %d: %s", thread.ID, r.number, description))
		}
	}
	inSummary := s.describeWhatHoldsUp(nil, r)
	notInSummary := func(failure string) bool { return !strings.HasSuffix(inSummary, failure) }
	return append(notes, failureNotes(r, filter(s.backgroundFailures(r), notInSummary))...)
}

// childNotes describes the descendants of a rank. A healthy worker waits for its next task, so idle workers are shown
// only if there is no other child, and none has failed.
func (s *stall) childNotes(r *rank) []string {
	children := s.nonIdleDescendants(r)
	if len(children) == 0 && len(s.backgroundFailures(r)) == 0 {
		children = filter(r.descendants, s.isIdleWorker)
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

// nonIdleDescendants returns the descendants of a rank, dead or alive, that do not merely wait for their next task.
// Those that run the user's own code come first.
func (s *stall) nonIdleDescendants(r *rank) []stacks.Process {
	busy := filter(r.descendants, func(p stacks.Process) bool {
		return !s.isResourceTracker(p) && !s.isIdleWorker(p) && !s.isRayAtRest(p)
	})
	inUserCode := filter(busy, s.runsUserPython)
	return append(inUserCode, slices.DeleteFunc(busy, s.runsUserPython)...)
}

func (s *stall) runsUserPython(p stacks.Process) bool { return s.rules.runsUserPython(p.MainThread()) }

// isResourceTracker recognises the helper process of Python's multiprocessing, for which no rank ever waits.
func (s *stall) isResourceTracker(p stacks.Process) bool {
	return strings.Contains(s.rules.classifyThread(p.MainThread()).callSite(), "resource_tracker.py")
}

// isIdleWorker reports whether a child waits for its next task, and so is not dead, stopped or fetching data.
func (s *stall) isIdleWorker(p stacks.Process) bool {
	class := s.rules.classifyThread(p.MainThread())
	return !isDead(p) && !class.isStopped() && strings.Contains(class.callSite(), "get queues.py")
}
