package diagnose

// This file finds the training among the steps of a Slurm job that was started without stepwatch. Every step has a task
// 0, be it a monitor, an interactive shell or a second training, so the ranks of all steps cannot simply be joined.

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// SlurmStepReport is what one node has seen of one step of a Slurm job.
type SlurmStepReport struct {
	Node string
	// Step is the step's number, or a word such as "batch".
	Step string
	// Sample is the last of several samples, and Work is what a WorkTracker has made of that sample.
	Sample Sample
	Work   Work
	// LoopAdvanced means that the variables of a rank's training loop have changed from one sample to the next.
	LoopAdvanced bool
	// UsesFramework means that a process of the step has loaded PyTorch, JAX or CUDA.
	UsesFramework bool
	// Tasks has the numbers of the step's tasks that still run on the node. It is set only if those are the ranks.
	Tasks []int
}

// slurmStep is one step on all its nodes.
type slurmStep struct {
	name    string
	reports []SlurmStepReport
	// ranks has the step's ranks, by their number.
	ranks     map[int]stacks.Process
	worldSize int
	program   programKind
}

// programKind says how much a step looks like a training. A higher kind looks more like one.
type programKind int

const (
	noRanks programKind = iota
	otherProgram
	pythonProgram
	// launchedProgram has its ranks from torchrun, mpirun or the like.
	launchedProgram
	// frameworkProgram uses PyTorch, JAX, CUDA or MPI.
	frameworkProgram
)

func newSlurmStep(reports []SlurmStepReport) slurmStep {
	step := slurmStep{name: reports[0].Step, reports: reports, ranks: map[int]stacks.Process{}}
	for _, report := range reports {
		step.worldSize = max(step.worldSize, report.Sample.WorldSize)
		for _, p := range filter(report.Sample.Processes, isRank) {
			step.ranks[p.Rank] = p
			step.program = max(step.program, report.programOf(p))
		}
	}
	return step
}

func (r SlurmStepReport) programOf(rank stacks.Process) programKind {
	switch {
	case r.UsesFramework || slices.ContainsFunc(rank.MainThread().Frames, isInMPILibrary):
		return frameworkProgram
	case r.Sample.WorldSize > 1 && r.Tasks == nil:
		return launchedProgram
	case rank.Python != "" || strings.HasPrefix(rank.Name, "python"):
		return pythonProgram
	}
	return otherProgram
}

func isInMPILibrary(frame stacks.Frame) bool {
	return strings.HasPrefix(path.Base(frame.File), "libmpi")
}

// isSingleProcess reports whether the step is one process, and no part of a distributed job.
func (s slurmStep) isSingleProcess() bool { return len(s.ranks) == 1 && s.worldSize <= 1 }

func (s slurmStep) runsRay() bool {
	return slices.ContainsFunc(s.reports, func(r SlurmStepReport) bool { return hasRayDaemon(r.Sample.Processes) })
}

// programName returns the name of the process of the step's first rank.
func (s slurmStep) programName() string {
	return s.ranks[slices.Min(slices.Collect(maps.Keys(s.ranks)))].Name
}

// renumbered returns the step's reports with one number for all ranks. That number may be launcher.NoRank.
func (s slurmStep) renumbered(number int) []SlurmStepReport {
	reports := slices.Clone(s.reports)
	for i := range reports {
		sample := &reports[i].Sample
		sample.WorldSize = 0
		sample.RankExits = nil
		sample.Processes = slices.Clone(sample.Processes)
		for j, p := range sample.Processes {
			if isRank(p) {
				sample.Processes[j].Rank = number
			}
		}
		reports[i].Tasks = nil
	}
	return reports
}

// training is the part of a job that gets the diagnosis.
type training struct {
	reports []SlurmStepReport
	// numberedSteps names the steps that have been given one rank each, in the order of those ranks.
	numberedSteps []string
	// otherReports are those of all other steps, without their ranks.
	otherReports []SlurmStepReport
	// leftOut are those of the other steps that could be a training too.
	leftOut []slurmStep
}

// findTraining begins with the step that looks most like a training. It adds the steps that have further ranks of the
// same training, as when a script runs one srun for each node, and the steps that run Ray.
func findTraining(reports []SlurmStepReport) training {
	var steps []slurmStep
	for _, ofStep := range groupBy(reports, func(r SlurmStepReport) string { return r.Step }) {
		steps = append(steps, newSlurmStep(ofStep))
	}
	slices.SortFunc(steps, func(a, b slurmStep) int {
		return cmp.Or(cmp.Compare(b.program, a.program), len(b.ranks)-len(a.ranks), compareStepNames(a.name, b.name))
	})
	var found training
	steps = slices.DeleteFunc(steps, func(step slurmStep) bool {
		isRayService := step.runsRay() && step.name != batchStep
		if isRayService {
			found.reports = append(found.reports, step.renumbered(launcher.NoRank)...)
		}
		return isRayService
	})

	takenRanks := map[int]stacks.Process{}
	for _, step := range steps {
		first := steps[0]
		isTaken := func(number int) bool { return takenRanks[number].PID != 0 }
		completesFirst := step.worldSize == first.worldSize && step.worldSize > 1 &&
			!slices.ContainsFunc(slices.Collect(maps.Keys(step.ranks)), isTaken)
		switch {
		case first.program == noRanks:
			found.reports = append(found.reports, step.reports...)
		case first.isSingleProcess() && step.isSingleProcess() && step.program == first.program:
			found.reports = append(found.reports, step.renumbered(len(found.numberedSteps))...)
			found.numberedSteps = append(found.numberedSteps, step.name)
		case step.name == first.name || completesFirst:
			found.reports = append(found.reports, step.reports...)
			maps.Copy(takenRanks, step.ranks)
		default:
			found.otherReports = append(found.otherReports, step.renumbered(launcher.NoRank)...)
			if step.program >= min(first.program, pythonProgram) {
				found.leftOut = append(found.leftOut, step)
			}
		}
	}
	return found
}

// batchStep is Slurm's name for the step that runs the batch script.
const batchStep = "batch"

// compareStepNames puts the numbered steps first, with the oldest at the front.
func compareStepNames(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) }

// exitedTasks returns the ranks that are tasks of Slurm's, and that Slurm no longer lists. All nodes must have
// reported.
func (t training) exitedTasks() []RankExit {
	worldSize := 0
	running := map[int]bool{}
	for _, report := range t.reports {
		if report.Tasks == nil {
			return nil
		}
		worldSize = max(worldSize, report.Sample.WorldSize)
		maps.Copy(running, setOf(report.Tasks))
	}
	var exits []RankExit
	for _, number := range missingNumbers(worldSize, running) {
		exits = append(exits, RankExit{Rank: number})
	}
	return exits
}
