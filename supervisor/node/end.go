package node

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepwatch/probes/diagnose"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/proc"
)

// Kill ends all processes, and blocks until they are gone or given up on. Only the first call of Kill
// or Release counts. Leftovers get a moment first, and the user hears of them. Neither
// TERM nor KILL is sent while a checkpoint is being written.
func (a *Attempt) Kill(leftovers bool) { a.ending.Do(func() { a.kill(leftovers) }) }

func (a *Attempt) kill(leftovers bool) {
	defer close(a.abandoned)
	if leftovers {
		select {
		case <-a.tree.Empty():
			return
		case <-time.After(leftoverGrace):
		}
	}
	saves := a.newSaves()
	saves.await()
	if leftovers {
		var names []string
		for _, p := range a.tree.Processes() {
			names = append(names, p.Name)
		}
		slices.Sort(names)
		if len(names) > 0 {
			a.config.Warn(fmt.Errorf("ending the processes that the job left behind: %s", strings.Join(slices.Compact(names), ", ")))
		}
	}
	a.noteSharedMemory()
	a.noteMPI()
	a.health.Mute()
	// On TERM torchrun only signals the ranks a second time, prints a traceback that is not the fault,
	// and takes a second to unload PyTorch.
	for _, p := range a.tree.Processes() {
		if isTorchrun(p) {
			p.Signal(syscall.SIGKILL)
		}
	}
	a.survivors = a.tree.End(a.config.KillAfter, a.config.ReapTimeout, saves.await)
}

// Release leaves the remaining processes running.
func (a *Attempt) Release() {
	a.ending.Do(func() {
		a.tree.Release()
		close(a.abandoned)
	})
}

// AwaitExit returns the command's exit code, unless it cannot be killed.
func (a *Attempt) AwaitExit() (code int, exited bool) {
	select {
	case <-a.tree.Exited():
	case <-a.abandoned:
		select {
		case <-a.tree.Exited():
		default:
			return 0, false
		}
	}
	return proc.ExitCode(a.tree.Status()), true
}

// Remains is what is left when an attempt is over.
type Remains struct {
	Survivors []stacks.Process
	// Diagnosis explains the exit, in case it was a crash.
	Diagnosis diagnose.Diagnosis
	// Ended means that someone else has ended the job, or has stopped reading its output.
	Ended bool
	Gains restart.Gains
	// Gone lists the ranks, of World in the whole job.
	Gone  []diagnose.Departure
	World int
	// MPI means that they were MPI's ranks, in a launcher above us.
	MPI bool
}

// AwaitEmpty returns once no process is left but survivors, and all their output and heartbeats are in.
func (a *Attempt) AwaitEmpty() (remains Remains) {
	exited := time.Now()
	select {
	case <-a.tree.Empty():
	case <-a.abandoned:
		if len(a.survivors) > 0 {
			remains.Survivors = a.inspector.Stacks(context.Background(), a.survivors)
		}
	}
	if a.beats != nil {
		ctx, cancel := context.WithTimeout(context.Background(), 250*time.Millisecond)
		defer cancel()
		a.beats.Drain(ctx)
		if dropped := a.beats.Dropped(); dropped > 0 {
			a.config.Warn(fmt.Errorf("%d lines or connections on the heartbeat socket broke its protocol, and were dropped", dropped))
		}
	}
	a.drainOutput()

	code, _ := a.AwaitExit()
	var signal syscall.Signal
	if code > 128 && code < 128+32 { // a wrapper script passes its child's signal on in this way
		signal = syscall.Signal(code - 128)
	}
	evidence := diagnose.Evidence{Gone: a.census.gone(a.clients(), nil), Errors: a.recentErrors(), Fault: a.health.Fault()}
	evidence.World, _ = a.census.sizes()
	if place := heartbeat.PlaceOf(os.Environ()); place.World > 1 && evidence.World <= place.World && len(evidence.Gone) <= 1 {
		// The command is itself a rank, of a launcher above us, so its exit is that rank's.
		d := append(evidence.Gone, diagnose.Departure{Rank: place.Rank, PID: a.PID(), Time: exited})[0]
		d.Status = diagnose.Status(code, signal)
		evidence.Gone, evidence.World = []diagnose.Departure{d}, place.World
	}
	remains.Gone, remains.World, remains.MPI = evidence.Gone, evidence.World, a.mpi.Load()
	pids := []int{a.PID()}
	for _, d := range evidence.Gone {
		pids = append(pids, d.PID)
	}
	evidence.OOMKill = a.health.OOMKill(pids)
	remains.Diagnosis = diagnose.Exit(evidence, diagnose.Status(code, signal))
	remains.Ended = slices.Contains([]syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE}, signal) ||
		a.config.Stdout.Broken() || a.config.Stderr.Broken() || diagnose.EndedBySignal(evidence.Errors)
	remains.Gains = a.gains()
	return remains
}

// noteMPI finds out whether the ranks use a connection to a launcher above us, which MPI can do only once.
func (a *Attempt) noteMPI() {
	if os.Getenv("PMI_RANK") == "" && os.Getenv("PMIX_RANK") == "" {
		return
	}
	all := a.tree.Processes()
	underTorchrun := slices.ContainsFunc(all, isTorchrun)
	mapped, _ := a.inspector.Mapped(context.Background(), all, "/libmpi")
	a.mpi.Store(len(mapped) > 0 && !underTorchrun)
}

func isTorchrun(p proc.Process) bool { return p.Name == "pt_elastic" || p.Name == "torchrun" }

func (a *Attempt) drainOutput() {
	if a.relay == nil {
		return
	}
	drained := make(chan struct{})
	go func() {
		a.relay.Drain()
		close(drained)
	}()
	for {
		select {
		case <-drained:
			return
		case <-time.After(outputPatience):
			if a.cancelled.Load() && a.relay.Blocked() {
				return
			}
		}
	}
}
