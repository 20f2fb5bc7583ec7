package diagnose

// This file judges a Slurm job that was started without stepwatch. Nothing has counted that job's steps, and some of
// its ranks may be hidden, so the judgement must not claim more than a few looks can show.

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// UnsupervisedJob holds what the nodes have reported of a Slurm job.
type UnsupervisedJob struct {
	// ID is the job's id, as the user would type it.
	ID      string
	Reports []SlurmStepReport
	// IsPartial means that the job has nodes that have not reported.
	IsPartial bool
	// KeepAllProcesses asks for a judgement that has all processes, also those outside the ranks.
	KeepAllProcesses bool
}

// JudgeUnsupervised says whether a job is working, and explains the job's stall unless the job is seen to work.
func (r *Rules) JudgeUnsupervised(job UnsupervisedJob) Judgement {
	training := findTraining(job.Reports)
	if len(training.reports) == 0 {
		return Judgement{Diagnosis: Diagnosis{Cause: Unknown, Summary: "no process of the job was found"}}
	}
	sample, work := r.joinNodes(training.look())
	// The rules would blame a rank without a stack, since that rank is not seen to wait for the others.
	hidden := filter(sample.Processes, isHiddenRank)
	sample.Processes = slices.DeleteFunc(sample.Processes, isHiddenRank)
	sample.RanksOutOfSight = job.IsPartial || len(hidden) > 0 || job.startsRanksOutsideSlurm()
	if !job.IsPartial {
		sample.RankExits = append(sample.RankExits, training.exitedTasks()...)
	}

	d := r.Stall(sample)
	switch {
	case len(d.Groups) == 0 && len(hidden) > 0:
		d = Diagnosis{Cause: Unknown, Summary: "no rank's stack could be read"}
	case len(d.Groups) == 0 && d.Cause == Unknown:
		d.Summary = "no rank was found; stepwatch dump --all shows all processes"
	case d.WaitsForUnseenRanks:
		d = withUnseenCulprit(d, sample)
	}
	kept := processesToKeep(d, sample.Processes)
	for _, p := range firstN(hidden, maxKeptRanks) {
		kept = append(kept, withRealPIDs(p))
	}
	if job.KeepAllProcesses {
		kept = training.allProcesses()
	}
	switch advancing := slices.IndexFunc(training.reports, func(r SlurmStepReport) bool { return r.LoopAdvanced }); {
	case advancing >= 0:
		work = Work{Activity: Working, Reason: training.reports[advancing].Node + ": the training loop advances"}
		d = Diagnosis{Cause: Unknown, Summary: notStalled, Groups: d.Groups}
	case work.Activity == Working:
		d = asSuspicion(d)
	}
	if work.Activity == Working {
		d.Notes = append(d.Notes, training.idleStepNotes(job.ID)...)
	}
	d.Notes = slices.Concat(d.Notes, hiddenRankNotes(hidden), training.notes(job.ID))
	return Judgement{Work: work, Diagnosis: d, Processes: kept}
}

// notStalled is the summary of a job that is working.
const notStalled = "nothing shows that the job is stalled"

// look presents each step on each node as a node of its own.
func (t training) look() Look {
	look := Look{ManyNodes: true}
	for _, report := range t.reports {
		work := report.Work
		if slices.ContainsFunc(report.Sample.Processes, isHiddenRank) {
			work = Work{} // Without a stack, a rank that spins in a collective looks like one that computes.
		}
		look.Nodes = append(look.Nodes, NodeLook{Name: report.Node, Answered: true, Sample: report.Sample, Work: work})
	}
	return look
}

func (t training) allProcesses() []stacks.Process {
	var all []stacks.Process
	for _, report := range slices.Concat(t.reports, t.otherReports) {
		for _, p := range report.Sample.Processes {
			p.Host = report.Node
			all = append(all, p)
		}
	}
	return all
}

// isHiddenRank recognises a rank that has no stack, unless its state alone shows that the rank is stuck.
func isHiddenRank(p stacks.Process) bool {
	isVisiblyStuck := slices.Contains([]string{"D", "T", "t", stateZombie}, p.State)
	return isRank(p) && p.Problem != "" && len(p.MainThread().Frames) == 0 && !isVisiblyStuck
}

func (j UnsupervisedJob) startsRanksOutsideSlurm() bool {
	return slices.ContainsFunc(j.Reports, func(report SlurmStepReport) bool {
		return slices.ContainsFunc(report.Sample.Processes, func(p stacks.Process) bool {
			return launcher.StartsRanksOutsideSlurm(p.Name)
		})
	})
}

// withUnseenCulprit withdraws a diagnosis that a rank outside the sample could overturn.
func withUnseenCulprit(d Diagnosis, sample Sample) Diagnosis {
	seen := map[int]bool{}
	var waiting []int
	for _, group := range d.Groups {
		for _, number := range group.Ranks {
			seen[number] = true
		}
		if group.Waits != "" {
			waiting = append(waiting, group.Ranks...)
		}
	}
	unseen := "a rank that could not be seen"
	if missing := missingNumbers(sample.WorldSize, seen); len(missing) > 0 {
		unseen = FormatRanks(missing) + ", which could not be seen"
	}
	summary := "no rank is seen to wait for another, and the fault may lie with " + unseen
	if len(waiting) > 0 {
		summary = RanksWithVerb(sortedSet(waiting), "waits", "wait") + " for other ranks, perhaps for " + unseen
	}
	return Diagnosis{Cause: Unknown, Summary: summary, Groups: d.Groups}
}

// asSuspicion turns the diagnosis of a job that works into a note, because a rank can also hang in a busy loop.
func asSuspicion(d Diagnosis) Diagnosis {
	working := Diagnosis{Cause: Unknown, Summary: notStalled, Groups: d.Groups}
	if len(d.Culprits) > 0 && d.HasWaitingRanks() {
		working.Notes = []string{"if the job makes no progress all the same, look at " + FormatRanks(d.Culprits) +
			", for which the others were waiting"}
	}
	return working
}

// hiddenRankNotes gives what the kernel shows of the ranks without a stack, and says why their stacks are missing.
func hiddenRankNotes(hidden []stacks.Process) []string {
	describeState := func(p stacks.Process) string {
		if p.Wchan == "" {
			return "in state " + p.State
		}
		return fmt.Sprintf("in state %s, in the kernel's %s", p.State, p.Wchan)
	}
	var notes []string
	for _, ranks := range firstN(groupBy(hidden, describeState), maxListed) {
		notes = append(notes, RanksWithVerb(numbersOf(ranks), "is", "are")+" "+describeState(ranks[0]))
	}
	for _, ranks := range firstN(groupBy(hidden, func(p stacks.Process) string { return p.Problem }), maxListed) {
		notes = append(notes, FormatRanks(numbersOf(ranks))+": "+ranks[0].Problem)
	}
	return notes
}

func numbersOf(ranks []stacks.Process) []int {
	var numbers []int
	for _, p := range ranks {
		numbers = append(numbers, p.Rank)
	}
	return sortedSet(numbers)
}

func withRealPIDs(p stacks.Process) stacks.Process {
	p.PID = RealPID(p.PID)
	p.Parent = RealPID(p.Parent)
	return p
}

// idleStepNotes names the idle steps among those that have been given a rank each. Such steps may be separate
// trainings, and the work of one must not hide the hang of another.
func (t training) idleStepNotes(jobID string) []string {
	idleSteps := filter(t.numberedSteps, func(step string) bool {
		return every(t.reports, func(r SlurmStepReport) bool {
			return r.Step != step || r.Work.Activity == Idle && !r.LoopAdvanced
		})
	})
	var notes []string
	for _, step := range firstN(idleSteps, maxListed) {
		const format = "Slurm's step %s shows no sign of work; stepwatch dump --job %s.%[1]s shows that step"
		notes = append(notes, fmt.Sprintf(format, step, jobID))
	}
	return notes
}

// notes says how the ranks were chosen, if the job has left any choice.
func (t training) notes(jobID string) []string {
	var notes []string
	if len(t.numberedSteps) > 1 {
		const format = "the processes have no ranks, so ranks 0-%d stand for Slurm's steps %s, in that order"
		notes = append(notes, fmt.Sprintf(format, len(t.numberedSteps)-1, strings.Join(t.numberedSteps, ", ")))
	}
	for _, step := range firstN(t.leftOut, maxListed) {
		const format = "Slurm's step %s (%s) is left out, since its processes are not among these ranks; " +
			"stepwatch dump --job %s.%[1]s shows that step"
		notes = append(notes, fmt.Sprintf(format, step.name, step.programName(), jobID))
	}
	if more := len(t.leftOut) - maxListed; more > 0 {
		notes = append(notes, fmt.Sprintf("%d more of Slurm's steps are left out; squeue --steps lists them", more))
	}
	return notes
}
