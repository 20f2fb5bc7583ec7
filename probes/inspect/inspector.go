package inspect

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

// readEachTimeout is how long one call of readEach waits for all of its processes.
const readEachTimeout = 3 * time.Second

// Inspector reads the job's processes. A stuck process can block a read for ever, so an Inspector has at most one
// read of each process under way. Its zero value is ready.
type Inspector struct {
	// locks maps a pid to a channel of capacity one, which is full while that process is being read.
	locks sync.Map
}

// readLimiter bounds our threads that are busy reading the job's processes.
var readLimiter = proc.NewThreadLimiter()

// readEach calls read for all processes, a few at a time. It calls use, on the caller's goroutine, for each result
// that comes in time. A read that panics has no result.
func readEach[T any](
	ctx context.Context, in *Inspector, processes []proc.Process, read func(pid int) T, use func(index int, value T),
) {
	type result struct {
		index    int
		value    T
		finished bool
	}
	ctx, cancel := context.WithTimeout(ctx, readEachTimeout)
	defer cancel()
	results := make(chan result, len(processes))
	for i, process := range processes {
		go func() {
			var value T
			finished := in.runExclusively(ctx, process.PID, func() { value = read(process.PID) })
			results <- result{index: i, value: value, finished: finished}
		}()
	}
	for range processes {
		select {
		case r := <-results:
			if r.finished {
				use(r.index, r.value)
			}
		case <-ctx.Done():
			for len(results) > 0 { // If use was slow, results that came in time are still waiting.
				if r := <-results; r.finished {
					use(r.index, r.value)
				}
			}
			return
		}
	}
}

// runExclusively runs read once no other read of the process is under way, unless ctx ends first. It reports whether
// read has run to its end.
func (in *Inspector) runExclusively(ctx context.Context, pid int, read func()) (finished bool) {
	stored, _ := in.locks.LoadOrStore(pid, make(chan struct{}, 1))
	lock := stored.(chan struct{})
	select {
	case lock <- struct{}{}:
	case <-ctx.Done():
		return false
	}
	readLimiter.Run(ctx.Done(), func() { finished = guard.Run("reading a process of the job", read) })
	in.locks.CompareAndDelete(pid, stored)
	<-lock
	return finished
}

// Environments returns the environment of each process, or nil for a process that cannot be read.
func (in *Inspector) Environments(ctx context.Context, processes []proc.Process) [][]string {
	environments := make([][]string, len(processes))
	read := func(pid int) []string { return procfs.Process(pid).Environ() }
	readEach(ctx, in, processes, read, func(i int, environ []string) { environments[i] = environ })
	return environments
}

// UsingCUDA counts the processes that have loaded the CUDA driver.
func (in *Inspector) UsingCUDA(ctx context.Context, processes []proc.Process) (count int) {
	read := func(pid int) bool { return procfs.Process(pid).Maps().HasCUDADriver() }
	readEach(ctx, in, processes, read, func(_ int, loaded bool) {
		if loaded {
			count++
		}
	})
	return count
}

// MappedFiles returns the files that any of the processes has mapped and that have part in their path. complete
// means that every process was read in time.
func (in *Inspector) MappedFiles(
	ctx context.Context, processes []proc.Process, part string,
) (paths []string, complete bool) {
	readCount := 0
	read := func(pid int) []string { return procfs.Process(pid).Maps().Paths(part) }
	readEach(ctx, in, processes, read, func(_ int, mapped []string) {
		paths = append(paths, mapped...)
		readCount++
	})
	return paths, readCount == len(processes)
}

// FilesBeingWritten returns the files that each process is writing.
func (in *Inspector) FilesBeingWritten(ctx context.Context, processes []proc.Process) [][]proc.File {
	files := make([][]proc.File, len(processes))
	readEach(ctx, in, processes, proc.FilesBeingWritten, func(i int, written []proc.File) { files[i] = written })
	return files
}

// memoryAccess says whether a child can read the memory of a process.
type memoryAccess struct {
	// fd is the child's descriptor for the memory, or 0 if the memory was not opened.
	fd int
	// denied means that the kernel has refused to open the memory.
	denied bool
}

// passMemory opens the memory of each process for a child. Under Yama only an ancestor of a process may do that, so
// the child cannot. The caller must close child.Files.
func (in *Inspector) passMemory(ctx context.Context, child *proc.Helper, processes []proc.Process) []memoryAccess {
	type opened struct {
		file *os.File
		err  error
	}
	open := func(pid int) opened {
		file, err := procfs.Process(pid).OpenMemory()
		return opened{file: file, err: err}
	}
	access := make([]memoryAccess, len(processes))
	readEach(ctx, in, processes[:min(len(processes), maxMemoryFiles())], open, func(i int, memory opened) {
		if memory.err == nil {
			access[i].fd = passFile(child, memory.file)
		}
		access[i].denied = errors.Is(memory.err, fs.ErrPermission) && !processes[i].Dead()
	})
	return access
}
