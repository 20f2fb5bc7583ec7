package inspect

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

const (
	stacksRole = "sw-stacks"

	// readTimeout is how long it may take to read all processes, with their libraries perhaps on a cold file server.
	readTimeout = 15 * time.Second
	// samples is how often the registers of a running thread are read.
	samples = 6
	// readers is how many processes the child reads at once, unless some get stuck.
	readers    = 4
	stuckAfter = time.Second
)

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
	each(ctx, in, all[:min(len(all), memoryLimit())], func(pid int) (o opened) { o.file, o.err = stacks.OpenMemory(pid); return o }, func(i int, o opened) {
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
	guard.Go("reading stacks", func() {
		defer targets.Close()
		encoder := gob.NewEncoder(targets)
		each(ctx, in, all, func(pid int) stacks.Tapped { return stacks.CaptureThreads(pid, samples) }, func(i int, tapped stacks.Tapped) {
			tapped.Denied = denied[i]
			_ = encoder.Encode(target{tapped, memory[i]})
		})
	})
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
				snapshot.ReaderError = err.Error()
			}
		}
		snapshot.Parent, snapshot.Name = p.Parent, p.Name
		snapshots[i] = snapshot
	}
	return snapshots
}

// memoryLimit is the number of processes whose memory may be open at once. It leaves most of our
// descriptors for other uses.
func memoryLimit() int {
	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	return int(min(files.Cur/4, math.MaxInt32))
}

// Outline is the snapshot of a process that was not read. With its CPU time, a busy one still looks busy.
func Outline(p proc.Process) stacks.Process {
	return stacks.Process{
		PID: p.PID, Parent: p.Parent, Name: p.Name, Rank: launcher.NoRank, State: p.State,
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
