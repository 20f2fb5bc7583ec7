package node

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
)

// lastProcessPatience replaces outputPatience where our exit ends all other processes, as in a container or
// a Slurm job. It is longer than the 30 s that Kubernetes and Slurm leave between TERM and KILL by default.
const lastProcessPatience = time.Minute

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
	awaitSaves := func() {}
	guard.Run("preparing the kill", func() {
		saves := a.newSaves()
		awaitSaves = func() { guard.Run("waiting for a checkpoint", saves.await) }
		awaitSaves()
		if leftovers {
			a.warnOfLeftovers()
		}
		a.noteSharedMemory()
		a.noteMPI()
	})
	a.health.Mute()
	a.tree.BeginEnding()
	// On TERM torchrun only signals the ranks a second time, prints a traceback that is not the fault,
	// and takes a second to unload PyTorch.
	for _, p := range a.tree.Processes() {
		if isTorchrun(p) {
			p.Signal(syscall.SIGKILL)
		}
	}
	a.survivors = a.tree.End(a.config.KillAfter, a.config.ReapTimeout, awaitSaves)
}

func (a *Attempt) warnOfLeftovers() {
	var names []string
	for _, p := range a.tree.Processes() {
		names = append(names, p.Name)
	}
	slices.Sort(names)
	if len(names) > 0 {
		a.config.Warn(fmt.Errorf("ending the processes that the job left behind: %s", strings.Join(slices.Compact(names), ", ")))
	}
}

// Release leaves the remaining processes running.
func (a *Attempt) Release() {
	a.ending.Do(func() {
		if a.relay != nil {
			a.relay.Release()
		}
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
	a.tree.AwaitSignals()
	return proc.ExitCode(a.tree.Status()), true
}

// AttemptResult is what is left when an attempt is over.
type AttemptResult struct {
	Survivors []stacks.Process
	Exit      diagnose.ExitEvidence
	Resume    restart.ResumeEvidence
	// MPI means that they were MPI's ranks, in a launcher above us.
	MPI bool
}

// AwaitResult returns once no process is left but survivors, and all their output and heartbeats are in.
func (a *Attempt) AwaitResult() (remains AttemptResult) {
	exited := time.Now()
	select {
	case <-a.tree.Empty():
	case <-a.abandoned:
		if len(a.survivors) > 0 {
			for _, p := range a.survivors { // they forbid a restart, even if their stacks cannot be read
				remains.Survivors = append(remains.Survivors, stacks.Process{PID: p.PID, Name: p.Name, State: p.State, Rank: launcher.NoRank})
			}
			guard.Run("reading the survivors", func() {
				remains.Survivors = a.inspector.Stacks(context.Background(), a.survivors)
			})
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
	remains.Exit = diagnose.ExitEvidence{Code: code, OutputClosed: a.config.Stdout.Broken() || a.config.Stderr.Broken()}
	remains.MPI = a.mpi.Load()
	guard.Run("explaining the job's exit", func() { a.explainExit(&remains.Exit, exited) })
	guard.Run("checking what the job has saved", func() { remains.Resume = a.gains() })
	return remains
}

// explainExit fills in what the ranks and the output tell about an exit.
func (a *Attempt) explainExit(exit *diagnose.ExitEvidence, exited time.Time) {
	evidence := diagnose.Evidence{RankExits: a.census.gone(a.clients(), nil), Errors: a.recentErrors(), Fault: a.health.Fault()}
	evidence.WorldSize, _ = a.census.sizes()
	var pids []int
	for _, rank := range evidence.RankExits {
		pids = append(pids, rank.PID)
	}
	evidence.OOMKill = a.health.OOMKill(append([]int{a.PID()}, pids...))
	exit.Evidence = evidence
	if lastCommand, died := a.tree.DiedOfGroupKill(); died {
		exit.GroupKill = &diagnose.GroupKill{LastCommand: lastCommand}
		for _, pid := range append(pids, lastCommand) {
			if a.tree.EndedBeforeGroupKill(pid) {
				status, known := a.tree.StatusOf(pid)
				ended := diagnose.ProcessExit{PID: pid, CodeKnown: known, Code: proc.ExitCode(status)}
				exit.GroupKill.EndedBefore = append(exit.GroupKill.EndedBefore, ended)
			}
		}
	}
	if own := launcher.RankInfoOf(os.Environ()); own.Rank != launcher.NoRank {
		exit.CommandRank = &diagnose.CommandRank{Rank: own.Rank, WorldSize: own.World, PID: a.PID(), ExitedAt: exited}
	}
	exit.Evidence = exit.WithCommandAsRank()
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

// drainOutput waits until the job's output is written. A run that was told to end does not wait for ever
// for a reader that has paused: it leaves the rest of the output to sw-relay, which keeps waiting.
func (a *Attempt) drainOutput() {
	if a.relay == nil {
		return
	}
	drained := make(chan struct{})
	go func() {
		a.relay.Drain()
		a.warnOf(a.relay.HandOverError())
		close(drained)
	}()
	patience := outputPatience
	if os.Getpid() == 1 || os.Getenv("SLURM_JOB_ID") != "" {
		patience = lastProcessPatience
	}
	diverted := false
	for {
		select {
		case <-drained:
			return
		case <-time.After(patience):
		}
		if !a.cancelled.Load() || !a.relay.Blocked() {
			continue
		}
		if diverted { // the write is stuck in a file system
			return
		}
		diverted = true
		go func() { a.warnOf(a.relay.Divert()) }()
	}
}

func (a *Attempt) warnOf(err error) {
	if err != nil {
		a.config.Warn(err)
	}
}
