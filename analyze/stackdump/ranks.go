package stackdump

import (
	"cmp"
	"slices"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// NameRank gives a rank, such as that in a file's name, to the dumps of that file. It does nothing if those dumps show
// several ranks.
func NameRank(dumps []Dump, rank int) {
	roles := rolesOf(dumps)
	var pids []int
	for i, dump := range dumps {
		if dump.Rank != launcher.NoRank && dump.Rank != rank {
			return
		}
		if roles[i] == rankRole && dump.PID != 0 {
			pids = append(pids, dump.PID)
		}
	}
	if len(slices.Compact(pids)) > 1 {
		return
	}
	for i := range dumps {
		dumps[i].Rank = rank
	}
}

// titleRank captures the rank in the titles that SGLang and vLLM give to their processes.
var titleRank = lazy.Compile(`^(?:sglang::scheduler|VLLM::Worker)_TP(\d+)(?:_EP\d+)? *$`)

// AssignRanks turns dumps into one process for each rank, followed by the other processes. A rank that nothing names
// gets the lowest number that is free, and guessed is true if that has happened to one of several ranks.
//
// Pids serve only to tell processes apart, so a pid that is missing or taken, perhaps by a process on another node,
// becomes a negative number.
func AssignRanks(dumps []Dump) (processes []stacks.Process, guessed bool) {
	if len(dumps) == 2 && dumps[0].Rank == dumps[1].Rank && areNativeAndPython(dumps[0], dumps[1]) {
		dumps = []Dump{joinDumps(dumps[0], dumps[1])}
	}
	roles := rolesOf(dumps)
	var ranks []Dump
	for i, dump := range dumps {
		if match := titleRank().FindStringSubmatch(dump.title); match != nil && dump.Rank == launcher.NoRank {
			dump.Rank = decimal(match[1])
		}
		if roles[i] == rankRole {
			ranks = append(ranks, dump)
		}
	}
	nameRanksByPID(ranks)
	ranks = joinDumpsOfOneProcess(ranks)
	guessed = numberRanks(ranks) && len(ranks) > 1

	pids := pidTable{}
	for _, rank := range ranks {
		processes = append(processes, pids.withUniquePID(rank.Process))
	}
	pidOfRank := map[int]int{}
	for _, rank := range processes {
		pidOfRank[rank.Rank] = rank.PID
	}
	for i, dump := range dumps {
		if roles[i] == rankRole {
			continue
		}
		other := pids.withUniquePID(dump.Process)
		other.Rank = launcher.NoRank
		other.Name = "launcher"
		if roles[i] == workerRole {
			other.Name = "worker"
			other.Parent = cmp.Or(pidOfRank[dump.Rank], dump.Parent)
			if len(ranks) == 1 {
				other.Parent = processes[0].PID
			}
		}
		processes = append(processes, other)
	}
	return processes, guessed
}

// nameRanksByPID gives a dump the rank that another dump of the same process has.
func nameRanksByPID(dumps []Dump) {
	namedByPID := map[int]Dump{}
	for _, dump := range dumps {
		if dump.Rank != launcher.NoRank && dump.PID != 0 {
			namedByPID[dump.PID] = dump
		}
	}
	for i, dump := range dumps {
		named, found := namedByPID[dump.PID]
		if found && dump.Rank == launcher.NoRank && mayBeSameProcess(named, dump) {
			dumps[i].Rank = named.Rank
		}
	}
}

// joinDumpsOfOneProcess joins the dumps that have the same rank, or that have no rank and show one process twice.
func joinDumpsOfOneProcess(dumps []Dump) (joined []Dump) {
	type identity struct {
		rank int
		pid  int
		// threadAddress stands in for the pid in a dump by faulthandler.
		threadAddress string
	}
	indexOf := map[identity]int{}
	for _, dump := range dumps {
		key := identity{rank: dump.Rank}
		if dump.Rank == launcher.NoRank {
			key = identity{rank: launcher.NoRank, pid: dump.PID, threadAddress: dump.threadAddress}
		}
		i, seen := indexOf[key]
		isNamed := dump.PID != 0 || dump.threadAddress != ""
		if seen && (dump.Rank != launcher.NoRank || isNamed && mayBeSameProcess(joined[i], dump)) {
			joined[i] = joinDumps(joined[i], dump)
			continue
		}
		indexOf[key] = len(joined)
		joined = append(joined, dump)
	}
	return joined
}

// mayBeSameProcess reports whether two dumps with one pid can be of one process. In containers, the ranks of all nodes
// have the same few pids.
func mayBeSameProcess(a, b Dump) bool {
	return areNativeAndPython(a, b) || slices.Equal(a.MainThread().Frames, b.MainThread().Frames)
}

// numberRanks numbers the dumps that have no rank, and reports whether there was one. Dumps are numbered in their
// order, except for the children of one launcher. py-spy lists those in any order, so they are sorted by pid.
func numberRanks(dumps []Dump) (hasNumbered bool) {
	hasOtherParent := func(d Dump) bool { return d.Parent == 0 || d.Parent != dumps[0].Parent }
	if !slices.ContainsFunc(dumps, hasOtherParent) {
		slices.SortStableFunc(dumps, func(a, b Dump) int { return a.PID - b.PID })
	}
	taken := map[int]bool{}
	for _, dump := range dumps {
		taken[dump.Rank] = true
	}
	free := 0
	for i := range dumps {
		if dumps[i].Rank != launcher.NoRank {
			continue
		}
		for taken[free] {
			free++
		}
		dumps[i].Rank = free
		taken[free] = true
		hasNumbered = true
	}
	return hasNumbered
}

// pidTable holds the pids that are taken.
type pidTable map[int]bool

func (t pidTable) withUniquePID(process stacks.Process) stacks.Process {
	if process.PID <= 0 || t[process.PID] {
		process.PID = -1 - len(t)
	}
	t[process.PID] = true
	return process
}

// areNativeAndPython reports whether one dump may have the native stacks of a process, and the other its Python stacks.
func areNativeAndPython(a, b Dump) bool {
	pidsDiffer := a.PID != 0 && b.PID != 0 && a.PID != b.PID && a.title != "" && b.title != ""
	isJoinedAlready := a.hasNativeAndPython || b.hasNativeAndPython
	return a.HasStack() && b.HasStack() && !isJoinedAlready && a.FromTraceback == b.FromTraceback &&
		a.hasPythonFrames() != b.hasPythonFrames() && !pidsDiffer
}

// joinDumps makes one dump of two dumps of one process. If only one of them has Python frames, the frames of its main
// thread are put after the native frames of the other. A later fragment is taken for another thread, or for a child.
// Otherwise the later dump counts.
func joinDumps(earlier, later Dump) Dump {
	later.PID = cmp.Or(earlier.PID, later.PID)
	switch {
	case !later.HasStack():
		return earlier
	case !earlier.HasStack():
		return later
	case earlier.hasPythonFrames() && !later.hasPythonFrames():
		return later.withOuterFrames(earlier)
	case !earlier.hasPythonFrames() && later.hasPythonFrames():
		earlier.PID = later.PID
		return earlier.withOuterFrames(later)
	case later.isFragment:
		earlier.Threads = slices.Concat(earlier.Threads, later.Threads)
		return earlier
	}
	return later
}

// withOuterFrames adds the Python stacks of a process to its native stacks.
func (d Dump) withOuterFrames(python Dump) Dump {
	d.Threads = slices.Clone(d.Threads) // The ranks below one heading share their threads.
	d.Threads[0].Frames = slices.Concat(d.Threads[0].Frames, python.MainThread().Frames)
	for _, thread := range python.Threads[1:] {
		i := slices.IndexFunc(d.Threads, func(native stacks.Thread) bool { return native.ID == thread.ID })
		if i > 0 && thread.ID != 0 {
			d.Threads[i].Frames = slices.Concat(d.Threads[i].Frames, thread.Frames)
		}
	}
	d.title = python.title
	d.Parent = python.Parent
	d.hasNativeAndPython = true
	return d
}
