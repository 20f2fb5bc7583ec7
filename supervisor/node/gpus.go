package node

import (
	"context"
	"fmt"
	"slices"

	"stepwatch/probes/gpu"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
)

// spinning is the utilisation of a GPU whose kernel does not end.
const spinning = 90

// readGPUs names a GPU of the job that is computing, and for each process the GPU that it would be
// waiting for. Where NVML's pids are not ours, as in a container, any visible GPU may be the job's.
func readGPUs(ctx context.Context, processes []stacks.Process) (work string, awaited map[int]string) {
	inventory := inspect.Survey(ctx)
	hosting := func(pids ...stacks.Process) []gpu.GPU {
		return slices.DeleteFunc(slices.Clone(inventory.GPUs), func(g gpu.GPU) bool {
			return g.Load == nil || !slices.ContainsFunc(pids, func(p stacks.Process) bool { return slices.Contains(g.Load.PIDs, p.PID) })
		})
	}
	ours := hosting(processes...)
	if len(ours) == 0 {
		ours = inspect.Selected(ctx, inventory)
	}
	if i := slices.IndexFunc(ours, func(g gpu.GPU) bool { return g.Load.Working() }); i >= 0 {
		work = fmt.Sprintf("GPU %d draws %d W, with its memory %d%% busy", ours[i].Index, ours[i].Load.Watts, ours[i].Load.MemoryUtilisation)
	}
	awaited = map[int]string{}
	for _, p := range processes {
		gpus := hosting(p)
		if len(ours) == 1 {
			gpus = ours
		} else if len(gpus) > 1 { // every rank may have a stray context on the first
			gpus = slices.DeleteFunc(gpus, func(g gpu.GPU) bool { return g.Load.Utilisation < spinning })
		}
		if p.CUDA && len(gpus) == 1 {
			awaited[p.PID] = gpus[0].String()
		}
	}
	return work, awaited
}
