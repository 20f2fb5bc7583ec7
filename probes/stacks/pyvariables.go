package stacks

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// This file reads the few Python variables that say what a thread waits for.

// maxLockDepth is how many calls may lie between a library's wait for a lock and the innermost frame.
const maxLockDepth = 8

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
