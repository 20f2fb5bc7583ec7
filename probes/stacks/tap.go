package stacks

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	pageSize = 4096
	// stackCopy is how much of each stack is copied together with its registers. Frames beyond it
	// belong to calls that last long enough to be read later.
	stackCopy = 32 << 10
	// maxHalted bounds the running threads that are halted for their registers, per process.
	maxHalted = 16
	// userCodePatience is how long we wait, per process, to see its running threads outside the kernel.
	userCodePatience = 1500 * time.Millisecond
	// blockPatience is how much of that time one thread gets to block again.
	blockPatience = 750 * time.Millisecond
)

// Capture is the raw state of a process's threads.
type Capture struct {
	PID     int
	Threads []CapturedThread
	Denied  bool // the kernel refused us
}

// CapturedThread is the raw state of one thread.
type CapturedThread struct {
	ID      int
	Regs    registers
	Stack   []byte   // from the stack pointer up
	Syscall []uint64 // the number and arguments, if it is blocked in one
	Samples [][]uint64
}

// OpenMemory opens a process's memory for a Reader. The kernel checks permission now, not when it is
// read, so the file also serves a child that is no ancestor of the process.
func OpenMemory(pid int) (*os.File, error) { return os.Open(procPath(pid, "mem")) }

// CaptureThreads takes the registers and the top of the stack of each thread. A blocked thread is read without
// being touched. A thread that keeps running its own code is halted for some microseconds, up to samples
// times, and a thread that runs inside the kernel is left alone. Telling the two apart takes a second when
// a thread is first seen running. CaptureThreads can block on a stuck process.
func CaptureThreads(pid, samples int) Capture {
	tapped, running := tapAllBlocked(pid)
	if awaitObservation(pid, tapped, running) {
		tapped, running = tapAllBlocked(pid) // The blocked threads may have moved meanwhile.
	}
	if len(running) == 0 {
		return tapped
	}
	asTracer(func() bool {
		allDetached := true
		deadline := time.Now().Add(userCodePatience)
		for _, i := range running {
			err := tapRunning(pid, &tapped.Threads[i], samples, deadline)
			allDetached = allDetached && (err == nil || errors.Is(err, errNotSeized))
		}
		return allDetached
	})
	return tapped
}

// tapAllBlocked reads the blocked threads, and returns the positions of the running ones too.
func tapAllBlocked(pid int) (tapped Capture, running []int) {
	tapped.PID = pid
	for _, tid := range threadIDs(pid) {
		thread, err := tapBlocked(pid, tid)
		switch {
		case errors.Is(err, errRunning) && len(running) < maxHalted:
			running = append(running, len(tapped.Threads))
		case errors.Is(err, fs.ErrPermission):
			tapped.Denied = true
		}
		tapped.Threads = append(tapped.Threads, thread)
	}
	return tapped, running
}

// awaitObservation waits until each running thread has blocked, or has been observed for long enough.
// It reports whether it had to wait.
func awaitObservation(pid int, tapped Capture, running []int) (waited bool) {
	enough := map[int]time.Time{}
	for _, i := range running {
		tid := tapped.Threads[i].ID
		before, _ := observe(pid, tid)
		enough[tid] = before.at.Add(minObservation)
	}
	for {
		maps.DeleteFunc(enough, func(tid int, at time.Time) bool {
			return time.Now().After(at) || readText(threadPath(pid, tid, "syscall")) != "running"
		})
		if len(enough) == 0 {
			return waited
		}
		time.Sleep(10 * time.Millisecond)
		waited = true
	}
}

// threadIDs lists a process's threads, the main thread first.
func threadIDs(pid int) []int {
	entries, _ := os.ReadDir(procPath(pid, "task"))
	var others []int
	for _, entry := range entries {
		if tid, err := strconv.Atoi(entry.Name()); err == nil && tid != pid {
			others = append(others, tid)
		}
	}
	slices.Sort(others)
	return append([]int{pid}, others...)
}

var errRunning = errors.New("the thread is running")

// tapBlocked reads a thread from /proc, which has "number arguments... sp pc" for a blocked one.
func tapBlocked(pid, tid int) (CapturedThread, error) {
	thread := CapturedThread{ID: tid}
	file := threadPath(pid, tid, "syscall")
	before, err := os.ReadFile(file)
	if err != nil {
		return thread, err
	}
	fields := strings.Fields(string(before))
	if len(fields) < 3 {
		return thread, errRunning
	}
	values := make([]uint64, len(fields))
	for i, field := range fields {
		values[i], _ = strconv.ParseUint(field, 0, 64)
	}
	sp, pc := values[len(values)-2], values[len(values)-1]
	stack := copyStack(tid, sp)
	if after, _ := os.ReadFile(file); string(after) != string(before) {
		return thread, errRunning
	}
	thread.Regs.PC, thread.Stack = pc, stack
	thread.Regs.set(regSP, sp)
	if len(values) == 9 {
		thread.Syscall = values[:7]
	}
	return thread, nil
}

// tapRunning samples a running thread if that is safe. If the thread blocks meanwhile, it is read as
// any blocked thread is.
func tapRunning(pid int, thread *CapturedThread, samples int, deadline time.Time) error {
	before, now := observe(pid, thread.ID)
	// A thread that has not been observed for long enough was seen to block a moment ago.
	barelyObserved := now.at.Sub(before.at) < minObservation
	if barelyObserved || worksInKernel(before, now) {
		if barelyObserved || now.sleeps-before.sleeps >= manySleeps {
			tapOnceBlocked(pid, thread, deadline)
		}
		return nil
	}
	// A long system call that has only just begun shows in no counter, so wait until the thread is seen
	// running its own code.
	start := readCounters(pid, thread.ID)
	for !leftKernel(start, readCounters(pid, thread.ID)) {
		if tapIfBlocksSoon(pid, thread) || time.Now().After(deadline) {
			return nil
		}
	}
	for range max(samples, 1) {
		if tapIfBlocksSoon(pid, thread) || worksInKernel(start, readCounters(pid, thread.ID)) {
			return nil
		}
		err := whileHalted(thread.ID, func(regs registers) {
			if thread.Stack == nil {
				thread.Regs = regs
				thread.Stack = copyStack(thread.ID, regs.R[regSP])
			}
			thread.Samples = append(thread.Samples, append(regs.R[:], vectorHash(thread.ID)))
		})
		if err != nil {
			return err
		}
		countHalt(thread.ID)
		start.sleeps++
	}
	return nil
}

// tapOnceBlocked waits for a thread that blocks often to do so again. On a crowded node, a loop that polls with
// short sleeps mostly waits for a CPU, and without its stack it would be taken for a computation.
func tapOnceBlocked(pid int, thread *CapturedThread, deadline time.Time) {
	began := time.Now()
	for !tapIfBlocksSoon(pid, thread) {
		if time.Since(began) > blockPatience || time.Now().After(deadline) {
			return
		}
	}
}

// tapIfBlocksSoon watches a running thread for about a millisecond. If the thread blocks or ends in that time,
// tapIfBlocksSoon reads it and reports true.
func tapIfBlocksSoon(pid int, thread *CapturedThread) bool {
	for range 4 {
		pause(200 * time.Microsecond)
		blocked, err := tapBlocked(pid, thread.ID)
		if errors.Is(err, errRunning) {
			continue
		}
		if err == nil {
			blocked.Samples = thread.Samples
			*thread = blocked
		}
		return true
	}
	return false
}

// copyStack copies up to the first page that cannot be read.
func copyStack(tid int, sp uint64) []byte {
	buffer := make([]byte, stackCopy)
	var remote []unix.RemoteIovec
	for at, end := sp, sp+stackCopy; at < end; {
		next := min(at&^(pageSize-1)+pageSize, end)
		remote = append(remote, unix.RemoteIovec{Base: uintptr(at), Len: int(next - at)})
		at = next
	}
	local := []unix.Iovec{{Base: &buffer[0]}}
	local[0].SetLen(len(buffer))
	n, err := unix.ProcessVMReadv(tid, local, remote, 0)
	if err != nil {
		return nil
	}
	return slices.Clone(buffer[:n])
}

func procPath(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }

func threadPath(pid, tid int, name string) string {
	return fmt.Sprintf("/proc/%d/task/%d/%s", pid, tid, name)
}
