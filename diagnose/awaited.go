package diagnose

import (
	"slices"

	"stepwatch/probes/stacks"
)

// This file follows the waits of one node, from the main threads of its ranks to the threads that those wait for. Only
// the work of such a thread keeps a job alive.

// certainty says how sure it is that the job waits for a thread.
type certainty int

const (
	notAwaited certainty = iota
	// maybeAwaited is one of several threads that a wait may be for. Such a thread may also be a daemon that only runs
	// its event loop, so fewer signs count as its work.
	maybeAwaited
	surelyAwaited
)

// threadRef names a thread by its process and by its position in that process's Threads.
type threadRef struct {
	pid   int
	index int
}

// awaitedThreads holds the threads of one sample that the job waits for.
type awaitedThreads struct {
	rules     *Rules
	processes []stacks.Process
	byPID     map[int]stacks.Process
	// children has the pids of each process's children, and ranks has the live ranks. Both are indexed by pid.
	children map[int][]int
	ranks    map[int]*rank

	// rankPIDs has the pid of the rank that each process is or descends from.
	rankPIDs map[int]int
	// slowPollers has the call site at which a thread has been seen to wake and to wait again, by thread id.
	slowPollers map[int]string

	certainties map[threadRef]certainty
	// wholeProcesses has the pids of the processes of which any thread may be awaited.
	wholeProcesses map[int]bool
	// awaitsEverything means that some wait may be for any process of the job.
	awaitsEverything bool
	// leavesNode means that some wait may be for a process on another node. Waits in collectives do not count, because
	// every node starts from all its ranks.
	leavesNode bool
}

func (r *Rules) findAwaitedThreads(sample Sample, ranks []*rank, slowPollers map[int]string) *awaitedThreads {
	a := &awaitedThreads{
		rules:          r,
		processes:      sample.Processes,
		byPID:          map[int]stacks.Process{},
		children:       map[int][]int{},
		ranks:          map[int]*rank{},
		rankPIDs:       owningRankPIDs(sample.Processes),
		slowPollers:    slowPollers,
		certainties:    map[threadRef]certainty{},
		wholeProcesses: map[int]bool{},
	}
	for _, p := range sample.Processes {
		a.byPID[p.PID] = p
		a.children[p.Parent] = append(a.children[p.Parent], p.PID)
	}
	for _, live := range ranks {
		a.ranks[live.process.PID] = live
	}

	for _, live := range ranks {
		a.awaitThread(live.process, 0, surelyAwaited)
	}
	for _, p := range sample.Processes {
		if threadID, isTrainer := sample.Trainers[p.PID]; isTrainer || a.ranks[p.PID] != nil {
			a.awaitTrainingThread(p, threadID)
		}
	}
	isTrainer := func(live *rank) bool {
		_, found := sample.Trainers[live.process.PID]
		return found
	}
	if !slices.ContainsFunc(ranks, isTrainer) {
		// The ranks are only a guess. In a shell script, the guess may be a TensorBoard beside the real work.
		for _, p := range sample.Processes {
			if a.ranks[p.PID] == nil {
				a.awaitProcess(p.PID)
			}
		}
	}
	return a
}

// awaitTrainingThread is for a process that trains on a second thread, while its main thread only keeps it alive.
// threadID is 0 if it is unknown which thread makes the steps.
func (a *awaitedThreads) awaitTrainingThread(p stacks.Process, threadID int) {
	index := slices.IndexFunc(p.Threads, func(thread stacks.Thread) bool { return thread.ID == threadID })
	call := p.MainThread().Call
	switch {
	case threadID != 0 && index >= 0:
		a.awaitThread(p, index, surelyAwaited)
	case call != nil && (call.Name == "sleep" || call.Name == "pause"):
		a.awaitProcess(p.PID)
	}
}

func (a *awaitedThreads) certaintyOf(pid, index int) certainty {
	return a.certainties[threadRef{pid: pid, index: index}]
}

// isWaitingRank reports whether a process is a rank whose main thread waits for other ranks.
func (a *awaitedThreads) isWaitingRank(pid int) bool {
	live := a.ranks[pid]
	return live != nil && live.waitsForOthers() && !live.waitsThroughThread
}

// awaitThread records that the job waits for a thread, and goes on to whatever that thread waits for.
func (a *awaitedThreads) awaitThread(p stacks.Process, index int, level certainty) {
	if index >= len(p.Threads) || a.certaintyOf(p.PID, index) >= level {
		return
	}
	a.certainties[threadRef{pid: p.PID, index: index}] = level

	thread := p.Threads[index]
	isLibraryThread := index > 0 && !slices.ContainsFunc(thread.Frames, isPython)
	switch {
	case IsResponderThread(thread):
	case isLibraryThread:
		a.awaitPeers(p, thread.Call)
	case index == 0 && a.isWaitingRank(p.PID):
		a.awaitCommunicationThreads(p)
	default:
		if !a.followWait(p, a.rules.classifyThread(thread), level) {
			a.followUnclearWait(p, thread, level)
		}
	}
}

// followUnclearWait is for a thread that may be waiting for anything.
func (a *awaitedThreads) followUnclearWait(p stacks.Process, thread stacks.Thread, level certainty) {
	if level == surelyAwaited || a.rules.runsJobCode(thread) {
		a.awaitEverything()
		return
	}
	// A library's own thread mostly sleeps between periodic tasks. At most it polls a child that the library has
	// started.
	for _, pid := range a.children[p.PID] {
		a.awaitProcess(pid)
	}
}

// awaitProcess records that the job may wait for any thread of a process.
func (a *awaitedThreads) awaitProcess(pid int) {
	p, found := a.byPID[pid]
	// A launcher that has started the ranks only watches them. A launcher that a rank has started is awaited like any
	// other child.
	if !found || a.wholeProcesses[pid] || len(a.ranks) > 0 && a.rankPIDs[pid] == 0 && a.rules.isLauncher(p) {
		return
	}
	a.wholeProcesses[pid] = true
	for index := range p.Threads {
		a.awaitThread(p, index, maybeAwaited)
	}
}

// awaitEverything counts every process as awaited, for a wait whose target cannot be found.
func (a *awaitedThreads) awaitEverything() {
	if a.awaitsEverything {
		return
	}
	a.awaitsEverything = true
	a.leavesNode = true
	for _, p := range a.processes {
		a.awaitProcess(p.PID)
	}
}

// awaitCommunicationThreads records the threads that carry out the collective of a waiting rank. The other ranks that
// the collective needs are awaited in any case.
func (a *awaitedThreads) awaitCommunicationThreads(p stacks.Process) {
	main := a.rules.classifyThread(p.MainThread())
	// A barrier that sleeps in Python is the job's own loop, which may poll for anything.
	if main.isPolling() && main.isInInterpreterCall() && main.kind == kindCollective {
		a.awaitEverything()
	}
	for index, thread := range p.Threads {
		// Autograd's threads are among those that Python has not started. They also run the job's own hooks.
		if index > 0 && !isStartedByPython(thread) {
			ref := threadRef{pid: p.PID, index: index}
			a.certainties[ref] = max(a.certainties[ref], maybeAwaited)
		}
	}
	a.awaitNonRankPartners(p)
}

// awaitNonRankPartners records the processes with which a waiting rank may communicate although they are not ranks,
// such as an inference server that gets new weights.
func (a *awaitedThreads) awaitNonRankPartners(p stacks.Process) {
	var partners []int
	for index, thread := range p.Threads {
		// The driver's threads wait on pipes that every forked child holds too.
		isCUDADriverThread := a.rules.classifyThread(thread).kind == kindCUDA
		if thread.Call != nil && !isCUDADriverThread && (index == 0 || !isStartedByPython(thread)) {
			partners = append(partners, thread.Call.PeerPIDs...)
		}
	}
	if p.CUDA && !a.ranks[p.PID].hasPending() { // NCCL may reach its partner through shared memory.
		for _, other := range filter(a.processes, func(other stacks.Process) bool { return other.CUDA }) {
			partners = append(partners, other.PID)
		}
	}
	for _, pid := range filter(partners, func(pid int) bool { return a.ranks[pid] == nil }) {
		a.awaitProcess(pid)
	}
}

// followWait records what a thread waits for. isClear is false if the thread may also be waiting for something else.
func (a *awaitedThreads) followWait(p stacks.Process, class threadClass, level certainty) (isClear bool) {
	thread := class.thread
	joined := slices.IndexFunc(p.Threads, func(other stacks.Thread) bool { return other.ID == thread.Joins })
	switch {
	case class.isStopped(), isDead(p):
		return true
	case thread.Joins != 0 && joined >= 0:
		a.awaitThread(p, joined, level)
		a.awaitSiblings(p, p.Threads[joined])
		return true
	case class.kind == kindFileLock:
		return a.followLock(thread.Lock)
	case class.kind == kindDataLoader:
		a.awaitChildren(p, 0, level)
		a.awaitProcess(p.PID) // One thread pins the batches, and another sends the workers their indices.
		return true
	case class.kind == kindCUDA && (thread.Call == nil || !thread.Call.Private):
		return true
	case class.kind == kindStorage:
		// The daemon of a FUSE file system may be a part of the job.
		return thread.Call != nil && !isFUSE(thread.Call.FS)
	case thread.Call == nil:
		return false
	}
	return a.followCall(p, class, level)
}

// awaitSiblings records the threads that run the same function as a joined thread. The joined thread may be waiting for
// a server or a lock that one of those threads is using.
func (a *awaitedThreads) awaitSiblings(p stacks.Process, joined stacks.Thread) {
	for index, thread := range p.Threads {
		if index > 0 && entryFunction(thread) == entryFunction(joined) {
			a.awaitThread(p, index, maybeAwaited)
		}
	}
}

func (a *awaitedThreads) followLock(lock *stacks.Lock) (isClear bool) {
	if lock == nil || lock.Holder == 0 {
		return false
	}
	a.awaitProcess(lock.Holder)
	return true
}

// followCall is followWait for a thread that no frame rule explains. It goes by the system call.
func (a *awaitedThreads) followCall(p stacks.Process, class threadClass, level certainty) (isClear bool) {
	call := class.thread.Call
	a.awaitPeers(p, call)
	pollingSite, hasPolled := a.slowPollers[class.thread.ID]
	mayPoll := class.isPolling() || hasPolled && pollingSite == class.callSite()
	switch call.Name {
	case "wait":
		a.awaitChildren(p, call.Child, level)
		return true
	case "futex":
		a.awaitProcess(p.PID)
		// Another Python thread releases a lock of Python's, and that thread's own wait is followed in turn. Nothing
		// shows what a native library's futex waits for.
		return class.waitsForPythonThread() && !mayPoll
	case "sleep", "pause":
		mayWaitForRayTasks := level == surelyAwaited && usesRay(p) // Ray's driver may sleep while its tasks run.
		return !mayPoll && !mayWaitForRayTasks
	case "read", "write", "recv", "send", "connect", "poll", "select", "epoll_wait":
		// An event loop with a short timeout may have a timer that polls for anything.
		hasTimers := class.isPolling() && (call.Name == "select" || call.Name == "epoll_wait")
		// A server within the job, such as a store or a manager, may answer only once another client has done its work.
		asksServerOfJob := slices.ContainsFunc(call.Connections, func(c stacks.Connection) bool {
			return c.PeerPID != 0
		}) || slices.ContainsFunc(class.thread.Frames, isInManagersModule)
		return !hasTimers && !asksServerOfJob && !call.HasUnknownPeer && len(call.PeerPIDs)+len(call.Connections) > 0
	}
	return false
}

// awaitPeers records the processes at the other ends of a call's pipes and sockets. call may be nil.
func (a *awaitedThreads) awaitPeers(p stacks.Process, call *stacks.Call) {
	if call == nil {
		return
	}
	for _, pid := range call.PeerPIDs {
		// A process that reads or writes a pipe always holds that pipe. In an event loop, though, a descriptor that
		// leads back to the process is how other threads wake the loop.
		if pid != p.PID || call.FD < 0 || len(call.PeerPIDs) == 1 {
			a.awaitProcess(pid)
		}
	}
	if slices.ContainsFunc(call.Connections, func(c stacks.Connection) bool { return c.PeerPID == 0 }) {
		a.leavesNode = true
	}
}

// awaitChildren records the main thread of one child of a process, or of all its children if none has that pid.
func (a *awaitedThreads) awaitChildren(p stacks.Process, childPID int, level certainty) {
	children := a.children[p.PID]
	if slices.Contains(children, childPID) {
		children = []int{childPID}
	}
	for _, pid := range children {
		a.awaitThread(a.byPID[pid], 0, level)
	}
}
