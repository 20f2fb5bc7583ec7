package diagnose

import (
	"cmp"
	"slices"

	"stepwatch/probes/stacks"
)

// rank is a live rank with all that is known of it.
type rank struct {
	number      int
	process     stacks.Process
	descendants []stacks.Process
	// main is the class of the main thread. Its kind is the kind of the whole rank, so it also reflects an abort in
	// another thread, a collective that is queued on the GPU, and a collective of a thread that main waits for.
	main threadClass
	// shown is the thread that a report shows for the rank. That is the main thread, unless the rank waits in an
	// operation of another thread's.
	shown threadClass
	// callSiteID is equal for two ranks whose shown threads have the same callSite.
	callSiteID int
	// waitsThroughThread means that the main thread waits for another thread, and that thread for other ranks.
	waitsThroughThread bool
	// exception is the exception that has ended the rank's script, or is empty.
	exception string
	// rendezvous, lastIssued and pending are as in PythonState. But inferPending may add to pending, and the operation
	// in which the rank waits comes first.
	rendezvous *stacks.Rendezvous
	lastIssued map[string]int64
	pending    []Operation
}

// liveRanks classifies the ranks that are alive, and returns them in ascending order.
func (r *Rules) liveRanks(sample Sample) []*rank {
	classifier := newStackClassifier(r)
	rankPIDs := owningRankPIDs(sample.Processes)
	var ranks []*rank
	byPID := map[int]*rank{}
	for _, p := range sample.Processes {
		if !isRank(p) {
			if owner := byPID[rankPIDs[p.PID]]; owner != nil {
				owner.descendants = append(owner.descendants, p)
			}
		} else if !isDead(p) {
			byPID[p.PID] = newRank(p, sample.PythonStates[p.PID], classifier)
			ranks = append(ranks, byPID[p.PID])
		}
	}
	inferPending(byPID, sample)
	for _, live := range ranks {
		// A collective on a GPU is only queued. The rank then waits in whichever call needs the result.
		if live.hasPending() && (live.main.kind == kindCUDA || live.main.kind == kindBackward) {
			live.main.kind = kindCollective
		}
		live.putBlockingOperationFirst()
		live.findWaitingThread(classifier)
	}
	if slices.ContainsFunc(ranks, (*rank).hasPending) {
		for _, live := range filter(ranks, (*rank).waitsOutsideJob) {
			live.main.kind = kindOther
		}
	}
	slices.SortStableFunc(ranks, byNumber)
	return ranks
}

func byNumber(a, b *rank) int { return a.number - b.number }

func newRank(p stacks.Process, python PythonState, classifier stackClassifier) *rank {
	r := &rank{
		number:     p.Rank,
		process:    p,
		exception:  python.Error,
		rendezvous: python.Rendezvous,
		lastIssued: python.Joined,
		pending:    slices.Clip(python.Pending), // An append must not write into the sample.
	}
	r.main, r.callSiteID = classifier.classify(p.MainThread())
	if python.waitsInPending {
		r.main.kind = kindCollective
	}
	for _, thread := range p.Threads {
		// PyTorch's watchdog aborts from a thread of its own.
		if class, _ := classifier.classify(thread); class.kind == kindAborting {
			r.main.kind = kindAborting
		}
	}
	if r.isExiting() {
		r.exception = cmp.Or(python.Error, python.Handling)
	} else if slices.ContainsFunc(r.main.thread.Frames, isPython) {
		// The script still runs. pytest and IPython keep their last error where Python keeps an uncaught one.
		r.exception = ""
	}
	return r
}

// putBlockingOperationFirst moves the first collective to the front of pending, if the main thread waits in a
// collective. The sends and receives before that collective have then only been posted.
func (r *rank) putBlockingOperationFirst() {
	first := slices.IndexFunc(r.pending, func(op Operation) bool { return !op.P2P })
	if r.main.wholeGroup && first > 0 {
		r.pending = withFirst(r.pending, first)
	}
}

// findWaitingThread sets shown and callSiteID. If the rank waits in another thread's collective, it also gives main
// the kind and the operation of that thread. Autograd and asynchronous checkpoints have such threads.
func (r *rank) findWaitingThread(classifier stackClassifier) {
	r.shown = r.main
	waitsForThread := r.main.kind == kindBackward || r.main.kind == kindOther && r.main.waitsForPythonThread()
	if !waitsForThread && !r.isInCollective() {
		return
	}
	for _, thread := range otherThreads(r.process) {
		class, callSiteID := classifier.classify(thread)
		if class.kind != kindCollective || !slices.ContainsFunc(thread.Frames, isPython) {
			continue
		}
		hasIssuedFirst := r.hasPending() && r.pending[0].Thread == thread.ID
		// A thread that waits to receive may be a listener, which waits all the time.
		isAwaited := waitsForThread && (class.wholeGroup || r.main.thread.Joins == thread.ID)
		if isAwaited || hasIssuedFirst && !waitsForThread {
			r.shown = class
			r.callSiteID = callSiteID
			r.waitsThroughThread = waitsForThread
			r.main.kind = kindCollective
			r.main.operation = class.operation
			return
		}
	}
}

// waitsOutsideJob reports whether the rank communicates in none of the job's process groups, as in one that it shares
// with an inference server. That can be told only in a job whose flight recorders work.
func (r *rank) waitsOutsideJob() bool {
	return r.isInCollective() && r.main.operation == "" && r.lastIssued != nil && !r.hasPending()
}

// showsOtherThread reports whether the rank's shown thread is not its main thread.
func (r *rank) showsOtherThread() bool { return r.shown.thread.ID != r.main.thread.ID }

func (r *rank) hasPending() bool     { return len(r.pending) > 0 }
func (r *rank) isAborting() bool     { return r.main.kind == kindAborting }
func (r *rank) isExiting() bool      { return r.main.kind == kindExiting }
func (r *rank) isInRendezvous() bool { return r.main.kind == kindRendezvous }
func (r *rank) isInCollective() bool { return r.main.kind == kindCollective }

func (r *rank) isInNewGroup() bool { return r.isInRendezvous() && r.main.operation == "new_group" }

// waitsForOthers reports whether the rank waits for other ranks.
func (r *rank) waitsForOthers() bool {
	if r.main.isStopped() || r.exception != "" {
		return false
	}
	return r.isInCollective() || r.isInRendezvous() || r.isAborting()
}

// waitsIn names the communication in which a waiting rank waits, as in "all_reduce".
func (r *rank) waitsIn() string {
	switch {
	case r.isAborting():
		return "the abort of a communicator"
	case r.isInCollective() && r.hasPending():
		return r.pending[0].Name
	}
	return cmp.Or(r.main.operation, "communication")
}

// waitsInNumbered is waitsIn with the operation's number and group where those are known, as in "all_reduce #7".
func (r *rank) waitsInNumbered() string {
	if r.isInCollective() && r.hasPending() {
		return r.pending[0].String()
	}
	return r.waitsIn()
}

// rankNumbers returns the numbers of sorted ranks. A number that two processes share appears once.
func rankNumbers(ranks []*rank) []int {
	numbers := make([]int, len(ranks))
	for i, r := range ranks {
		numbers[i] = r.number
	}
	return slices.Compact(numbers)
}

// stackClassifier classifies the threads of one sample. The ranks of a large job share a few slices of frames, and the
// classifier reads each such slice once. Sharing saves time only: a copy of a slice gets the same result.
type stackClassifier struct {
	rules       *Rules
	known       map[stackIdentity]classifiedStack
	callSiteIDs map[string]int
}

// stackIdentity is equal for two slices of frames that are the same memory.
type stackIdentity struct {
	first  *stacks.Frame
	length int
}

type classifiedStack struct {
	class      threadClass
	callSiteID int
}

func newStackClassifier(rules *Rules) stackClassifier {
	return stackClassifier{rules: rules, known: map[stackIdentity]classifiedStack{}, callSiteIDs: map[string]int{}}
}

func (c stackClassifier) classify(thread stacks.Thread) (class threadClass, callSiteID int) {
	var identity stackIdentity
	if len(thread.Frames) > 0 {
		identity = stackIdentity{first: &thread.Frames[0], length: len(thread.Frames)}
	}
	stack, known := c.known[identity]
	if !known {
		stack.class = c.rules.classifyStack(thread.Frames)
		stack.callSiteID = c.idOf(stack.class.callSite())
		c.known[identity] = stack
	}
	return stack.class.withThread(thread), stack.callSiteID
}

// idOf numbers the call sites in the order in which they first appear.
func (c stackClassifier) idOf(callSite string) int {
	id, known := c.callSiteIDs[callSite]
	if !known {
		id = len(c.callSiteIDs)
		c.callSiteIDs[callSite] = id
	}
	return id
}
