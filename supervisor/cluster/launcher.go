package cluster

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// spansNodes reports whether a command may start processes on other nodes.
func spansNodes(command []string, host string) bool {
	nodes, allocated := number("SLURM_JOB_NUM_NODES")
	if nodes > 1 || allocated && os.Getenv("SLURMD_NODENAME") == "" || !allocated && filepath.Base(command[0]) == "srun" {
		return true
	}
	if !slices.ContainsFunc(command, func(word string) bool {
		name := filepath.Base(word)
		return strings.HasPrefix(name, "mpirun") || strings.HasPrefix(name, "mpiexec")
	}) {
		return false
	}
	for i, word := range command {
		name, value, attached := strings.Cut(strings.TrimLeft(word, "-"), "=")
		if !attached && i+1 < len(command) {
			value = command[i+1]
		}
		switch {
		case word == name:
		case slices.Contains([]string{"hostfile", "machinefile", "f", "rankfile"}, name):
			return true
		case slices.Contains([]string{"H", "host", "hosts"}, name):
			for entry := range strings.SplitSeq(value, ",") {
				if other, _, _ := strings.Cut(entry, ":"); other != host && other != "localhost" && other != "127.0.0.1" {
					return true
				}
			}
		}
	}
	return os.Getenv("PBS_NODEFILE") != "" || os.Getenv("LSB_DJOB_HOSTFILE") != "" || os.Getenv("PE_HOSTFILE") != ""
}

// startsAgents is false for a trainer, which is neither a launcher nor a script. It is not told the job's secret.
func startsAgents(command []string) bool {
	name := filepath.Base(command[0])
	return !strings.HasPrefix(name, "python") && name != "torchrun" && name != "accelerate" && name != "deepspeed"
}
