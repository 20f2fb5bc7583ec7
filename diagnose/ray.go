package diagnose

import (
	"maps"
	"path"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file tells the roles of the processes in a job on Ray. The workers of such a job are ranks if they have joined
// a process group of PyTorch's. Otherwise the driver is the only rank.

func isRayCoreFrame(frame stacks.Frame) bool {
	return frame.Native && strings.HasSuffix(frame.File, "/_raylet.so")
}

func isRayFrame(frame stacks.Frame) bool {
	return isRayCoreFrame(frame) || strings.Contains(frame.File, "-packages/ray/")
}

// isInRayCore reports whether Ray's native code has made a thread's system call. That code exchanges heartbeats and
// metrics all the time.
func isInRayCore(thread stacks.Thread) bool {
	i := slices.IndexFunc(thread.Frames, func(frame stacks.Frame) bool {
		return isPython(frame) || isRayCoreFrame(frame)
	})
	return i >= 0 && isRayCoreFrame(thread.Frames[i])
}

// waitsForRayTask reports whether a thread is the main thread of a worker that has nothing to do.
func waitsForRayTask(thread stacks.Thread) bool {
	i := slices.IndexFunc(thread.Frames, isPython)
	return i >= 0 && thread.Frames[i].Function == "main_loop" && isRayFrame(thread.Frames[i])
}

// waitsInRay reports whether a thread is in a call of Ray's, such as ray.get, and so may wait for any worker.
func waitsInRay(thread stacks.Thread) bool {
	for _, frame := range thread.Frames {
		isInstalled := strings.Contains(frame.File, "-packages/")
		isOfStandardLibrary := strings.Contains(frame.File, "/lib/python3") && !isInstalled
		if isPython(frame) && !isOfStandardLibrary {
			return isRayFrame(frame) && !waitsForRayTask(thread)
		}
	}
	return false
}

// usesRay reports whether any thread of a process runs Ray's code.
func usesRay(p stacks.Process) bool {
	return slices.ContainsFunc(p.Threads, func(thread stacks.Thread) bool {
		return slices.ContainsFunc(withoutInheritedFrames(thread.Frames), isRayFrame)
	})
}

// rayRole is the part that a process has in a Ray cluster.
type rayRole int

const (
	// outsideRay is any process that Ray does not manage, such as the driver or a child of a worker.
	outsideRay rayRole = iota
	rayDaemon
	rayWorker
)

// rayRoles returns the roles of Ray's own processes, by pid. It is empty for a job that has not started Ray.
func rayRoles(processes []stacks.Process) map[int]rayRole {
	if !hasRayDaemon(processes) {
		return nil
	}
	roles := map[int]rayRole{}
	names := map[int]string{}
	for _, p := range processes {
		names[p.PID] = p.Name
		parentName := names[p.Parent]
		isChildOfDaemon := roles[p.Parent] == rayDaemon && !launcher.IsRaylet(parentName)
		switch {
		case launcher.IsRayDaemon(p.Name), isChildOfDaemon, launcher.IsRayDaemonScript(scriptOf(p)):
			roles[p.PID] = rayDaemon
		case launcher.IsRayWorker(p.Name, parentName):
			roles[p.PID] = rayWorker
		}
	}
	return roles
}

func hasRayDaemon(processes []stacks.Process) bool {
	return slices.ContainsFunc(processes, func(p stacks.Process) bool { return launcher.IsRayDaemon(p.Name) })
}

// UsesOutsideRayCluster reports whether one of a job's processes has connected to a Ray cluster that the job has not
// started. A driver has threads that listen to the cluster for as long as it is connected.
func UsesOutsideRayCluster(processes []stacks.Process) bool {
	isPythonOfRay := func(frame stacks.Frame) bool { return isPython(frame) && isRayFrame(frame) }
	listensToCluster := func(thread stacks.Thread) bool { return slices.ContainsFunc(thread.Frames, isPythonOfRay) }
	return !hasRayDaemon(processes) && slices.ContainsFunc(processes, func(p stacks.Process) bool {
		return slices.ContainsFunc(otherThreads(p), listensToCluster)
	})
}

// scriptOf returns the file in which a Python program begins, or "".
func scriptOf(p stacks.Process) string {
	for _, frame := range slices.Backward(p.MainThread().Frames) {
		if isPython(frame) {
			return frame.File
		}
	}
	return ""
}

// withRayTasksFirst returns a sample in which the thread that runs a worker's task stands in the place of the main
// thread. Ray Train, and actors that are threaded or asynchronous, leave the main thread waiting for further tasks.
func (r *Rules) withRayTasksFirst(sample Sample) Sample {
	roles := rayRoles(sample.Processes)
	if len(roles) == 0 {
		return sample
	}
	sample.Processes = slices.Clone(sample.Processes)
	sample.PythonStates = maps.Clone(sample.PythonStates)
	for i, p := range sample.Processes {
		// The id of a real main thread is the pid. Any other first thread has been put there before.
		if roles[p.PID] != rayWorker || p.MainThread().ID != RealPID(p.PID) {
			continue
		}
		task := r.rayTaskThread(p, sample.Trainers[p.PID])
		if task <= 0 {
			continue
		}
		sample.Processes[i].Threads = withFirst(p.Threads, task)
		if state, known := sample.PythonStates[p.PID]; known {
			state.Returns = nil // That count is of the real main thread.
			sample.PythonStates[p.PID] = state
		}
	}
	return sample
}

// rayTaskThread returns the index of the thread that runs a worker's task, or -1. steppingID is the thread that has
// made the first step, or 0.
func (r *Rules) rayTaskThread(p stacks.Process, steppingID int) int {
	beginsTask := func(frame stacks.Frame) bool {
		return isRayFrame(frame) && (frame.Function == "_run_target" || path.Base(frame.File) == "function_manager.py")
	}
	makesSteps := func(thread stacks.Thread) bool { return thread.ID == steppingID && r.runsUserPython(thread) }
	runsAnyTask := func(thread stacks.Thread) bool { return slices.ContainsFunc(thread.Frames, beginsTask) }
	runsUsersTask := func(thread stacks.Thread) bool {
		isCalledByRay := runsAnyTask(thread) || slices.ContainsFunc(thread.Frames, isRayCoreFrame)
		return isCalledByRay && r.runsUserPython(thread)
	}
	for _, isWanted := range []func(stacks.Thread) bool{makesSteps, runsUsersTask, runsAnyTask} {
		if i := slices.IndexFunc(p.Threads, isWanted); i >= 0 {
			return i
		}
	}
	return -1
}

// withoutGuessedRayRanks removes the rank number from the processes that have one only from Slurm or by a guess. Such a
// process is the driver if some workers are ranks, and on a node without a driver, a service of Ray's or a command of
// the shell.
func withoutGuessedRayRanks(sample Sample, roles map[int]rayRole) Sample {
	if len(roles) == 0 {
		return sample
	}
	workersAreRanks := slices.ContainsFunc(sample.Processes, func(p stacks.Process) bool {
		return isRank(p) && roles[p.PID] == rayWorker
	})
	sample.Processes = slices.Clone(sample.Processes)
	for i, p := range sample.Processes {
		isNative := p.Python == "" && p.Problem == ""
		cannotBeDriver := isNative || roles[p.PID] == rayDaemon
		if isRank(p) && roles[p.PID] != rayWorker && (workersAreRanks || cannotBeDriver) {
			sample.Processes[i].Rank = launcher.NoRank
			sample.WorldSize = 0
		}
	}
	return sample
}
