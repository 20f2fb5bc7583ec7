package node

import (
	"context"
	"fmt"
	"os"
	"slices"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// Foreign samples processes that were started without us, and all their descendants.
func Foreign(ctx context.Context, pids []int) (diagnose.Evidence, error) {
	roots := make([]proc.Process, len(pids))
	for i, pid := range pids {
		var err error
		if roots[i], err = proc.Find(pid); err != nil {
			return diagnose.Evidence{}, fmt.Errorf("cannot find process %d", pid)
		}
	}
	all := slices.DeleteFunc(proc.Family(roots...), func(p proc.Process) bool { return p.PID == os.Getpid() })
	var inspector inspect.Inspector
	ras := nccl.DefaultAddress
	for _, environ := range inspector.Environments(ctx, all) {
		if address, set := variable(environ, nccl.AddressVariable); set {
			ras = address
		}
	}
	e := gather(ctx, &inspector, &census{}, all, inspector.Stacks(ctx, all), nil, map[int]diagnose.PythonState{}, ras)
	// Processes that were named one by one are ranks, in that order, unless they say otherwise.
	ranked := slices.DeleteFunc(slices.Clone(e.Processes), func(p stacks.Process) bool { return p.Rank == launcher.NoRank })
	if len(ranked) == 1 && e.WorldSize == 0 && len(pids) > 1 {
		for i := range e.Processes {
			e.Processes[i].Rank = slices.Index(pids, e.Processes[i].PID)
		}
	}
	e.LocalSize = 0 // the user may have left some out
	return e, nil
}
