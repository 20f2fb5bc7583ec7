package health

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"stepwatch/probes/gpu"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
)

// usage is what is known of the links that an attempt can have used. A link that the attempt cannot have
// used is no evidence against the node.
type usage struct {
	// ranks has the settings of each rank on this node, by its number. A job without ranks has one entry.
	ranks map[int]inspect.ProcessSettings
	// cuda means that a process has loaded the driver.
	cuda bool
}

// note takes in a sample of the job's processes, in which parents come before their children.
func (u *usage) note(sample []inspect.ProcessSettings) {
	for _, process := range sample {
		u.cuda = u.cuda || process.CUDA
		// The ranks of an inner launcher replace the launcher, which may itself be a task of srun.
		if len(u.ranks) == 0 || process.Place.Source < u.anyRank().Place.Source {
			u.ranks = map[int]inspect.ProcessSettings{process.Place.Rank: process}
		}
		if process.Place.Source > u.anyRank().Place.Source {
			continue
		}
		// A rank shares its number with its wrapper and its workers. Prefer the process that has loaded
		// CUDA, and then the one with the most NCCL variables, since a child inherits those of its parents.
		known := u.ranks[process.Place.Rank]
		if process.CUDA && !known.CUDA || process.CUDA == known.CUDA && len(process.NCCL) >= len(known.NCCL) {
			u.ranks[process.Place.Rank] = process
		}
	}
}

func (u *usage) anyRank() (rank inspect.ProcessSettings) {
	for _, rank = range u.ranks {
		break
	}
	return rank
}

// declaredLocalRanks returns how many ranks the launcher has started on this node, or 0. With an agent
// for each rank, the other ranks are out of this agent's sight.
func (u *usage) declaredLocalRanks() int {
	if local := u.anyRank().Place.Local; local > 0 {
		return local
	}
	node, _ := strconv.Atoi(os.Getenv("SLURM_NODEID"))
	return tasksOnNode(os.Getenv("SLURM_STEP_TASKS_PER_NODE"), node)
}

// tasksOnNode reads one node's entry in a list of Slurm's such as "8(x3),4".
func tasksOnNode(list string, node int) int {
	for entry := range strings.SplitSeq(list, ",") {
		tasks := 0
		nodes := 1
		_, _ = fmt.Sscanf(entry, "%d(x%d)", &tasks, &nodes)
		if node < nodes {
			return tasks
		}
		node -= nodes
	}
	return 0
}

// spansNodes reports whether the ranks work with ranks on other nodes. hasPeers means that stepwatch
// was started on other nodes too.
func (u *usage) spansNodes(hasPeers bool) bool {
	if place := u.anyRank().Place; place.Local > 0 && place.World > 0 {
		return place.World > place.Local
	}
	stepNodes, _ := strconv.Atoi(os.Getenv("SLURM_STEP_NUM_NODES"))
	inInteractiveShell := os.Getenv("SLURM_PTY_PORT") != ""
	return hasPeers || stepNodes > 1 && !inInteractiveShell
}

// whyPortUnused says why no rank can have used an InfiniBand port, or returns "".
func (u *usage) whyPortUnused(port string, hasPeers bool) string {
	if !u.spansNodes(hasPeers) {
		return "the job is on one node"
	}
	reason := "the job's settings could not be read"
	for _, rank := range u.ranks {
		variable := rank.NCCL.Excludes(port)
		if variable == "" && !rank.CUDA && !ucxSelects(rank.UCXDevices, port) {
			variable = "UCX_NET_DEVICES"
		}
		if variable == "" {
			return ""
		}
		reason = variable + " keeps the job off that port"
	}
	return reason
}

func ucxSelects(devices, port string) bool {
	devices, inverted := strings.CutPrefix(devices, "^")
	return devices == "" || devices == "all" || slices.Contains(strings.Split(devices, ","), port) != inverted
}

// directPaths returns the paths between these GPUs over which all ranks let NCCL copy directly.
// defaultLevel is the P2P level of a rank that sets none.
func (u *usage) directPaths(topology []gpu.Path, gpus []gpu.GPU, defaultLevel gpu.PathType) (paths []gpu.Path) {
	if len(u.ranks) == 0 {
		return nil
	}
	level := gpu.PathSYS
	for _, rank := range u.ranks {
		level = min(level, rank.NCCL.P2PLevel(defaultLevel))
	}
	among := func(index int) bool {
		return slices.ContainsFunc(gpus, func(g gpu.GPU) bool { return g.Index == index })
	}
	for _, path := range topology {
		if path.Type <= level && among(path.Low) && among(path.High) {
			paths = append(paths, path)
		}
	}
	return paths
}

// peerPlan says which copies between GPUs to try, and what their failure means.
type peerPlan struct {
	paths []gpu.Path
	// warnOnly means that a failed copy gets the verdict Unknown instead of Unhealthy.
	warnOnly bool
}

// planCopies picks the paths to try. Between two GPUs on an AMD CPU, NCCL copies across the host bridge
// by default. Whether that works depends on the platform's design and not on the state of one node, so
// another node would be no better.
func (u *usage) planCopies(topology []gpu.Path, gpus []gpu.GPU, amd bool) peerPlan {
	paths := u.directPaths(topology, gpus, nccl.DefaultP2PLevel)
	if len(paths) == 0 && amd && len(gpus) == 2 {
		return peerPlan{paths: u.directPaths(topology, gpus, gpu.PathSYS), warnOnly: true}
	}
	return peerPlan{paths: paths}
}
