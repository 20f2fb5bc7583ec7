package health

import (
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/inspect"
)

// placement is what stepwatch's own environment and flags say about where the job runs.
type placement struct {
	// gpusAssigned means that CUDA_VISIBLE_DEVICES is set.
	gpusAssigned bool
	// tasksOnNode is the number of tasks that the Slurm step has on this node, or 0.
	tasksOnNode int
	// spansNodes means that stepwatch, or the Slurm step, runs on other nodes too.
	spansNodes bool
}

func placementOf(environ []string, hasRemoteAgents bool) placement {
	assignsGPUs := func(entry string) bool { return strings.HasPrefix(entry, inspect.SelectionVariable+"=") }
	return placement{
		gpusAssigned: slices.ContainsFunc(environ, assignsGPUs),
		tasksOnNode:  launcher.SlurmTasksOnNode(environ),
		spansNodes:   hasRemoteAgents || launcher.SlurmStepSpansNodes(environ),
	}
}
