package node

import (
	"context"
	"fmt"
	"os"
	"slices"

	"stepwatch/diagnose"
	"stepwatch/internal/envlist"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
)

// SampleUnsupervised samples processes that were started without stepwatch, and all their descendants.
func SampleUnsupervised(ctx context.Context, pids []int) (diagnose.Sample, error) {
	var roots []proc.Process
	for _, pid := range pids {
		root, err := proc.Find(pid)
		if err != nil {
			return diagnose.Sample{}, fmt.Errorf("cannot find process %d; run this command on its node", pid)
		}
		roots = append(roots, root)
	}
	all := slices.DeleteFunc(proc.WithDescendants(roots...), func(p proc.Process) bool { return p.PID == os.Getpid() })

	var inspector inspect.Inspector
	reading := processReading{
		processes: all,
		snapshots: inspector.Stacks(ctx, all),
		states:    map[int]diagnose.PythonState{},
	}
	sample := reading.toSample(ctx, &inspector, newCensus(0), findNCCLAddress(ctx, &inspector, all))
	numberRanksAsListed(sample, pids)
	sample.LocalSize = 0 // The user may have left some ranks out.
	return sample, nil
}

// findNCCLAddress returns the address of NCCL's status service, for processes that stepwatch has not started.
func findNCCLAddress(ctx context.Context, inspector *inspect.Inspector, processes []proc.Process) string {
	for _, environ := range inspector.Environments(ctx, processes) {
		if address, isSet := envlist.Lookup(environ, nccl.AddressVariable); isSet {
			return address
		}
	}
	return nccl.DefaultAddress
}

// numberRanksAsListed makes ranks of processes that the user has listed one by one, in the order of that list. It does
// nothing if the processes have ranks of their own.
func numberRanksAsListed(sample diagnose.Sample, pids []int) {
	ranks := 0
	for _, p := range sample.Processes {
		if p.Rank != launcher.NoRank {
			ranks++
		}
	}
	onlyFallbackRank := ranks == 1 && sample.WorldSize == 0
	if !onlyFallbackRank || len(pids) < 2 {
		return
	}
	for i, p := range sample.Processes {
		sample.Processes[i].Rank = slices.Index(pids, p.PID) // A descendant gets -1, which is launcher.NoRank.
	}
}
