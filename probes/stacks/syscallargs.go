package stacks

import (
	"bytes"
	"encoding/binary"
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
	info, _ := lookUpSyscall(call)
	switch info.file {
	case pathInFirstArg:
		arguments.Path, err = copyPath(pid, tid, call, call.Args[0])
	case pathInSecondArg:
		arguments.Path, err = copyPath(pid, tid, call, call.Args[1])
	case fdsInPollArray:
		arguments.OnlyAwaitedFD = onlyPolledFD(tid, call)
	case fdsInSelectSet:
		arguments.OnlyAwaitedFD = onlySelectedFD(tid, call)
	case noFile, fdInFirstArg, fdsInEpoll:
	}
	return arguments, err
}

func onlyPolledFD(tid int, call procfs.Syscall) optional.Value[int] {
	const fdSize = 4 // The descriptor is the first field of a struct pollfd.
	if call.Args[1] != 1 {
		return optional.Value[int]{}
	}
	data := copyMemory(tid, call.Args[0], fdSize)
	if len(data) < fdSize {
		return optional.Value[int]{}
	}
	return optional.Value[int]{Value: int(int32(binary.LittleEndian.Uint32(data))), Set: true}
}

// onlySelectedFD looks only at a set that fits into one word.
func onlySelectedFD(tid int, call procfs.Syscall) optional.Value[int] {
	const wordSize = 8
	count := uint64(uint32(call.Args[0]))
	if count == 0 || count > 8*wordSize || call.Args[1] == 0 {
		return optional.Value[int]{}
	}
	data := copyMemory(tid, call.Args[1], wordSize)
	if len(data) < wordSize {
		return optional.Value[int]{}
	}
	awaited := binary.LittleEndian.Uint64(data) & (1<<count - 1)
	if bits.OnesCount64(awaited) != 1 {
		return optional.Value[int]{}
	}
	return optional.Value[int]{Value: bits.TrailingZeros64(awaited), Set: true}
}

// copyPath copies the string at an address. That text is stored with an incident, so it must not be other data of the
// job's, which the buffer may hold between two calls.
func copyPath(pid, tid int, call procfs.Syscall, address uint64) (optional.Value[string], error) {
	var data []byte
	if !staysInCall(procfs.Thread(pid, tid), call, func() { data = copyMemory(tid, address, unix.PathMax) }) {
		return optional.Value[string]{}, errRunning
	}
	path, _, whole := bytes.Cut(data, []byte{0})
	if !whole {
		return optional.Value[string]{}, nil
	}
	return optional.Value[string]{Value: string(path), Set: true}, nil
}

// staysInCall runs work, and reports whether the thread was blocked in the call all the while. Equal registers do not
// prove that, because a loop makes one call after another with the same registers.
func staysInCall(thread procfs.Dir, call procfs.Syscall, work func()) bool {
	sleepsBefore := thread.Status().VoluntarySwitches
	work()
	callAfter, err := thread.Syscall()
	return err == nil && callAfter == call && thread.Status().VoluntarySwitches == sleepsBefore
}
