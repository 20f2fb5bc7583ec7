package stacks

import (
	"maps"
	"sync"
	"time"

	"stepwatch/internal/procfs"
)

// A halt reaches a thread as a signal would. If the thread is moving data inside the kernel at that moment, its system
// call returns a short count, and nothing can undo that. The kernel does not tell whether a running thread is in a
// system call, so this file judges that by the thread's counters.
const (
	// minObservation is how long a thread must have been observed before it may be halted.
	minObservation = time.Second
	// comparisonPeriod is the period over which a thread's counters are compared.
	comparisonPeriod = 2 * time.Second
	// maxReadingAge is how long the readings of a thread are kept after the last one.
	maxReadingAge = 15 * time.Second

	// largeTransfer is more bytes than a thread writes for a few lines of log.
	largeTransfer = 64 << 10
	// manySleeps is how often a thread must have blocked between two readings to count as one that blocks often.
	manySleeps = 5
	// maxYieldSlice is the most time on a CPU, on average, of a thread that spins on sched_yield.
	maxYieldSlice = 50 * time.Microsecond
)

// threadCounters holds the running totals of a thread at one moment.
type threadCounters struct {
	at time.Time
	// userTime and kernelTime are sampled by the kernel's tick, while onCPU is exact.
	userTime   time.Duration
	kernelTime time.Duration
	onCPU      time.Duration
	// bytes counts the data that has gone through read, write, sendfile and similar calls.
	bytes int64
	// sleeps counts the times that the thread has blocked. observe subtracts our own halts.
	sleeps int64
	// preemptions counts the times that the thread has yielded its CPU or lost it.
	preemptions int64
}

func readCounters(pid, tid int) threadCounters {
	at := time.Now()
	dir := procfs.Thread(pid, tid)
	stat, _ := dir.Stat()
	schedstat := dir.Schedstat()
	transferred := dir.IO()
	status := dir.Status()
	return threadCounters{
		at:          at,
		userTime:    stat.UserTime,
		kernelTime:  stat.SystemTime,
		onCPU:       schedstat.OnCPU,
		bytes:       int64(transferred.Read + transferred.Written),
		sleeps:      int64(status.VoluntarySwitches),
		preemptions: int64(status.InvoluntarySwitches),
	}
}

// worksInKernel reports whether a thread has lately made system calls that a halt could cut short. A thread that spins
// in MPI or CUDA makes system calls too, but those calls move no data and do not block.
func worksInKernel(before, now threadCounters) bool {
	user := now.userTime - before.userTime
	kernel := now.kernelTime - before.kernelTime
	movesData := now.bytes-before.bytes >= largeTransfer
	// The kernel does not count the bytes of send and recv, but large sends and receives block on the way.
	usesSockets := blocksOften(before, now) && kernel >= 2*procfs.ClockTick && kernel >= user/50
	staysInKernel := kernel >= 20*procfs.ClockTick && user < kernel/50
	return movesData || usesSockets || staysInKernel
}

// ranAlmostOnlyInKernel reports whether a thread has too little user time to prove that its system calls are short. On
// a crowded node, a thread in one long call gets too few ticks for worksInKernel. Such a thread can also be preempted
// so often that ranInUserSpace takes it for one that yields. One tick of user time proves nothing, since /proc rounds
// that time to whole ticks.
func ranAlmostOnlyInKernel(before, now threadCounters) bool {
	user := now.userTime - before.userTime
	kernel := now.kernelTime - before.kernelTime
	return kernel >= 3*procfs.ClockTick && user <= procfs.ClockTick
}

func blocksOften(before, now threadCounters) bool { return now.sleeps-before.sleeps >= manySleeps }

// ranInUserSpace reports whether a thread is known to have run its own code between two readings.
func ranInUserSpace(before, now threadCounters) bool {
	preemptions := now.preemptions - before.preemptions
	onCPU := now.onCPU - before.onCPU
	// A thread that keeps yielding on a crowded node runs too briefly to show in the tick-sampled user time.
	keepsYielding := preemptions >= 3 && now.onCPU > 0 && onCPU < time.Duration(preemptions)*maxYieldSlice
	return now.userTime > before.userTime || keepsYielding
}

// counterHistory holds the recent readings of the threads that were seen running.
type counterHistory struct {
	mu       sync.Mutex
	byThread map[int]*threadHistory
}

type threadHistory struct {
	// readings has the oldest reading first, and is never empty.
	readings []threadCounters
	// halts counts the times that we have halted the thread.
	halts int64
}

// history belongs to the whole program, since every look at a thread adds to the same readings.
var history counterHistory

// observe reads a thread's counters, and returns them with the earlier reading to compare them with.
func observe(pid, tid int) (before, now threadCounters) {
	return history.add(tid, readCounters(pid, tid))
}

// add stores a reading, and returns it without our own halts. before is the latest reading that is at least
// comparisonPeriod older, or else the oldest reading that there is.
func (h *counterHistory) add(tid int, reading threadCounters) (before, now threadCounters) {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.byThread, func(_ int, thread *threadHistory) bool {
		return reading.at.Sub(thread.readings[len(thread.readings)-1].at) > maxReadingAge
	})
	if h.byThread == nil {
		h.byThread = map[int]*threadHistory{}
	}
	thread := h.byThread[tid]
	if thread == nil {
		thread = &threadHistory{}
		h.byThread[tid] = thread
	}
	reading.sleeps -= thread.halts
	thread.readings = append(thread.readings, reading)
	for len(thread.readings) > 1 && reading.at.Sub(thread.readings[1].at) >= comparisonPeriod {
		thread.readings = thread.readings[1:]
	}
	return thread.readings[0], reading
}

// countHalt records that we have halted a thread, so that add does not count the halt as a sleep.
func (h *counterHistory) countHalt(tid int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if thread := h.byThread[tid]; thread != nil {
		thread.halts++
	}
}
