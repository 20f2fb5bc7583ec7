package stacks

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

const (
	// stackCopySize is how much of each stack is copied together with the registers. The frames beyond the copy belong
	// to calls that last long enough to be read later.
	stackCopySize = 32 << 10
	// maxHaltedThreads bounds the running threads of one process that are halted for their registers.
	maxHaltedThreads = 16
	// runningThreadsTimeout is how long we wait, for each process, to see its running threads outside the kernel.
	runningThreadsTimeout = 1500 * time.Millisecond
	// blockAgainTimeout is how much of runningThreadsTimeout one thread gets to block again.
	blockAgainTimeout = 750 * time.Millisecond
)

// Capture is the raw state of a process's threads, from which a Reader makes a Process.
type Capture struct {
	PID int
	// Threads has the main thread first.
	Threads []CapturedThread
	// Denied means that the kernel does not let us read the process.
	Denied bool
}

// CapturedThread is the raw state of one thread. Only the ID is set for a thread that could not be read safely.
type CapturedThread struct {
	ID        int
	Registers registers
	// Stack is a copy of the memory from the stack pointer up.
	Stack []byte
	// Syscall says in which system call the thread is blocked, if in any.
	Syscall procfs.Syscall
	// Arguments holds what the pointers among the call's arguments lead to.
	Arguments CopiedArguments
	// Samples has the register values from each time that the thread was halted.
	Samples [][]uint64
}

// OpenMemory opens a process's memory for a Reader. The kernel checks permission when the file is opened, so the file
// also serves a child that is no ancestor of the process.
func OpenMemory(pid int) (*os.File, error) { return procfs.Process(pid).OpenMemory() }

// CaptureThreads takes the registers and the top of the stack of each thread. A blocked thread is read without being
// touched. A thread that keeps running its own code is halted for some microseconds, up to samples times. A thread that
// runs inside the kernel is left alone. Telling the last two apart takes a second when a thread is first seen running.
// CaptureThreads can block on a stuck process.
func CaptureThreads(pid, samples int) Capture {
	capture, running := captureBlockedThreads(pid)
	if awaitObservation(pid, running) {
		capture, running = captureBlockedThreads(pid) // The blocked threads may have moved during the wait.
	}
	if len(running) == 0 {
		return capture
	}
	onTracerThread(func() (allDetached bool) {
		allDetached = true
		deadline := time.Now().Add(runningThreadsTimeout)
		for i, thread := range capture.Threads {
			if !slices.Contains(running, thread.ID) {
				continue
			}
			err := captureRunning(pid, &capture.Threads[i], samples, deadline)
			if err != nil && !errors.Is(err, errNotSeized) {
				allDetached = false
			}
		}
		return allDetached
	})
	return capture
}

// captureBlockedThreads reads the blocked threads. It also returns the ids of the running threads that may be halted.
func captureBlockedThreads(pid int) (capture Capture, running []int) {
	capture.PID = pid
	for _, tid := range threadIDs(pid) {
		thread, err := captureBlocked(pid, tid)
		switch {
		case errors.Is(err, errRunning) && len(running) < maxHaltedThreads:
			running = append(running, tid)
		case errors.Is(err, fs.ErrPermission):
			capture.Denied = true
		}
		capture.Threads = append(capture.Threads, thread)
	}
	return capture, running
}

// threadIDs lists a process's threads, the main thread first.
func threadIDs(pid int) []int {
	others := slices.DeleteFunc(procfs.Process(pid).ThreadIDs(), func(tid int) bool { return tid == pid })
	return append([]int{pid}, others...)
}

// awaitObservation waits until each running thread has blocked, or has been observed for minObservation. It reports
// whether it had to wait.
func awaitObservation(pid int, running []int) (waited bool) {
	observeUntil := map[int]time.Time{}
	for _, tid := range running {
		before, _ := observe(pid, tid)
		observeUntil[tid] = before.at.Add(minObservation)
	}
	for {
		maps.DeleteFunc(observeUntil, func(tid int, end time.Time) bool {
			return time.Now().After(end) || !isRunning(pid, tid)
		})
		if len(observeUntil) == 0 {
			return waited
		}
		time.Sleep(10 * time.Millisecond)
		waited = true
	}
}

func isRunning(pid, tid int) bool {
	state, err := procfs.Thread(pid, tid).Syscall()
	return err == nil && state.Running
}

var errRunning = errors.New("the thread is running")

// captureBlocked reads a blocked thread without touching it. /proc shows only two of such a thread's registers: the
// stack pointer and the program counter. The error is errRunning if the thread has moved while its stack was copied.
func captureBlocked(pid, tid int) (CapturedThread, error) {
	thread := CapturedThread{ID: tid}
	dir := procfs.Thread(pid, tid)
	before, err := dir.Syscall()
	if err != nil {
		return thread, err
	}
	if before.Running {
		return thread, errRunning
	}
	stack := copyStack(tid, before.SP)
	arguments, err := copyArguments(pid, tid, before)
	if err != nil {
		return thread, err
	}
	after, err := dir.Syscall()
	if err != nil || after != before {
		return thread, errRunning
	}
	thread.Registers.PC = before.PC
	thread.Registers.set(regSP, before.SP)
	thread.Stack = stack
	thread.Syscall = before
	thread.Arguments = arguments
	return thread, nil
}

// captureRunning halts a running thread for its registers, if that is safe. If the thread blocks meanwhile, it is read
// as any blocked thread is.
func captureRunning(pid int, thread *CapturedThread, samples int, deadline time.Time) error {
	before, now := observe(pid, thread.ID)
	// awaitObservation stops waiting early only for a thread that it has seen blocked.
	blockedJustNow := now.at.Sub(before.at) < minObservation
	if blockedJustNow || worksInKernel(before, now) || ranAlmostOnlyInKernel(before, now) {
		if blockedJustNow || blocksOften(before, now) {
			captureOnceBlocked(pid, thread, deadline)
		}
		return nil
	}
	// A long system call that has only just begun shows in no counter, so wait until the thread is seen running its
	// own code.
	start := readCounters(pid, thread.ID)
	for !ranInUserSpace(start, readCounters(pid, thread.ID)) {
		if captureIfBlocksSoon(pid, thread) || time.Now().After(deadline) {
			return nil
		}
	}
	for range max(samples, 1) {
		if captureIfBlocksSoon(pid, thread) || worksInKernel(start, readCounters(pid, thread.ID)) {
			return nil
		}
		if err := whileHalted(thread.ID, thread.addSample); err != nil {
			return err
		}
		history.countHalt(thread.ID)
		start.sleeps++ // The kernel counts our halt as a sleep.
	}
	return nil
}

// addSample records the registers of the halted thread. The first sample also copies the stack.
func (t *CapturedThread) addSample(regs registers) {
	if t.Stack == nil {
		t.Registers = regs
		t.Stack = copyStack(t.ID, regs.Values[regSP])
	}
	t.Samples = append(t.Samples, append(regs.Values[:], floatRegistersHash(t.ID)))
}

// captureOnceBlocked waits for a thread that blocks often to do so again. On a crowded node, a loop that polls with
// short sleeps mostly waits for a CPU, and without its stack the loop would be taken for a computation.
func captureOnceBlocked(pid int, thread *CapturedThread, deadline time.Time) {
	began := time.Now()
	for !captureIfBlocksSoon(pid, thread) {
		if time.Since(began) > blockAgainTimeout || time.Now().After(deadline) {
			return
		}
	}
}

// captureIfBlocksSoon watches a running thread for about a millisecond, and reads the thread if it blocks. It reports
// whether the thread has blocked or ended.
func captureIfBlocksSoon(pid int, thread *CapturedThread) bool {
	for range 4 {
		sleepBriefly(200 * time.Microsecond)
		blocked, err := captureBlocked(pid, thread.ID)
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

func copyStack(tid int, sp uint64) []byte { return copyMemory(tid, sp, stackCopySize) }

// copyMemory copies at most limit bytes from an address, up to the first page that cannot be read. It asks for each
// page separately, because process_vm_readv does not promise to deliver a part of one range.
func copyMemory(tid int, address, limit uint64) []byte {
	var remote []unix.RemoteIovec
	end := address + limit
	for start := address; start < end; {
		next := min(pageStart(start)+pageSize, end)
		remote = append(remote, unix.RemoteIovec{Base: uintptr(start), Len: int(next - start)})
		start = next
	}
	buffer := make([]byte, limit)
	local := []unix.Iovec{{Base: &buffer[0]}}
	local[0].SetLen(len(buffer))
	size, err := unix.ProcessVMReadv(tid, local, remote, 0)
	if err != nil {
		return nil
	}
	return slices.Clone(buffer[:size])
}
