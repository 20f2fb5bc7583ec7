package node

// This file watches a Slurm job that was started without stepwatch, for a few seconds. In this file a step is a Slurm
// step, which is one call of srun or the batch script, and no training step.

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/inspect"
	"stepwatch/probes/stacks"
)

const (
	// slurmStepLooks is how often the steps are sampled. The first look has nothing to be compared with, and at the
	// second a polling loop may still be at a line that is new.
	slurmStepLooks = 3
	// slurmStepLookPause is the time between two looks.
	slurmStepLookPause = 2 * time.Second
)

// SlurmStep is the part of a Slurm step that runs on this node.
type SlurmStep struct {
	Name string
	// Roots are the processes from which all the step's other processes descend.
	Roots []proc.Process
	// Tasks has the number of each of Slurm's tasks that is still running, by pid.
	Tasks map[int]int
}

// WatchSlurmSteps samples each step a few times, and reports the last sample and what the step was doing. It begins no
// further look after lastStart. NCCL's status service answers for all nodes, so only one node should set askNCCL.
func WatchSlurmSteps(
	ctx context.Context, rules *diagnose.Rules, steps []SlurmStep, lastStart time.Time, askNCCL bool,
) []diagnose.SlurmStepReport {
	var inspector inspect.Inspector
	watchers := make([]*slurmStepWatcher, len(steps))
	for i, step := range steps {
		watchers[i] = &slurmStepWatcher{step: step, census: newCensus(0), tracker: rules.NewWorkTracker()}
		watchers[i].report.Step = step.Name
	}
	for look := 1; ; look++ {
		var all []proc.Process
		for _, watcher := range watchers {
			all = append(all, watcher.listProcesses()...)
		}
		snapshots := inspector.Stacks(ctx, all)
		readAt := time.Now()
		isLast := look == slurmStepLooks || readAt.Add(slurmStepLookPause).After(lastStart)
		for _, watcher := range watchers {
			count := len(watcher.processes)
			watcher.observe(ctx, &inspector, snapshots[:count:count], readAt, askNCCL && isLast)
			snapshots = snapshots[count:]
		}
		if isLast || !guard.Sleep(ctx, slurmStepLookPause) {
			break
		}
	}
	reports := make([]diagnose.SlurmStepReport, len(watchers))
	for i, watcher := range watchers {
		reports[i] = watcher.report
	}
	return reports
}

// slurmStepWatcher holds what one look at a step leaves for the next.
type slurmStepWatcher struct {
	step    SlurmStep
	census  *census
	tracker *diagnose.WorkTracker
	// processes are those of the current look.
	processes []proc.Process
	sources   sourceFiles
	// loops holds the training loops that the last look has found.
	loops  loopVariables
	report diagnose.SlurmStepReport
}

func (w *slurmStepWatcher) listProcesses() []proc.Process {
	var roots []proc.Process
	for _, root := range w.step.Roots {
		if current, err := proc.Find(root.PID); err == nil && current.Start == root.Start {
			roots = append(roots, current)
		}
	}
	w.processes = slices.DeleteFunc(proc.WithDescendants(roots...), isPartOfStepwatch)
	return w.processes
}

// isPartOfStepwatch recognises the processes of a stepwatch whose record the user cannot reach, or which does not
// answer. They have a task's variables, and would be taken for its rank.
func isPartOfStepwatch(p proc.Process) bool {
	return p.Name == "stepwatch" || strings.HasPrefix(p.Name, "sw-")
}

func (w *slurmStepWatcher) observe(
	ctx context.Context, inspector *inspect.Inspector, snapshots []stacks.Process, readAt time.Time, askNCCL bool,
) {
	var ncclAddress string
	if askNCCL {
		ncclAddress = findNCCLAddress(ctx, inspector, w.processes)
	}
	programs := inspector.Programs(ctx, w.processes)
	reading := processReading{
		processes: withShellsNamed(w.processes),
		snapshots: snapshots,
		clients:   likelyClients(programs, snapshots, w.step.Tasks),
		states:    map[int]diagnose.PythonState{},
	}
	sample := reading.toSample(ctx, inspector, w.census, ncclAddress)
	sample.Time = readAt
	w.notePrograms(programs, sample.Processes)
	w.noteLoops(sample.Processes)
	clearVariables(sample.Processes)
	w.report.Sample = sample
	w.report.Work = w.tracker.Observe(sample)
}

// noteLoops finds out whether the training loop of a rank has advanced since the last look.
func (w *slurmStepWatcher) noteLoops(processes []stacks.Process) {
	var threads []threadOfProcess
	for _, p := range processes {
		if p.Rank != launcher.NoRank {
			frames := slices.Clone(p.MainThread().Frames) // The reading may outlast its timeout.
			threads = append(threads, threadOfProcess{id: p.PID, frames: frames, process: procfs.Process(p.PID)})
		}
	}
	loops := guard.WithTimeout(sourceTimeout, nil, func() loopVariables { return w.sources.findTrainingLoops(threads) })
	w.report.LoopAdvanced = w.report.LoopAdvanced || loops.advancedSince(w.loops)
	w.loops = loops
}

// notePrograms adds to the report what kind of program the step runs. snapshots runs parallel to programs.
func (w *slurmStepWatcher) notePrograms(programs []inspect.Program, snapshots []stacks.Process) {
	tasks, otherRanks := 0, 0
	for i, program := range programs {
		w.report.UsesFramework = w.report.UsesFramework || program.Framework() != "" || snapshots[i].CUDA
		_, isTask := w.step.Tasks[snapshots[i].PID]
		switch info := launcher.RankInfoOf(program.Environ); {
		case snapshots[i].Rank == launcher.NoRank:
		case info.IsFromSlurm() && info.Rank == snapshots[i].Rank, info.Rank == launcher.NoRank && isTask:
			tasks++
		default:
			otherRanks++
		}
	}
	w.report.Tasks = nil
	if tasks > 0 && otherRanks == 0 {
		w.report.Tasks = slices.Collect(maps.Values(w.step.Tasks))
	}
}
