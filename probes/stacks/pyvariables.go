package stacks

import (
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// This file reads the few Python variables that explain a stack.

// maxLockDepth is how many calls may lie between a library's wait for a lock and the innermost frame.
const maxLockDepth = 8

// uncaughtException describes sys.last_value, where the interpreter keeps the exception that has ended the script.
func (r objectReader) uncaughtException(runtime uint64) string {
	// The main interpreter is the oldest, and so the last in the list.
	interpreterState := r.memory.u64(runtime + r.layout.runtime.firstInterpreter)
	for range maxThreads {
		next := r.memory.u64(interpreterState + r.layout.interpreter.next)
		if next == 0 {
			break
		}
		interpreterState = next
	}
	sysDict := r.memory.u64(interpreterState + r.layout.interpreter.sysDict)
	return r.describeException(r.dictItem(sysDict, "last_value"))
}

// confirmedText returns the text that read finds, if a second reading of the memory gives the same. The job runs on
// while it is read, so it may free an object and put other data in its place.
func confirmedText(layout *pythonLayout, source io.ReaderAt, read func(objectReader) string) string {
	text := read(objectReader{layout: layout, memory: newRemoteMemory(source)})
	if text == "" || text != read(objectReader{layout: layout, memory: newRemoteMemory(source)}) {
		return ""
	}
	return text
}

// excInfoOffsets leads from a thread state to a list of _PyErr_StackItem. The list has one item for the thread, and
// one for each running generator.
type excInfoOffsets struct {
	firstItem    uint64 // in the thread state
	value        uint64 // in an item
	previousItem uint64 // in an item
}

func excInfoOffsetsOf(minor int) excInfoOffsets {
	switch {
	case minor <= 10:
		return excInfoOffsets{firstItem: 144, value: 8, previousItem: 24}
	case minor == 12:
		return excInfoOffsets{firstItem: 104, value: 0, previousItem: 8}
	}
	return excInfoOffsets{firstItem: 120, value: 0, previousItem: 8}
}

// handledException describes the error that a thread is handling. SystemExit and KeyboardInterrupt do not count as
// errors.
func (r objectReader) handledException(threadState uint64) string {
	if threadState == 0 {
		return ""
	}
	offsets := excInfoOffsetsOf(r.layout.minor)
	item := r.memory.u64(threadState + offsets.firstItem)
	for count := 0; item != 0 && count < maxItems; count++ {
		if value := r.memory.u64(item + offsets.value); r.isInstance(value, "Exception") {
			return r.describeException(value)
		}
		item = r.memory.u64(item + offsets.previousItem)
	}
	return ""
}

// explainWaits adds to a snapshot the lock files for which its threads poll, the threads that they join, and the rank
// with which the process waits to join its job. It adds the positions of loops to the stacks.
func (r objectReader) explainWaits(snapshot *Process, stacks map[int]pythonStack) {
	for i, thread := range snapshot.Threads {
		frames := slices.Concat(stacks[thread.ID]...)
		if thread.Lock == nil {
			snapshot.Threads[i].Lock = r.polledLock(procfs.Process(snapshot.PID), frames)
		}
		if snapshot.Rendezvous == nil {
			snapshot.Rendezvous = r.rendezvous(frames)
		}
		snapshot.Threads[i].Joins = snapshot.OuterID(r.joinedThread(frames))
		r.addLoopPositions(thread, stacks[thread.ID])
		r.addVariables(stacks[thread.ID])
	}
}

// joinedThread returns the kernel's id of the thread for which a thread waits in Thread.join, or 0.
func (r objectReader) joinedThread(frames []Frame) int {
	const maxJoinDepth = 2
	for _, frame := range frames[:min(len(frames), maxJoinDepth)] {
		if frame.Function == "join" && path.Base(frame.File) == "threading.py" {
			id, _ := r.smallInt(r.attribute(r.local(frame.address, "self"), "_native_id"))
			return id
		}
	}
	return 0
}

// polledLock finds the file for which a thread waits in filelock or in PyTorch's FileBaton. These libraries poll, so
// no system call shows the file.
func (r objectReader) polledLock(process procfs.Dir, frames []Frame) *Lock {
	for _, frame := range frames[:min(len(frames), maxLockDepth)] {
		var lock Lock
		switch {
		case strings.Contains(frame.File, "filelock"):
			lock.Path = r.str(r.local(frame.address, "lock_filename"))
			lock.Marker = r.isInstance(r.local(frame.address, "self"), "SoftFileLock")
		case strings.Contains(frame.File, "file_baton"):
			lock.Path = r.str(r.attribute(r.local(frame.address, "self"), "lock_file_path"))
			lock.Marker = true
		}
		if lock.Path == "" {
			continue
		}
		if !path.IsAbs(lock.Path) {
			lock.Path = path.Join(process.WorkingDir(), lock.Path)
		}
		var file unix.Stat_t
		if unix.Stat(process.InRoot(lock.Path), &file) != nil {
			return nil // The lock has just been released.
		}
		lock.Inode = file.Ino
		lock.Holder = procfs.LockHolder(file.Ino)
		return &lock
	}
	return nil
}

// rendezvous returns the rank and the world size of a thread that is inside init_process_group. If both come from the
// environment, only the functions that init_process_group calls have their values, so the search goes inwards.
func (r objectReader) rendezvous(frames []Frame) *Rendezvous {
	initCall := slices.IndexFunc(frames, func(frame Frame) bool { return frame.Function == "init_process_group" })
	for _, frame := range slices.Backward(frames[:initCall+1]) {
		rank, hasRank := r.smallInt(r.local(frame.address, "rank"))
		worldSize, hasWorldSize := r.smallInt(r.local(frame.address, "world_size"))
		if hasRank && hasWorldSize && worldSize > 0 {
			return &Rendezvous{Rank: rank, World: worldSize}
		}
	}
	return nil
}
