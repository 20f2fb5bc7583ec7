// Package launcher holds all that is particular to srun, mpirun, torchrun and other programs that start ranks.
package launcher

import (
	"strconv"
	"strings"
)

// RankInfo is where a process stands in its job, according to its environment.
type RankInfo struct {
	Rank int
	// World and Local are the numbers of ranks in the job and on this node, or 0.
	World, Local int
	// Source is the variable that gave the rank, as an index of launchers. The lower, the nearer.
	Source int
	// Generation counts the times that torchrun has replaced its ranks, and Spare those that it still may.
	Generation, Spare int
}

// launchers is ordered from the inside out: torchrun may run under mpirun, and that under srun, and
// each inherits the variables of those above it.
var launchers = []struct{ rank, world, local string }{
	{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
	{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
	{"PMIX_RANK", "", ""},
	{"LOCAL_RANK", "WORLD_SIZE", ""}, // Lightning's own launcher
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""},
}

// RankInfoOf reads an environment.
func RankInfoOf(environ []string) RankInfo {
	values := map[string]int{}
	for _, entry := range environ {
		name, text, _ := strings.Cut(entry, "=")
		if value, err := strconv.ParseUint(text, 10, rankBits); err == nil {
			values[name] = int(value)
		}
	}
	for source, launcher := range launchers {
		if rank, set := values[launcher.rank]; set {
			generation := values["TORCHELASTIC_RESTART_COUNT"]
			return RankInfo{
				Rank: rank, World: values[launcher.world], Local: values[launcher.local], Source: source,
				Generation: generation, Spare: values["TORCHELASTIC_MAX_RESTARTS"] - generation,
			}
		}
	}
	return RankInfo{Rank: NoRank, Source: len(launchers)}
}

// rankBits bounds the numbers that are taken for ranks and sizes.
const rankBits = 20
