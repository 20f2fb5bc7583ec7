package diagnose

import (
	"slices"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file bounds what a large job sends to its leader, and what an incident keeps.

const (
	// A reduced stack keeps keptInnerFrames and keptOuterFrames, and loses the frames between those.
	keptInnerFrames = 192
	keptOuterFrames = 64
	// keptErrorLines is the number of error lines that a reduced sample keeps.
	keptErrorLines = 8
	// maxKeptRanks bounds the ranks whose processes an incident of many nodes holds. Each node saves the rest.
	maxKeptRanks = 64
)

// Essentials returns a copy of a node's sample with no more than a diagnosis can use: the main threads, the other
// threads that a rank may be waiting for, and the last error lines of known ranks. A WorkTracker cannot use the copy.
func (r *Rules) Essentials(sample Sample) Sample {
	sample = r.withRayTasksFirst(sample)
	rankPIDs := owningRankPIDs(sample.Processes)
	roles := rayRoles(sample.Processes)
	processes := slices.Clone(sample.Processes)
	for i, p := range processes {
		isRayDriverOrWorker := roles[p.PID] != rayDaemon && usesRay(p)
		var threads []stacks.Thread
		for j, thread := range p.Threads {
			if j > 0 && !r.mayHoldUpRank(thread) && thread.ID != p.MainThread().Joins {
				continue
			}
			if rankPIDs[p.PID] == 0 && !isRayDriverOrWorker {
				thread.Frames = nil // No rule reads the stack of a launcher.
			}
			threads = append(threads, reduceThread(thread))
		}
		processes[i].Threads = threads
		processes[i].Usage = stacks.Usage{}
	}
	sample.Processes = processes

	lines := filter(sample.Errors, func(line ErrorLine) bool { return line.Rank != launcher.NoRank })
	sample.Errors = lines[max(len(lines)-keptErrorLines, 0):]
	return sample
}

// mayHoldUpRank reports whether a diagnosis may need a thread that is not a main thread.
func (r *Rules) mayHoldUpRank(thread stacks.Thread) bool {
	kind := r.classifyThread(thread).kind
	isInOwnCollective := kind == kindCollective && slices.ContainsFunc(thread.Frames, isPython)
	return kind == kindAborting || kind == kindFileLock || kind == kindStorage || isInOwnCollective ||
		r.runsJobCode(thread)
}

// reduceThread returns a copy of a thread with a bounded stack, and without the values that only a WorkTracker reads.
func reduceThread(thread stacks.Thread) stacks.Thread {
	frames := slices.Clone(thread.Frames)
	if len(frames) > keptInnerFrames+keptOuterFrames {
		frames = slices.Delete(frames, keptInnerFrames, len(frames)-keptOuterFrames)
	}
	for i := range frames {
		frames[i].Locals = 0
	}
	thread.Frames = frames
	if len(thread.Samples) > 0 {
		thread.Samples = [][]uint64{{}} // One empty sample still says that the thread was running.
	}
	return thread
}

// processesToKeep picks from a joined sample the culprits and one rank of each group, with their descendants, and
// gives those processes their real pids back. In a small job it picks all ranks.
func processesToKeep(d Diagnosis, processes []stacks.Process) []stacks.Process {
	wantedRanks := map[int]bool{}
	for _, group := range d.Groups {
		for _, number := range group.Ranks {
			wantedRanks[number] = true
		}
	}
	if len(wantedRanks) > maxKeptRanks {
		clear(wantedRanks)
	}
	for _, number := range firstN(d.Culprits, maxKeptRanks) {
		wantedRanks[number] = true
	}
	for _, group := range firstN(d.Groups, maxKeptRanks) {
		wantedRanks[group.Ranks[0]] = true
	}

	var kept []stacks.Process
	keptPIDs := map[int]bool{}
	for _, p := range processes {
		if wantedRanks[p.Rank] || !isRank(p) && keptPIDs[p.Parent] {
			keptPIDs[p.PID] = true
			p.PID = RealPID(p.PID)
			p.Parent = RealPID(p.Parent)
			kept = append(kept, p)
		}
	}
	return kept
}
