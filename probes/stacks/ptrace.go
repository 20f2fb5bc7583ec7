package stacks

import (
	"errors"
	"hash/crc32"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
)

// This file halts a running thread with ptrace, for as long as it takes to copy the thread's registers and stack.
// haltsafety.go decides whether a thread may be halted.

// haltTimeout is how long a thread may take to halt. A thread that takes longer is inside the kernel.
const haltTimeout = 250 * time.Millisecond

// onTracerThread runs trace on a dedicated OS thread, the tracer. The tracer exits afterwards, unless trace reports
// that it has detached from every thread of the job. Only the tracer's exit releases a thread that was seized but
// never halted. The kernel also releases all traced threads if stepwatch dies.
func onTracerThread(trace func() (allDetached bool)) {
	done := make(chan struct{})
	guard.Go("sampling a running thread", func() {
		defer close(done)
		// Go ends an OS thread whose goroutine returns while locked to the thread.
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // Go never ends the main thread, so occupy it and use another.
			defer runtime.UnlockOSThread()
			onTracerThread(trace)
			return
		}
		if trace() {
			runtime.UnlockOSThread() // Near the limit on processes, Go could not replace the thread.
		}
	})
	<-done
}

// errNotSeized means that a thread has not been touched, because it is gone or has another tracer.
var errNotSeized = errors.New("cannot seize the thread")

// whileHalted calls use while a thread is halted. Seizing a thread sends no signal. whileHalted never calls wait,
// which would take from the kernel a signal that the thread was about to handle. After any error but errNotSeized the
// thread is still traced.
func whileHalted(tid int, use func(registers)) error {
	if unix.PtraceSeize(tid) != nil {
		return errNotSeized
	}
	if err := unix.PtraceInterrupt(tid); err != nil {
		return err
	}
	// Reading the registers fails until the thread has halted.
	var raw ptraceRegisters
	start := time.Now()
	for transferRegisters(unix.PTRACE_GETREGSET, tid, unix.NT_PRSTATUS, &raw) != nil {
		if time.Since(start) > haltTimeout {
			return errors.New("the thread did not halt")
		}
		sleepBriefly(20 * time.Microsecond)
	}
	use(raw.byDWARFNumber())

	signal, err := interceptedSignal(tid)
	if err != nil {
		return err
	}
	if raw.restartInterruptedCall() {
		_ = transferRegisters(unix.PTRACE_SETREGSET, tid, unix.NT_PRSTATUS, &raw)
	}
	return detach(tid, signal)
}

// interceptedSignal returns 0 if the thread has halted for our interrupt. The thread may instead have halted for a
// signal that came first, and that signal must still be delivered.
func interceptedSignal(tid int) (unix.Signal, error) {
	var info unix.Siginfo
	if err := ptrace(unix.PTRACE_GETSIGINFO, tid, 0, unsafe.Pointer(&info)); err != nil {
		return 0, err
	}
	if info.Code>>8 == unix.PTRACE_EVENT_STOP {
		return 0, nil
	}
	return unix.Signal(info.Signo), nil
}

// detach lets a halted thread run again, and delivers the signal unless it is 0.
func detach(tid int, signal unix.Signal) error {
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, uintptr(signal), 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// floatRegistersHash returns a hash of the floating-point and vector registers of a halted thread.
func floatRegistersHash(tid int) uint64 {
	var state [512]byte
	_ = transferRegisters(unix.PTRACE_GETREGSET, tid, unix.NT_PRFPREG, &state)
	return uint64(crc32.ChecksumIEEE(state[:]))
}

// transferRegisters reads or writes one set of a halted thread's registers.
func transferRegisters[T any](request, tid int, set uintptr, data *T) error {
	vector := unix.Iovec{Base: (*byte)(unsafe.Pointer(data))}
	vector.SetLen(int(unsafe.Sizeof(*data)))
	return ptrace(request, tid, set, unsafe.Pointer(&vector))
}

func ptrace(request, tid int, address uintptr, data unsafe.Pointer) error {
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), address, uintptr(data), 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// sleepBriefly can sleep for less than the millisecond to which Go's timers round.
func sleepBriefly(duration time.Duration) {
	timespec := unix.NsecToTimespec(duration.Nanoseconds())
	_ = unix.Nanosleep(&timespec, nil)
}
