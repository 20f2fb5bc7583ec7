package node

import (
	"context"
	"fmt"
	"os"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
)

// AttemptResult holds the facts about an attempt that is over.
type AttemptResult struct {
	// Survivors are the processes that KILL did not end.
	Survivors []stacks.Process
	// Exit tells how the command and its ranks have ended.
	Exit diagnose.ExitEvidence
	// Resume tells what the attempt has loaded and saved.
	Resume restart.ResumeEvidence
	// HalfWritten lists the checkpoints that were being written when the attempt ended.
	HalfWritten []restart.HalfWritten
	// UsedMPI means that the ranks have used their one connection to an MPI launcher above stepwatch.
	UsedMPI bool
}

// AwaitExit waits for the command's own process to end, and returns its exit code. exited is false if the process
// could not be killed, or was released.
func (a *Attempt) AwaitExit() (code int, exited bool) {
	tree := a.processes.tree
	select {
	case <-tree.Exited():
	case <-a.terminator.finished:
	}
	select {
	case <-tree.Exited():
		tree.AwaitSignals()
		return proc.ExitCode(tree.Status()), true
	default:
		return 0, false
	}
}

// AwaitResult returns once no process is left but survivors, and all the output and heartbeats have been read. Call it
// as soon as AwaitExit has returned, because the time of the call is taken for the time of the exit.
func (a *Attempt) AwaitResult() AttemptResult {
	exitedAt := time.Now()
	var result AttemptResult
	select {
	case <-a.processes.tree.Empty():
	case <-a.terminator.finished:
		result.Survivors = a.readSurvivors()
	}
	a.rescuing.Lock() // A rescue whose rank was killed is still putting the files back.
	defer a.rescuing.Unlock()
	// Survivors forbid a restart, so no panic below may lose the result.
	guard.Run("reading the last heartbeats", a.drainBeats)
	guard.Run("passing on the last output", func() { a.output.finish(a.cancelled.Load) })

	guard.Run("looking for the last good checkpoint", a.awaitNaNLoss)
	guard.WithTimeout(folderTimeout, false, func() bool {
		a.warm.readNotes()
		return true
	})

	result.UsedMPI = a.terminator.usedMPIConnection.Load()
	result.Exit.Code, _ = a.AwaitExit()
	result.Exit.OutputClosed = a.config.Stdout.Broken() || a.config.Stderr.Broken()
	guard.Run("explaining the job's exit", func() { a.addExitDetails(&result.Exit, exitedAt) })
	guard.Run("checking what the job has saved", func() {
		var foundBySearch []restart.FoundCheckpoint
		if result.Exit.Code != 0 && !a.cancelled.Load() || a.terminator.killedCommand.Load() {
			search := func() []restart.FoundCheckpoint { return searchCheckpoints(a.surveyor.foldersToSearch()) }
			foundBySearch = guard.WithTimeout(fileServerTimeout, nil, search)
		}
		result.Resume = a.progress.resumeEvidence(foundBySearch)
		if result.Exit.Code != 0 || a.cancelled.Load() || a.terminator.killedCommand.Load() {
			find := func() []restart.HalfWritten { return a.findHalfWritten(foundBySearch) }
			result.HalfWritten = guard.WithTimeout(fileServerTimeout, nil, find)
		}
	})
	return result
}

func (a *Attempt) drainBeats() {
	if dropped := a.beats.drain(); dropped > 0 {
		const message = "%d lines or connections on the heartbeat socket broke its protocol, and were dropped"
		a.config.Warn(fmt.Errorf(message, dropped))
	}
}

// readSurvivors returns the survivors with their stacks. Survivors forbid a restart, so they are listed even if reading
// their stacks panics.
func (a *Attempt) readSurvivors() []stacks.Process {
	survivors := a.terminator.survivors
	if len(survivors) == 0 {
		return nil
	}
	var snapshots []stacks.Process
	for _, p := range survivors {
		snapshots = append(snapshots, stacks.Process{PID: p.PID, Name: p.Name, State: p.State, Rank: launcher.NoRank})
	}
	guard.Run("reading the survivors", func() {
		snapshots = a.processes.inspector.Stacks(context.Background(), survivors)
	})
	return snapshots
}

// addExitDetails adds what the ranks, the output and the kernel tell about an exit.
func (a *Attempt) addExitDetails(exit *diagnose.ExitEvidence, exitedAt time.Time) {
	rankExits := a.processes.rankExits()
	for i, rankExit := range rankExits {
		if a.dumps.causedByDump(rankExit.Time) {
			rankExits[i].Error = ""
			rankExits[i].ErrorLocation = ""
		}
	}
	kernels, _ := a.dumps.outcome()
	worldSize, _ := a.processes.census.sizes()
	exit.Sample = diagnose.Sample{
		RankExits:     rankExits,
		WorldSize:     worldSize,
		Errors:        a.recentErrors(),
		Kernels:       kernels,
		CoreDumpArmed: a.dumps.dumper != nil,
		Fault:         a.health.ExplainingFault(),
		OOMKill:       a.health.OOMKill(append([]int{a.PID()}, pidsOfExits(rankExits)...)),
	}
	if exit.Code == 0 {
		exit.FinalFailures = a.finalFailures()
	}
	exit.ImageLacksShell = a.noteImageWithoutShell()
	exit.GroupKill = readGroupKill(a.processes.tree, pidsOfExits(rankExits))
	if own := launcher.RankInfoOf(os.Environ()); own.Rank != launcher.NoRank {
		exit.CommandRank = &diagnose.CommandRank{Rank: own.Rank, WorldSize: own.World, PID: a.PID(), ExitedAt: exitedAt}
	}
	// While other nodes are still running, the leader's looks take this node's ranks from exit.Sample.
	exit.Sample = exit.WithCommandAsRank()
}

// readGroupKill returns nil unless the command has died of the job's own "kill 0".
func readGroupKill(tree *proc.Tree, rankPIDs []int) *diagnose.GroupKill {
	lastCommand, died := tree.DiedOfGroupKill()
	if !died {
		return nil
	}
	kill := &diagnose.GroupKill{LastCommand: lastCommand}
	for _, pid := range append([]int{lastCommand}, rankPIDs...) {
		if tree.EndedBeforeGroupKill(pid) {
			status, known := tree.StatusOf(pid)
			exit := diagnose.ProcessExit{PID: pid, CodeKnown: known, Code: proc.ExitCode(status)}
			kill.EndedBefore = append(kill.EndedBefore, exit)
		}
	}
	return kill
}
