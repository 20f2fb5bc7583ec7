package launcher

import (
	"strings"
)

// NoRank stands where a rank is not known, or there is none.
const NoRank = -1

// RankInfo is what a process's environment says about the process's rank and job.
type RankInfo struct {
	Rank int
	// World is the number of ranks in the job, and Local the number on this node. Each is 0 if it is unknown.
	World, Local int
	// Source identifies the variable that gave the rank. A launcher that runs inside another has the lower Source.
	Source int
	// Generation counts the times that torchrun has replaced its ranks.
	Generation int
	// RestartsLeft counts the times that torchrun may still replace its ranks.
	RestartsLeft int
}

// rankVariables is ordered from the inside out: torchrun may run under mpirun, and mpirun under srun. Each launcher
// inherits the variables of the launchers above it.
var rankVariables = []struct{ rank, world, local string }{
	{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
	{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
	{"PMIX_RANK", "", ""},
	{"LOCAL_RANK", "WORLD_SIZE", ""}, // Lightning's own launcher
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""},
}

// RankInfoOf reads the variables of the innermost launcher in an environment.
func RankInfoOf(environ []string) RankInfo {
	env := environment(environ)
	for source, variables := range rankVariables {
		rank, isSet := env.number(variables.rank)
		if !isSet {
			continue
		}
		generation := env.numberOrZero("TORCHELASTIC_RESTART_COUNT")
		return RankInfo{
			Rank:         rank,
			World:        env.numberOrZero(variables.world),
			Local:        env.numberOrZero(variables.local),
			Source:       source,
			Generation:   generation,
			RestartsLeft: env.numberOrZero("TORCHELASTIC_MAX_RESTARTS") - generation,
		}
	}
	return RankInfo{Rank: NoRank, Source: len(rankVariables)}
}

// IsFromSlurm reports whether the rank is only the number of a Slurm task.
func (info RankInfo) IsFromSlurm() bool {
	return info.Source < len(rankVariables) && rankVariables[info.Source].rank == "SLURM_PROCID"
}

// ParseRankList reads a list such as "0-3, 7". It returns nil for any other text, and for an absurdly long list.
func ParseRankList(list string) []int {
	const maxRanks = 1 << 16
	var ranks []int
	for span := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(strings.TrimSpace(span), "-")
		first := numberOrNone(from)
		last := first
		if isRange {
			last = numberOrNone(to)
		}
		if first < 0 || last < first || last-first >= maxRanks-len(ranks) {
			return nil
		}
		for offset := range last - first + 1 {
			ranks = append(ranks, first+offset)
		}
	}
	return ranks
}
