package stacks

import (
	"slices"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

var rankMention = lazy.Compile(`(?i)(?:^|[^a-z])rank[\s#=:_-]*(\d{1,7})`)

// RankIn returns the rank that a text such as a file name mentions. It returns launcher.NoRank unless the
// text has exactly one such mention.
func RankIn(text string) int {
	if mentions := rankMention().FindAllStringSubmatch(text, 2); len(mentions) == 1 {
		return decimal(mentions[0][1])
	}
	return launcher.NoRank
}

// AssignRanks turns parsed processes into one process for each rank. A process without a rank gets the lowest rank
// that is free. Processes with the same rank are joined, because the native and the Python stacks of a rank may come in
// two files. Pids serve only to tell processes apart, so a pid that is missing or taken, perhaps by a process on
// another node, becomes a negative number.
func AssignRanks(processes []Process) (ranks []Process) {
	takenRanks := map[int]bool{}
	for _, process := range processes {
		takenRanks[process.Rank] = true
	}
	takenPIDs := map[int]bool{}
	indexOfRank := map[int]int{}
	freeRank := 0
	for _, process := range processes {
		if process.Rank == launcher.NoRank {
			for takenRanks[freeRank] {
				freeRank++
			}
			process.Rank = freeRank
			takenRanks[freeRank] = true
		}
		if i, seen := indexOfRank[process.Rank]; seen {
			ranks[i] = joinViews(ranks[i], process)
			continue
		}
		if process.PID == 0 || takenPIDs[process.PID] {
			process.PID = -1 - len(ranks)
		}
		takenPIDs[process.PID] = true
		indexOfRank[process.Rank] = len(ranks)
		ranks = append(ranks, process)
	}
	return ranks
}

// joinViews makes one process of two dumps of that process. If only one dump has Python frames, the frames of its main
// thread are put after the native frames of the other. Otherwise the later dump counts.
func joinViews(earlier, later Process) Process {
	later.PID = earlier.PID
	switch {
	case hasPythonFrames(earlier) == hasPythonFrames(later):
		return later
	case hasPythonFrames(earlier):
		return withOuterFrames(later, earlier.MainThread().Frames)
	}
	return withOuterFrames(earlier, later.MainThread().Frames)
}

func hasPythonFrames(process Process) bool {
	return slices.ContainsFunc(process.MainThread().Frames, func(frame Frame) bool { return !frame.Native })
}

// withOuterFrames appends frames to the stack of a process's main thread.
func withOuterFrames(process Process, frames []Frame) Process {
	process.Threads[0].Frames = append(process.Threads[0].Frames, frames...)
	return process
}
