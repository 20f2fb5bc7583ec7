package stacks

import (
	"math/bits"

	"golang.org/x/sys/unix"

	"stepwatch/internal/optional"
	"stepwatch/internal/procfs"
)

// CopiedArguments holds the arguments that a system call was given by pointer. They are copied while the thread is
// still in the call, because the job may reuse their buffers afterwards. A value is missing if the call does not take
// it, or if the memory cannot be read.
type CopiedArguments struct {
	Path optional.Value[string]
	// OnlyAwaitedFD is the descriptor for which poll or select waits, if there is exactly one.
	OnlyAwaitedFD optional.Value[int]
}

// copyArguments copies the arguments of the call in which a thread is blocked. The error is errRunning if the thread
// has woken meanwhile.
func copyArguments(pid, tid int, call procfs.Syscall) (arguments CopiedArguments, err error) {
	const bitsInWord = 64
	info, _ := lookUpSyscall(call)
	fdCount := uint64(uint32(call.Args[0]))
	switch {
	case info.file == pathInFirstArg:
		arguments.Path, err = copyPath(pid, tid, call, call.Args[0])
	case info.file == pathInSecondArg:
		arguments.Path, err = copyPath(pid, tid, call, call.Args[1])
	case info.file == fdsInPollArray && call.Args[1] == 1:
		fd := copyFromMemory(pid, func(memory *remoteMemory) int { return int(int32(memory.u32(call.Args[0]))) })
		arguments.OnlyAwaitedFD = fd
	case info.file == fdsInSelectSet && fdCount > 0 && fdCount <= bitsInWord && call.Args[1] != 0:
		word := copyFromMemory(pid, func(memory *remoteMemory) uint64 { return memory.u64(call.Args[1]) })
		awaited := word.Value & (1<<fdCount - 1)
		if bits.OnesCount64(awaited) == 1 {
			arguments.OnlyAwaitedFD = optional.Value[int]{Value: bits.TrailingZeros64(awaited), Set: true}
		}
	}
	return arguments, err
}

// copyPath copies the string at an address. That text is stored with an incident, so it must not be other data of the
// job's, which the buffer may hold between two calls.
func copyPath(pid, tid int, call procfs.Syscall, address uint64) (optional.Value[string], error) {
	var path optional.Value[string]
	stayed := staysInCall(procfs.Thread(pid, tid), call, func() {
		path = copyFromMemory(pid, func(memory *remoteMemory) string { return memory.cString(address, unix.PathMax) })
	})
	if !stayed {
		return optional.Value[string]{}, errRunning
	}
	return path, nil
}

// staysInCall runs work, and reports whether the thread was blocked in the call all the while. Equal registers do not
// prove that, because a loop makes one call after another with the same registers.
func staysInCall(thread procfs.Dir, call procfs.Syscall, work func()) bool {
	sleepsBefore := thread.Status().VoluntarySwitches
	work()
	callAfter, err := thread.Syscall()
	return err == nil && callAfter == call && thread.Status().VoluntarySwitches == sleepsBefore
}

// copyFromMemory returns what read finds in a process's memory. The value is missing if a read has failed.
func copyFromMemory[T any](pid int, read func(*remoteMemory) T) optional.Value[T] {
	file, err := OpenMemory(pid)
	if err != nil {
		return optional.Value[T]{}
	}
	defer file.Close()
	memory := newRemoteMemory(file)
	value := read(memory)
	if memory.failed {
		return optional.Value[T]{}
	}
	return optional.Value[T]{Value: value, Set: true}
}
