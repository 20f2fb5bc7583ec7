package health

import (
	"stepwatch/internal/envlist"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
)

// jobLayout is what stepwatch's own environment and flags say about where the job runs.
type jobLayout struct {
	// gpusAssigned means that CUDA_VISIBLE_DEVICES is set.
	gpusAssigned bool
	// tasksOnNode is the number of tasks that the Slurm step has on this node, or 0.
	tasksOnNode int
	// spansNodes means that stepwatch, or the Slurm step, runs on other nodes too.
	spansNodes bool
}

func jobLayoutOf(environ []string, hasRemoteAgents bool) jobLayout {
	_, gpusAssigned := envlist.Lookup(environ, inspect.SelectionVariable)
	return jobLayout{
		gpusAssigned: gpusAssigned,
		tasksOnNode:  launcher.SlurmTasksOnNode(environ),
		spansNodes:   hasRemoteAgents || launcher.SlurmStepSpansNodes(environ),
	}
}
