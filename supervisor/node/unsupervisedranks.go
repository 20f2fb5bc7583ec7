package node

// This file finds the ranks of a job without the hook, from the environments and stacks of its processes.

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"stepwatch/internal/envlist"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
	"stepwatch/supervisor/heartbeat"
)

// withShellsNamed gives each script the name of its shell, so that the census looks below the script for the rank. The
// kernel names a script after its file, and Slurm calls every batch script "slurm_script".
func withShellsNamed(processes []proc.Process) []proc.Process {
	processes = slices.Clone(processes)
	for i, p := range processes {
		if program := path.Base(procfs.Process(p.PID).Exe()); launcher.IsWrapper(program) {
			processes[i].Name = program
		}
	}
	return processes
}

// likelyClients returns a client for each process that the hook would have connected from. The census prefers such a
// process to a monitor that runs beside it. snapshots runs parallel to programs, and tasks is as in SlurmStep.
func likelyClients(programs []inspect.Program, snapshots []stacks.Process, tasks map[int]int) []heartbeat.Client {
	ranks := ranksWithoutVariables(programs, snapshots)
	maps.Copy(ranks, tasksWithUnreadVariables(programs, tasks))
	var clients []heartbeat.Client
	for _, program := range programs {
		client := heartbeat.Client{PID: program.Process.PID, Rank: launcher.NoRank}
		if rank, isKnown := ranks[client.PID]; isKnown {
			client.Rank = rank
			client.RankDeclared = true
		}
		if program.Framework() != "" || client.RankDeclared {
			clients = append(clients, client)
		}
	}
	return clients
}

// tasksWithUnreadVariables numbers, by pid, the tasks whose environment says nothing, as when the task is too stuck to
// be read. It returns nil if the ranks are not Slurm's tasks.
func tasksWithUnreadVariables(programs []inspect.Program, tasks map[int]int) map[int]int {
	ranks := map[int]int{}
	for _, program := range programs {
		info := launcher.RankInfoOf(program.Environ)
		task, isTask := tasks[program.Process.PID]
		mayBeRank := !launcher.IsWrapper(program.Process.Name) && !launcher.IsNeverARank(program.Process.Name)
		switch {
		case info.Rank != launcher.NoRank && !info.IsFromSlurm():
			return nil
		case info.Rank == launcher.NoRank && isTask && mayBeRank:
			ranks[program.Process.PID] = task
		}
	}
	return ranks
}

// ranksWithoutVariables numbers, by pid, the ranks that no launcher has given a variable.
func ranksWithoutVariables(programs []inspect.Program, snapshots []stacks.Process) map[int]int {
	ranks := map[int]int{}
	spawnedByParent := map[int][]inspect.Program{}
	for i, program := range programs {
		parent := program.Process.Parent
		if slices.ContainsFunc(snapshots[i].MainThread().Frames, isEntryOfSpawnedProcess) {
			spawnedByParent[parent] = append(spawnedByParent[parent], program)
		}
		if isFirstRankOfLightning(program, programs) {
			ranks[program.Process.PID] = 0
		}
	}
	// The processes of torch.multiprocessing.spawn are numbered as is customary: by Slurm's task, and then in the
	// order of their start.
	for parent, spawned := range spawnedByParent {
		isParent := func(program inspect.Program) bool { return program.Process.PID == parent }
		parentIndex := slices.IndexFunc(programs, isParent)
		// A loader's worker is a fork of a spawned process, and has that process's frames.
		if parentIndex < 0 || slices.ContainsFunc(snapshots[parentIndex].MainThread().Frames, isEntryOfSpawnedProcess) {
			continue
		}
		task := launcher.RankInfoOf(programs[parentIndex].Environ)
		if !task.IsFromSlurm() || launcher.RankInfoOf(spawned[0].Environ) != task {
			continue
		}
		slices.SortStableFunc(spawned, func(a, b inspect.Program) int {
			return cmp.Compare(a.Process.Start, b.Process.Start)
		})
		for index, program := range spawned {
			ranks[program.Process.PID] = task.Rank*len(spawned) + index
		}
	}
	return ranks
}

func isEntryOfSpawnedProcess(frame stacks.Frame) bool {
	return frame.Function == "_wrap" && strings.HasSuffix(frame.File, "torch/multiprocessing/spawn.py")
}

// isFirstRankOfLightning recognises a script that has started the other ranks itself, and has stayed rank 0. Its
// children have LOCAL_RANK from 1 up, and no RANK.
func isFirstRankOfLightning(script inspect.Program, all []inspect.Program) bool {
	hasChild := func(localRank string) bool {
		return slices.ContainsFunc(all, func(child inspect.Program) bool {
			if child.Process.Parent != script.Process.PID {
				return false
			}
			value, _ := envlist.Lookup(child.Environ, "LOCAL_RANK")
			_, hasRank := envlist.Lookup(child.Environ, "RANK")
			return value == localRank && !hasRank
		})
	}
	_, hasLocalRank := envlist.Lookup(script.Environ, "LOCAL_RANK")
	return !hasLocalRank && hasChild("1") && !hasChild("0")
}
