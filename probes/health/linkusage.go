package health

import (
	"maps"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/gpu"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
)

// linkUsage says which links an attempt can have used. A link that the attempt cannot have used is no evidence against
// the node.
type linkUsage struct {
	// layout is used for the facts that the ranks' own variables do not give.
	layout jobLayout
	// ranks has the settings of each rank on this node, by rank. A job without ranks has one entry.
	ranks map[int]inspect.ProcessSettings
	// rankSource identifies the launcher that has numbered the ranks, as launcher.RankInfo.Source does.
	rankSource int
	// usesCUDA means that a process of the job has loaded the CUDA driver.
	usesCUDA bool
}

// add takes in the settings of the job's processes, in which parents come before their children.
func (u *linkUsage) add(processes []inspect.ProcessSettings) {
	for _, process := range processes {
		u.usesCUDA = u.usesCUDA || process.HasCUDA
		info := process.RankInfo
		switch {
		case len(u.ranks) == 0 || info.Source < u.rankSource:
			// The ranks of an inner launcher replace that launcher, which may itself be a task of srun.
			u.ranks = map[int]inspect.ProcessSettings{info.Rank: process}
			u.rankSource = info.Source
		case info.Source == u.rankSource && representsRank(process, u.ranks[info.Rank]):
			u.ranks[info.Rank] = process
		}
	}
}

// representsRank reports whether a process should replace another of the same rank. A rank shares its number with its
// wrapper and its workers. The process that has loaded CUDA is preferred, and then the one with the most NCCL
// variables, since a child inherits the variables of its parents.
func representsRank(process, other inspect.ProcessSettings) bool {
	if process.HasCUDA != other.HasCUDA {
		return process.HasCUDA
	}
	return len(process.NCCL) >= len(other.NCCL)
}

// sortedRanks returns the settings of the ranks, from the lowest rank to the highest.
func (u *linkUsage) sortedRanks() []inspect.ProcessSettings {
	var sorted []inspect.ProcessSettings
	for _, rank := range slices.Sorted(maps.Keys(u.ranks)) {
		sorted = append(sorted, u.ranks[rank])
	}
	return sorted
}

// rankInfo returns what the launcher has told the lowest rank about the job. It is zero if no rank is known.
func (u *linkUsage) rankInfo() launcher.RankInfo {
	if len(u.ranks) == 0 {
		return launcher.RankInfo{}
	}
	return u.sortedRanks()[0].RankInfo
}

// declaredLocalRanks returns how many ranks the launcher says that it has started on this node, or 0. That can be more
// than this stepwatch sees, because each rank may have an agent of its own.
func (u *linkUsage) declaredLocalRanks() int {
	if local := u.rankInfo().Local; local > 0 {
		return local
	}
	return u.layout.tasksOnNode
}

// spansNodes reports whether the ranks work with ranks on other nodes.
func (u *linkUsage) spansNodes() bool {
	if info := u.rankInfo(); info.Local > 0 && info.World > 0 {
		return info.World > info.Local
	}
	return u.layout.spansNodes
}

// whyPortUnused says why no rank can have used an InfiniBand port. It returns "" if a rank can have.
func (u *linkUsage) whyPortUnused(port string) string {
	if !u.spansNodes() {
		return "the job is on one node"
	}
	reason := "the job's settings could not be read"
	for _, rank := range u.sortedRanks() {
		variable := rank.NCCL.ExcludingVariable(port)
		if variable == "" && !rank.HasCUDA && !ucxSelects(rank.UCXDevices, port) {
			variable = "UCX_NET_DEVICES"
		}
		if variable == "" {
			return ""
		}
		reason = variable + " keeps the job off that port"
	}
	return reason
}

// ucxSelects applies a value of UCX_NET_DEVICES to a port. A leading "^" makes the list name the ports to exclude.
func ucxSelects(devices, port string) bool {
	devices, inverted := strings.CutPrefix(devices, "^")
	if devices == "" || devices == "all" {
		return true
	}
	return slices.Contains(strings.Split(devices, ","), port) != inverted
}

// directPaths returns the paths between these GPUs over which all ranks let NCCL copy directly. defaultLevel is the
// P2P level of a rank that sets none.
func (u *linkUsage) directPaths(topology []gpu.Path, gpus []gpu.GPU, defaultLevel gpu.PathType) []gpu.Path {
	if len(u.ranks) == 0 {
		return nil
	}
	level := gpu.PathSYS
	for _, rank := range u.ranks {
		level = min(level, rank.NCCL.P2PLevel(defaultLevel))
	}
	included := func(index int) bool {
		return slices.ContainsFunc(gpus, func(device gpu.GPU) bool { return device.Index == index })
	}
	var paths []gpu.Path
	for _, path := range topology {
		if path.Type <= level && included(path.Low) && included(path.High) {
			paths = append(paths, path)
		}
	}
	return paths
}

// copyPlan says which copies between GPUs the probe tries, and what their failure means.
type copyPlan struct {
	paths []gpu.Path
	// warnOnly means that a failed copy gets the verdict Unknown instead of Unhealthy.
	warnOnly bool
}

// planCopies picks the paths to try. Between two GPUs on an AMD CPU, NCCL copies across the host bridge by default.
// Whether such a copy works depends on the platform's design and not on the state of one node, so another node would
// be no better.
func (u *linkUsage) planCopies(topology []gpu.Path, gpus []gpu.GPU, amdProcessor bool) copyPlan {
	paths := u.directPaths(topology, gpus, nccl.DefaultP2PLevel)
	if len(paths) == 0 && amdProcessor && len(gpus) == 2 {
		return copyPlan{paths: u.directPaths(topology, gpus, gpu.PathSYS), warnOnly: true}
	}
	return copyPlan{paths: paths}
}
