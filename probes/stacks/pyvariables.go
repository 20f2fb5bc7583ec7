package stacks

import (
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// lockDepth is how many calls may lie between a library's wait for a lock and the innermost frame.
const lockDepth = 8

// readVariables adds to a snapshot what the variables of a Python process say about its stacks: its
// exceptions, the lock files for which it polls, and the rank with which it waits to join.
func (r *pythonReader) readVariables(p *Process, stacks map[int]pythonStack) {
	r.m = newMemory(r.source)
	objects := objectReader{r}
	p.Uncaught = objects.uncaught()
	p.Handling = objects.handling(r.states[p.PID])
	for i, thread := range p.Threads {
		frames := slices.Concat(stacks[thread.ID]...)
		if thread.Lock == nil {
			p.Threads[i].Lock = objects.polledLock(p.PID, frames)
		}
		if p.Rendezvous == nil {
			p.Rendezvous = objects.rendezvous(frames)
		}
	}
}

// uncaught describes sys.last_value, where the interpreter keeps the exception that has ended the script.
func (r objectReader) uncaught() string {
	// The main interpreter is the oldest, and so the last in the list.
	interp := r.m.u64(r.runtime + r.interpreters)
	for n := 0; n < maxThreads && r.m.u64(interp+r.nextInterpreter) != 0; n++ {
		interp = r.m.u64(interp + r.nextInterpreter)
	}
	return r.exception(r.item(r.m.u64(interp+r.sysDict), "last_value"))
}

// handling describes the error that a thread is handling. SystemExit and KeyboardInterrupt do not count as
// errors.
func (r objectReader) handling(state uint64) string {
	if state == 0 {
		return ""
	}
	// A thread state leads to a list with one item for the thread, and one for each running generator.
	var excInfo, excValue, previousItem uint64
	switch {
	case r.minor <= 10:
		excInfo, excValue, previousItem = 144, 8, 24
	case r.minor == 12:
		excInfo, excValue, previousItem = 104, 0, 8
	default:
		excInfo, excValue, previousItem = 120, 0, 8
	}
	item := r.m.u64(state + excInfo)
	for n := 0; item != 0 && n < maxItems; n++ {
		if value := r.m.u64(item + excValue); r.isInstance(value, "Exception") {
			return r.exception(value)
		}
		item = r.m.u64(item + previousItem)
	}
	return ""
}

// polledLock finds the file for which a thread waits in filelock or in PyTorch's FileBaton. These
// libraries poll, so no system call shows the file.
func (r objectReader) polledLock(pid int, frames []Frame) *Lock {
	for _, frame := range frames[:min(len(frames), lockDepth)] {
		var lock Lock
		switch {
		case strings.Contains(frame.File, "filelock"):
			lock.Path = r.text(r.local(frame.address, "lock_filename"))
			lock.Marker = r.isInstance(r.local(frame.address, "self"), "SoftFileLock")
		case strings.Contains(frame.File, "file_baton"):
			lock.Path = r.text(r.attribute(r.local(frame.address, "self"), "lock_file_path"))
			lock.Marker = true
		}
		if lock.Path == "" {
			continue
		}
		if !path.IsAbs(lock.Path) {
			directory, _ := os.Readlink(procPath(pid, "cwd"))
			lock.Path = path.Join(directory, lock.Path)
		}
		var file unix.Stat_t
		if unix.Stat(procPath(pid, "root"+lock.Path), &file) != nil {
			return nil // The lock has just been released.
		}
		lock.Inode = file.Ino
		lock.Holder = LockHolder(file.Ino)
		return &lock
	}
	return nil
}

// rendezvous returns the rank and the world size of a thread that is inside init_process_group. If both
// come from the environment, only the functions that init_process_group calls have their values.
func (r objectReader) rendezvous(frames []Frame) *Rendezvous {
	outermost := slices.IndexFunc(frames, func(f Frame) bool { return f.Function == "init_process_group" })
	for _, frame := range slices.Backward(frames[:outermost+1]) {
		rank, hasRank := r.number(r.local(frame.address, "rank"))
		world, hasWorld := r.number(r.local(frame.address, "world_size"))
		if hasRank && hasWorld && world > 0 {
			return &Rendezvous{Rank: rank, World: world}
		}
	}
	return nil
}
