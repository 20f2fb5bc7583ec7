package node

// This file finds out which GPU kernels the ranks of a stalled job are running, just before the job is killed.

import (
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes/coredump"
	"stepwatch/probes/inspect"
)

const (
	// dumpTimeout bounds the dumps. Most take about a second, but that of a kernel which fills an H200 takes six.
	dumpTimeout = 10 * time.Second
	// dumpMargin is the time beyond dumpTimeout after which the kill goes ahead, whatever has blocked.
	dumpMargin = time.Second
)

// kernelDumps takes the core dumps of one attempt, and keeps their outcome.
type kernelDumps struct {
	// dumper is nil if the job is not armed.
	dumper *coredump.Dumper

	// mu guards the fields below. It is held during the dumps, because the job may exit before they are parsed.
	mu sync.Mutex
	// triggeredAt is when the dumps began, or zero. The dumps have caused the job's errors from then on.
	triggeredAt time.Time
	kernels     []diagnose.RankKernels
}

// arm adds the variables for CUDA's core dump to the job's environment, if this node may take dumps. A job that cannot
// be armed is watched as well as any other, so the user gets no warning.
func (k *kernelDumps) arm(config *Config, job *proc.Job) {
	if !config.DumpKernels || !config.Restarts || config.OnlyLaunches || !inspect.MayHaveDriver() {
		return
	}
	type armed struct {
		environ []string
		dumper  *coredump.Dumper
	}
	environ := job.Env
	result := guard.WithTimeout(folderTimeout, armed{environ: environ}, func() armed {
		withVariables, dumper, _ := coredump.Arm(environ)
		return armed{environ: withVariables, dumper: dumper}
	})
	job.Env = result.environ
	k.dumper = result.dumper
}

// close removes what the driver has left behind.
func (k *kernelDumps) close() {
	if k.dumper == nil {
		return
	}
	guard.WithTimeout(folderTimeout, false, func() bool {
		k.dumper.Close()
		return true
	})
}

// take dumps the ranks, which ends their kernels. It neither panics nor takes longer than dumpTimeout and dumpMargin.
func (k *kernelDumps) take(processes *jobProcesses) {
	if k.dumper == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	began := time.Now()
	k.triggeredAt = began
	k.kernels = guard.WithTimeout(dumpTimeout+dumpMargin, nil, func() []diagnose.RankKernels {
		all, ranks := processes.findRanks()
		var pids []int
		for _, p := range all {
			pids = append(pids, p.PID)
		}
		pipes := pipesByRank(all, ranks, k.dumper.FindPipes(pids))
		if len(pipes) > 1 {
			stopLaunchers(all, ranks)
		}
		results := k.dumper.Dump(slices.Concat(slices.Collect(maps.Values(pipes))...), dumpTimeout-time.Since(began))
		return kernelsByRank(pipes, results)
	})
}

// stopLaunchers stops the ancestors of the ranks. A rank fails as soon as its dump is written, and its launcher would
// then end the ranks whose dumps take longer. The kill that follows the dumps continues every process after its TERM.
func stopLaunchers(all []proc.Process, ranks map[int]int) {
	hasRankBelow := map[int]bool{}
	for _, p := range slices.Backward(all) {
		_, isRank := ranks[p.PID]
		if hasRankBelow[p.PID] && !isRank {
			p.Signal(syscall.SIGSTOP)
		}
		if isRank || hasRankBelow[p.PID] {
			hasRankBelow[p.Parent] = true
		}
	}
}

// pipesByRank returns each rank's own pipe, or else the pipes of its descendants. In all, parents come before their
// children. ranks has the ranks' numbers by pid.
func pipesByRank(all []proc.Process, ranks map[int]int, pipes []coredump.Pipe) map[int][]coredump.Pipe {
	rankPIDOf := map[int]int{}
	for _, p := range all {
		rankPIDOf[p.PID] = rankPIDOf[p.Parent]
		_, isRank := ranks[p.PID]
		if isRank {
			rankPIDOf[p.PID] = p.PID
		}
	}
	byRank := map[int][]coredump.Pipe{}
	for _, pipe := range pipes {
		rankPID := rankPIDOf[pipe.PID]
		rankHasPipe := slices.ContainsFunc(pipes, func(other coredump.Pipe) bool { return other.PID == rankPID })
		if rankPID == pipe.PID || rankPID != 0 && !rankHasPipe {
			byRank[ranks[rankPID]] = append(byRank[ranks[rankPID]], pipe)
		}
	}
	return byRank
}

// kernelsByRank joins the results of each rank's processes. A rank is said to run no kernel only if all its dumps were
// read.
func kernelsByRank(pipes map[int][]coredump.Pipe, results map[int]coredump.Result) []diagnose.RankKernels {
	var kernels []diagnose.RankKernels
	for _, rank := range slices.Sorted(maps.Keys(pipes)) {
		var names []string
		allRead := true
		for _, pipe := range pipes[rank] {
			result := results[pipe.PID]
			names = append(names, result.Kernels...)
			allRead = allRead && result.Err == nil
		}
		if allRead || len(names) > 0 {
			slices.Sort(names)
			kernels = append(kernels, diagnose.RankKernels{Rank: rank, Names: slices.Compact(names)})
		}
	}
	return kernels
}

// outcome waits for the dumps that are under way. triggeredAt is zero if no dumps were taken.
func (k *kernelDumps) outcome() (kernels []diagnose.RankKernels, triggeredAt time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.kernels, k.triggeredAt
}

// causedByDump reports whether an error that the job has reported at this time is a result of the dumps.
func (k *kernelDumps) causedByDump(reportedAt time.Time) bool {
	_, triggeredAt := k.outcome()
	return !triggeredAt.IsZero() && !reportedAt.Before(triggeredAt)
}
