package stackdump

import (
	"path"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file tells the processes that only start ranks, or work for one, from the ranks themselves.

// role says what a process is to its job.
type role int

const (
	rankRole role = iota
	// launcherRole is also that of the other processes that no rank ever waits for.
	launcherRole
	workerRole
)

var (
	launcherTitle = lazy.Compile(`^(?:\S*python[\d.]* (?:-\w )*)?(?:\S*/)?` +
		`(?:torchrun|pt_elastic|deepspeed|accelerate|mpirun|mpiexec|srun|torch\.distributed\.(?:run|launch)|` +
		`deepspeed\.launcher\.\w+|bash|sh)(?: |$)|^ray::IDLE|resource_tracker|compile_worker|wandb[ -](?:service|core)`)
	// launcherFile matches the files in which Python's launchers wait for their ranks.
	launcherFile = lazy.Compile(`(?:^|/)(?:torch/distributed/(?:run|launch)\.py|deepspeed/launcher/\w+\.py|` +
		`accelerate/commands/launch\.py|resource_tracker\.py|compile_worker/__main__\.py)$`)
	// workerLoops has the function in which each kind of worker waits for its tasks, by the base name of its file.
	workerLoops = map[string]string{
		"worker.py":   "_worker_loop",    // PyTorch's data loader
		"pool.py":     "worker",          // multiprocessing.Pool
		"process.py":  "_process_worker", // concurrent.futures
		"managers.py": "serve_forever",
	}
)

func (d Dump) role() role {
	frames := d.MainThread().Frames
	// A forked child has its parent's frames outside of its own.
	if fork := slices.IndexFunc(frames, isStartOfChild); fork >= 0 {
		frames = frames[:fork]
	}
	switch {
	case slices.ContainsFunc(frames, isInTorchDistributed):
		return rankRole
	case slices.ContainsFunc(frames, isWorkerLoop), strings.HasPrefix(d.title, "pt_data_worker"):
		return workerRole
	case slices.ContainsFunc(frames, waitsForRanks), launcherTitle.Matches(d.title):
		return launcherRole
	}
	return rankRole
}

func isStartOfChild(frame stacks.Frame) bool {
	return frame.Function == "_bootstrap" && path.Base(frame.File) == "process.py"
}

func isInTorchDistributed(frame stacks.Frame) bool {
	return path.Base(frame.File) == "distributed_c10d.py"
}

func isWorkerLoop(frame stacks.Frame) bool {
	return frame.Function != "" && workerLoops[path.Base(frame.File)] == frame.Function
}

func waitsForRanks(frame stacks.Frame) bool {
	joinsSpawned := frame.Function == "join" && strings.HasSuffix(frame.File, "torch/multiprocessing/spawn.py")
	isOfLauncher := launcher.IsLauncherSource(frame.File) || launcherFile.Matches(frame.File)
	return frame.IsPython() && (joinsSpawned || isOfLauncher)
}

// rolesOf gives each dump its role. A launcher starts only ranks, so the children of those ranks are workers. If there
// is no rank at all, the user wants to know about the workers.
func rolesOf(dumps []Dump) []role {
	roles := make([]role, len(dumps))
	indexOfPID := map[int]int{}
	for i, dump := range dumps {
		roles[i] = dump.role()
		indexOfPID[dump.PID] = i
	}
	delete(indexOfPID, 0)
	for i, dump := range dumps {
		parent, hasParent := indexOfPID[dump.Parent]
		grandparent, hasGrandparent := indexOfPID[dumps[parent].Parent]
		belowRank := hasParent && hasGrandparent && roles[parent] != launcherRole && roles[grandparent] == launcherRole
		if belowRank && roles[i] == rankRole && !slices.ContainsFunc(dump.MainThread().Frames, isInTorchDistributed) {
			roles[i] = workerRole
		}
	}
	if !slices.Contains(roles, rankRole) {
		for i := range roles {
			if roles[i] == workerRole {
				roles[i] = rankRole
			}
		}
	}
	return roles
}
