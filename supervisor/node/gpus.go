package node

import (
	"context"

	"stepwatch/diagnose"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
)

// readGPUs asks NVML what the node's GPUs are doing. work describes a GPU of the job that is computing, if one
// is. awaited names, by pid, the GPU that a process is waiting for if the process is blocked in CUDA.
func readGPUs(ctx context.Context, processes []stacks.Process) (work string, awaited map[int]string) {
	inventory := inspect.Survey(ctx)
	jobGPUs := diagnose.GPUsRunning(inventory.GPUs, processes...)
	if len(jobGPUs) == 0 {
		// NVML may list the host's pids, as it does in a container. Any visible GPU may then be the job's.
		jobGPUs = inspect.SelectedGPUs(ctx, inventory)
	}
	return diagnose.DescribeGPUWork(jobGPUs), diagnose.AwaitedGPUs(inventory.GPUs, jobGPUs, processes)
}
