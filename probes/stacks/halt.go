package stacks

import (
	"errors"
	"hash/crc32"
	"runtime"
	"time"
	"unsafe"

	"stepwatch/internal/guard"

	"golang.org/x/sys/unix"
)

// haltPatience is how long a thread may take to halt. One that is slower is inside the kernel.
const haltPatience = 250 * time.Millisecond

// asTracer runs f on a dedicated OS thread, the tracer. The tracer exits afterwards, unless f reports that
// it has detached from every thread of the job. Only the tracer's exit releases a thread that was seized
// but never halted. The kernel also releases all traced threads if stepwatch dies.
func asTracer(f func() (allDetached bool)) {
	done := make(chan struct{})
	guard.Go("sampling a running thread", func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // Go never ends the main thread.
			defer runtime.UnlockOSThread()
			asTracer(f)
			return
		}
		if f() {
			runtime.UnlockOSThread() // Near the limit on processes, Go could not replace the thread.
		}
	})
	<-done
}

// errNotSeized means that a thread has not been touched, because it is gone or has another tracer.
var errNotSeized = errors.New("cannot seize the thread")

// whileHalted calls f while a thread stands still. Seizing sends no signal. It never calls wait, which
// would take from the kernel a signal that the thread was about to handle.
func whileHalted(tid int, f func(registers)) error {
	if unix.PtraceSeize(tid) != nil {
		return errNotSeized
	}
	if err := unix.PtraceInterrupt(tid); err != nil {
		return err
	}
	var raw rawRegisters
	for start := time.Now(); regset(unix.PTRACE_GETREGSET, tid, unix.NT_PRSTATUS, unsafe.Pointer(&raw), unsafe.Sizeof(raw)) != nil; {
		if time.Since(start) > haltPatience {
			return errors.New("the thread did not halt")
		}
		pause(20 * time.Microsecond)
	}
	f(raw.dwarf())

	// The thread may have halted for a signal that came first. That one must still be delivered.
	var info unix.Siginfo
	if err := ptrace(unix.PTRACE_GETSIGINFO, tid, 0, unsafe.Pointer(&info)); err != nil {
		return err
	}
	if info.Code>>8 == unix.PTRACE_EVENT_STOP {
		info.Signo = 0
	}
	if raw.undoInterruption() {
		_ = regset(unix.PTRACE_SETREGSET, tid, unix.NT_PRSTATUS, unsafe.Pointer(&raw), unsafe.Sizeof(raw))
	}
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, uintptr(info.Signo), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// vectorHash sums up the floating-point registers of a halted thread.
func vectorHash(tid int) uint64 {
	var state [512]byte
	_ = regset(unix.PTRACE_GETREGSET, tid, unix.NT_PRFPREG, unsafe.Pointer(&state), unsafe.Sizeof(state))
	return uint64(crc32.ChecksumIEEE(state[:]))
}

func regset(request, tid int, set uintptr, data unsafe.Pointer, size uintptr) error {
	vector := unix.Iovec{Base: (*byte)(data)}
	vector.SetLen(int(size))
	return ptrace(request, tid, set, unsafe.Pointer(&vector))
}

func ptrace(request, tid int, address uintptr, data unsafe.Pointer) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), address, uintptr(data), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// pause sleeps for less than the millisecond to which Go's timers round.
func pause(d time.Duration) {
	duration := unix.NsecToTimespec(d.Nanoseconds())
	_ = unix.Nanosleep(&duration, nil)
}
