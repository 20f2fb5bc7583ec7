// Package inspect runs the probes that can hang or crash, each in a child with a deadline. For every
// probe it has the parent's half, and the child's beside it.
package inspect

import (
	"context"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
)

// Roles holds the main functions of the children, by their argv[0].
var Roles = map[string]func() error{
	stacksRole: readStacks, surveyRole: survey, watchRole: watch, exerciseRole: exercise, hostRole: readHost,
}

// touchTimeout is how long a process may take to let us in.
const touchTimeout = 3 * time.Second

// Inspector reads processes. A stuck process can hold one of its goroutines for ever, so it remembers
// those, and does not send a second after it. Its zero value is ready.
type Inspector struct{ entered sync.Map }

// processGate bounds our threads that are busy reading the job's processes.
var processGate = proc.NewGate()

// each calls f for all processes, a few at a time, and passes on the results that come in time.
func each[T any](ctx context.Context, in *Inspector, all []proc.Process, f func(pid int) T, use func(i int, result T)) {
	type result struct {
		i        int
		value    T
		finished bool // f has run, and has not panicked
	}
	ctx, cancel := context.WithTimeout(ctx, touchTimeout)
	defer cancel()
	results := make(chan result, len(all))
	for i, p := range all {
		slot, _ := in.entered.LoadOrStore(p.PID, make(chan struct{}, 1))
		go func() {
			select {
			case slot.(chan struct{}) <- struct{}{}:
			case <-ctx.Done():
				return
			}
			var value T
			finished := false
			processGate.Run(ctx.Done(), func() {
				finished = guard.Run("reading a process of the job", func() { value = f(p.PID) })
			})
			in.entered.CompareAndDelete(p.PID, slot)
			<-slot.(chan struct{})
			results <- result{i, value, finished}
		}()
	}
	for range all {
		select {
		case r := <-results:
			if r.finished {
				use(r.i, r.value)
			}
		case <-ctx.Done():
			for len(results) > 0 { // use may have taken its time
				r := <-results
				if r.finished {
					use(r.i, r.value)
				}
			}
			return
		}
	}
}

// Environments returns the environment of each process, or nil for one that cannot be read.
func (in *Inspector) Environments(ctx context.Context, all []proc.Process) [][]string {
	environments := make([][]string, len(all))
	each(ctx, in, all, proc.Environ, func(i int, environ []string) { environments[i] = environ })
	return environments
}

// UsingCUDA counts the processes that have loaded the CUDA driver.
func (in *Inspector) UsingCUDA(ctx context.Context, all []proc.Process) (count int) {
	each(ctx, in, all, func(pid int) bool { return len(proc.Mapped(pid, "/libcuda.so")) > 0 }, func(_ int, loaded bool) {
		if loaded {
			count++
		}
	})
	return count
}

// Mapped returns the files in a folder that any of the processes has mapped, and whether all could be read.
func (in *Inspector) Mapped(ctx context.Context, all []proc.Process, dir string) (paths []string, complete bool) {
	read := 0
	each(ctx, in, all, func(pid int) []string { return proc.Mapped(pid, dir) }, func(_ int, mapped []string) {
		paths, read = append(paths, mapped...), read+1
	})
	return paths, read == len(all)
}

// Written returns the files that each process is writing.
func (in *Inspector) Written(ctx context.Context, all []proc.Process) [][]proc.File {
	files := make([][]proc.File, len(all))
	each(ctx, in, all, proc.Written, func(i int, written []proc.File) { files[i] = written })
	return files
}
