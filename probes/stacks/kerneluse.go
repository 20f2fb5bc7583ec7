package stacks

import (
	"maps"
	"strings"
	"sync"
	"time"
)

// A halt reaches a thread as a signal would. If the thread is moving data inside the kernel at that
// moment, its system call returns a short count, and nothing can undo that. The kernel does not tell
// whether a running thread is in a system call, so this file judges that by the thread's counters.
const (
	// minObservation is how long a thread must have been observed before it may be halted.
	minObservation = time.Second
	// lookBack is the period over which a thread's counters are compared. maxReadingAge is how long the
	// readings are kept.
	lookBack      = 2 * time.Second
	maxReadingAge = 15 * time.Second

	// largeTransfer is more bytes than a thread writes for a few lines of log.
	largeTransfer = 64 << 10
	// manySleeps is how often a thread must have blocked, between two readings, for that to be its habit.
	manySleeps = 5
	// yieldSlice is the most time on a CPU, on average, of a thread that spins on sched_yield.
	yieldSlice = 50 * time.Microsecond
)

// counters holds the running totals of a thread at one moment.
type counters struct {
	at           time.Time
	user, kernel time.Duration // sampled by the kernel's tick
	onCPU        time.Duration // exact
	bytes        int64         // through read, write, sendfile and their kin
	sleeps       int64         // the times that it has blocked, our own halts left out
	preemptions  int64         // the times that it has yielded its CPU or lost it
}

func readCounters(pid, tid int) counters {
	c := counters{at: time.Now()}
	_, fields := readStat(threadPath(pid, tid, "stat"))
	c.user = fields.ticks(14)
	c.kernel = fields.ticks(15)
	onCPU, _, _ := strings.Cut(readText(threadPath(pid, tid, "schedstat")), " ")
	c.onCPU = time.Duration(number(onCPU))
	text := readText(threadPath(pid, tid, "io")) + "\n" + readText(threadPath(pid, tid, "status"))
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		switch count := number(strings.TrimSpace(value)); key {
		case "rchar", "wchar":
			c.bytes += count
		case "voluntary_ctxt_switches":
			c.sleeps = count
		case "nonvoluntary_ctxt_switches":
			c.preemptions = count
		}
	}
	return c
}

// worksInKernel reports whether a thread has lately made system calls that a halt could cut short.
// A thread that spins in MPI or CUDA makes system calls too, but they move no data and do not block.
func worksInKernel(before, now counters) bool {
	user := now.user - before.user
	kernel := now.kernel - before.kernel
	movesData := now.bytes-before.bytes >= largeTransfer
	// The kernel does not count the bytes of send and recv, but large ones block on the way.
	streams := now.sleeps-before.sleeps >= manySleeps && kernel >= 2*clockTick && kernel >= user/50
	staysInside := kernel >= 20*clockTick && user < kernel/50
	return movesData || streams || staysInside
}

// leftKernel reports whether a thread is known to have run its own code between two readings.
func leftKernel(before, now counters) bool {
	preemptions := now.preemptions - before.preemptions
	// A thread that keeps yielding on a crowded node runs too briefly to show in the tick-sampled user
	// time.
	yields := preemptions >= 3 && now.onCPU > 0 && now.onCPU-before.onCPU < time.Duration(preemptions)*yieldSlice
	return now.user > before.user || yields
}

// threadHistory holds the recent readings of one thread, the oldest first.
type threadHistory struct {
	readings []counters
	halts    int64
}

// histories belongs to the whole program, since every look at a thread adds to the same history.
var histories = struct {
	sync.Mutex
	byThread map[int]*threadHistory
}{byThread: map[int]*threadHistory{}}

// observe reads a thread's counters, and returns them with the earlier ones to compare them with.
func observe(pid, tid int) (before, now counters) {
	now = readCounters(pid, tid)
	histories.Lock()
	defer histories.Unlock()
	maps.DeleteFunc(histories.byThread, func(_ int, h *threadHistory) bool {
		return now.at.Sub(h.readings[len(h.readings)-1].at) > maxReadingAge
	})
	history := histories.byThread[tid]
	if history == nil {
		history = &threadHistory{}
		histories.byThread[tid] = history
	}
	now.sleeps -= history.halts
	history.readings = append(history.readings, now)
	for len(history.readings) > 1 && now.at.Sub(history.readings[1].at) >= lookBack {
		history.readings = history.readings[1:]
	}
	return history.readings[0], now
}

// countHalt records that we have halted a thread, so that observe does not count the halt as a sleep.
func countHalt(tid int) {
	histories.Lock()
	defer histories.Unlock()
	if history := histories.byThread[tid]; history != nil {
		history.halts++
	}
}
