// Package inspect runs the probes that can hang or crash, each in a child with a deadline. For every
// probe it has the parent's half, and the child's beside it.
package inspect

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/proc"
)

// Roles holds the main functions of the children, by their argv[0].
var Roles = map[string]func() error{
	stacksRole: readStacks, surveyRole: survey, watchRole: watch, exerciseRole: exercise, hostRole: readHost,
}

const (
	stacksRole = "sw-stacks"

	// touchTimeout is how long a process may take to let us in, and readTimeout how long it may take to
	// read them all, with their libraries perhaps on a cold file server.
	touchTimeout = 3 * time.Second
	readTimeout  = 15 * time.Second
	// samples is how often the registers of a running thread are read.
	samples = 6
	// readers is how many processes the child reads at once, unless some get stuck.
	readers    = 4
	stuckAfter = time.Second
)

// Inspector reads processes. A stuck process can hold one of its goroutines for ever, so it remembers
// those, and does not send a second after it. Its zero value is ready.
type Inspector struct{ entered sync.Map }

// each calls f for all processes at once, and passes on the results that come in time.
func each[T any](ctx context.Context, in *Inspector, all []proc.Process, f func(pid int) T, use func(i int, result T)) {
	type result struct {
		i     int
		value T
	}
	results := make(chan result, len(all))
	for i, p := range all {
		slot, _ := in.entered.LoadOrStore(p.PID, make(chan struct{}, 1))
		go func() {
			select {
			case slot.(chan struct{}) <- struct{}{}:
			case <-time.After(touchTimeout):
				return
			}
			value := f(p.PID)
			in.entered.CompareAndDelete(p.PID, slot)
			<-slot.(chan struct{})
			results <- result{i, value}
		}()
	}
	ctx, cancel := context.WithTimeout(ctx, touchTimeout)
	defer cancel()
	for range all {
		select {
		case r := <-results:
			use(r.i, r.value)
		case <-ctx.Done():
			for len(results) > 0 { // use may have taken its time
				r := <-results
				use(r.i, r.value)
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
	each(ctx, in, all, func(pid int) bool { return proc.Maps(pid, "libcuda.so") }, func(_ int, loaded bool) {
		if loaded {
			count++
		}
	})
	return count
}

// target is one process for the child to read.
type target struct {
	stacks.Tapped
	Memory int // a descriptor, or 0
}

// Stacks returns a snapshot of each process. Only we, as their ancestor, may tap them under Yama; the
// child gets their registers and their open memory, and does the rest.
func (in *Inspector) Stacks(ctx context.Context, all []proc.Process) []stacks.Process {
	helper := proc.Helper{Name: stacksRole}
	memory, denied := make([]int, len(all)), make([]bool, len(all))
	type opened struct {
		file *os.File
		err  error
	}
	each(ctx, in, all, func(pid int) (o opened) { o.file, o.err = stacks.OpenMemory(pid); return o }, func(i int, o opened) {
		if denied[i] = errors.Is(o.err, fs.ErrPermission) && !all[i].Dead(); o.err == nil {
			memory[i], helper.Files = 3+len(helper.Files), append(helper.Files, o.file)
		}
	})
	defer func() {
		for _, file := range helper.Files {
			file.Close()
		}
	}()

	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	input, targets := io.Pipe()
	defer input.Close()
	go func() {
		defer targets.Close()
		encoder := gob.NewEncoder(targets)
		each(ctx, in, all, func(pid int) stacks.Tapped { return stacks.Tap(pid, samples) }, func(i int, tapped stacks.Tapped) {
			tapped.Denied = denied[i]
			_ = encoder.Encode(target{tapped, memory[i]})
		})
	}()
	helper.Stdin = input
	output, err := helper.Run(ctx)

	read := map[int]stacks.Process{}
	for _, p := range decodeAll[stacks.Process](output) {
		read[p.PID] = p
	}
	snapshots := make([]stacks.Process, len(all))
	for i, p := range all {
		snapshot, ok := read[p.PID]
		if !ok || snapshot.State == "" {
			snapshot = Outline(p)
			if snapshot.Problem = "it could not be read in time"; err != nil && ctx.Err() == nil {
				snapshot.Problem = "its stacks could not be read: " + err.Error()
			}
		}
		snapshot.Parent, snapshot.Name = p.Parent, p.Name
		snapshots[i] = snapshot
	}
	return snapshots
}

// Outline is the snapshot of a process that was not read. With its CPU time, a busy one still looks busy.
func Outline(p proc.Process) stacks.Process {
	return stacks.Process{
		PID: p.PID, Parent: p.Parent, Name: p.Name, Rank: probes.NoRank, State: p.State,
		Threads: []stacks.Thread{{ID: p.PID, State: p.State, Runnable: p.CPU}},
	}
}

func readStacks() error {
	var reader stacks.Reader
	var reading sync.WaitGroup
	var output sync.Mutex
	targets, snapshots := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	turns := make(chan struct{}, readers)
	for {
		var t target
		if err := targets.Decode(&t); err != nil {
			if reading.Wait(); errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		reading.Go(func() {
			turns <- struct{}{}
			leave := sync.OnceFunc(func() { <-turns })
			time.AfterFunc(stuckAfter, leave)
			defer leave()
			var memory io.ReaderAt
			if t.Memory != 0 {
				memory = os.NewFile(uintptr(t.Memory), "memory")
			}
			snapshot := reader.Read(t.Tapped, memory)
			output.Lock()
			defer output.Unlock()
			_ = snapshots.Encode(snapshot)
		})
	}
}

// decodeAll reads values up to the end, or up to where a child was cut off.
func decodeAll[T any](data []byte) (values []T) {
	for decoder := gob.NewDecoder(bytes.NewReader(data)); ; {
		var value T
		if decoder.Decode(&value) != nil {
			return values
		}
		values = append(values, value)
	}
}
