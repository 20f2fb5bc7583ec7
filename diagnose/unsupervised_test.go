package diagnose

import (
	"slices"
	"strings"
	"testing"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// stepOn returns the idle report of a training with four ranks, whose ranks on a node begin at firstRank.
func stepOn(node, step string, firstRank int, mainStacks ...string) SlurmStepReport {
	sample := job(mainStacks...).withSizes(4, 0)
	for i := range sample.Processes {
		sample.Processes[i].Rank += firstRank
	}
	return SlurmStepReport{Node: node, Step: step, Sample: sample, Work: Work{Activity: Idle}, UsesFramework: true}
}

func (r SlurmStepReport) with(change func(*SlurmStepReport)) SlurmStepReport {
	change(&r)
	return r
}

func (r SlurmStepReport) withProcesses(change func(*stacks.Process)) SlurmStepReport {
	r.Sample.Processes = slices.Clone(r.Sample.Processes)
	for i := range r.Sample.Processes {
		change(&r.Sample.Processes[i])
	}
	return r
}

func TestJudgeUnsupervised(t *testing.T) {
	waiting := stepOn("a", "0", 0, allreduce, allreduce)
	stuck := stepOn("b", "0", 2, allreduce, asleep)
	const blamesRank3 = "rank-stuck [3] on b: rank 3 never joined"
	const blamesNobody = "unknown []: ranks 0-1 wait for other ranks, perhaps for ranks 2-3, which could not be seen"
	const isWorking = "unknown []: nothing shows that the job is stalled"

	works := func(r *SlurmStepReport) { r.Work = Work{Activity: Working, Reason: "computes"} }
	single := func(r *SlurmStepReport) { r.Sample.WorldSize = 1 }
	withoutFramework := func(r *SlurmStepReport) { r.UsesFramework = false }
	denied := func(p *stacks.Process) {
		p.Threads = []stacks.Thread{{State: p.State}}
		p.Wchan = "futex_wait"
		p.Problem = "the kernel forbids reading it"
	}
	monitor := stepOn("a", "1", 0, asleep, asleep, asleep, asleep).with(works).
		with(withoutFramework).with(func(r *SlurmStepReport) { r.Tasks = []int{0, 1, 2, 3} }).
		withProcesses(func(p *stacks.Process) { p.Name = "nvidia-smi" })
	tasks := waiting.with(func(r *SlurmStepReport) { r.Tasks = []int{0, 1} })

	for _, c := range []struct {
		name      string
		reports   []SlurmStepReport
		isPartial bool
		activity  Activity
		diagnosis string
		// notes are parts of the notes. Without any, there must be no note.
		notes []string
	}{{
		name:    "a busy monitor in another step hides no hang",
		reports: []SlurmStepReport{monitor, waiting, stuck}, activity: Idle, diagnosis: blamesRank3,
	}, {
		name: "a program of MPI's comes before a monitor in Python",
		reports: []SlurmStepReport{
			stepOn("a", "0", 0, asleep).with(single).with(withoutFramework),
			stepOn("b", "1", 0, allreduce, asleep).with(withoutFramework).
				with(func(r *SlurmStepReport) { r.Sample.WorldSize = 0 }).
				withProcesses(func(p *stacks.Process) { p.Name = "solver" }),
		},
		activity: Idle, diagnosis: "rank-stuck [1] on b", notes: []string{"step 0 (python) is left out"},
	}, {
		name:     "one step for each node is one training",
		reports:  []SlurmStepReport{waiting, stuck.with(func(r *SlurmStepReport) { r.Step = "1" })},
		activity: Idle, diagnosis: blamesRank3,
	}, {
		name:     "a second training is left out",
		reports:  []SlurmStepReport{stepOn("a", "10", 0, barrier, barrier).with(works), waiting, stuck},
		activity: Idle, diagnosis: blamesRank3, notes: []string{"step 10 (python) is left out", "--job 5.10 "},
	}, {
		name: "steps without rank numbers are numbered",
		reports: []SlurmStepReport{
			stepOn("b", "10", 0, asleep).with(single), stepOn("a", "9", 0, allreduce).with(single),
		},
		activity: Idle, diagnosis: "rank-stuck [1] on b", notes: []string{"ranks 0-1 stand for Slurm's steps 9, 10"},
	}, {
		name: "a training that works does not hide another that hangs",
		reports: []SlurmStepReport{
			stepOn("a", "0", 0, asleep).with(single).with(works), stepOn("a", "1", 0, asleep).with(single),
		},
		activity: Working, diagnosis: "unknown []: " + notStalled,
		notes: []string{"step 1 shows no sign of work", "--job 5.1 "},
	}, {
		name:    "a node that does not answer is not blamed",
		reports: []SlurmStepReport{tasks}, isPartial: true, activity: Idle, diagnosis: blamesNobody,
	}, {
		name:    "a culprit that is seen is named without the other nodes",
		reports: []SlurmStepReport{stuck}, isPartial: true, activity: Idle, diagnosis: blamesRank3,
	}, {
		name:    "a rank that is not found is not known to have died",
		reports: []SlurmStepReport{waiting}, activity: Idle, diagnosis: blamesNobody,
	}, {
		name:    "a task that Slurm does not list has exited",
		reports: []SlurmStepReport{tasks}, activity: Idle, diagnosis: "rank-died [2]",
	}, {
		name:     "ranks without stacks are not blamed, and their spinning is no work",
		reports:  []SlurmStepReport{waiting, stuck.withProcesses(denied).with(works)},
		activity: ActivityUnknown, diagnosis: blamesNobody,
		notes: []string{"ranks 2-3 are in state S, in the kernel's futex_wait", "ranks 2-3: the kernel forbids"},
	}, {
		name:     "no stack at all",
		reports:  []SlurmStepReport{waiting.withProcesses(denied), stuck.withProcesses(denied)},
		activity: ActivityUnknown, diagnosis: "unknown []: no rank's stack could be read",
		notes: []string{"ranks 0-3: the kernel forbids"},
	}, {
		name: "a stopped rank needs no stack to be blamed",
		reports: []SlurmStepReport{
			waiting, stepOn("b", "0", 3, asleep).withProcesses(func(p *stacks.Process) { p.State = "T" }).
				withProcesses(denied),
		},
		activity: Idle, diagnosis: "rank-stuck [3] on b", notes: []string{"the kernel forbids"},
	}, {
		name:    "a rank that works may still be in an endless loop",
		reports: []SlurmStepReport{waiting, stuck.with(works)}, activity: Working, diagnosis: isWorking,
		notes: []string{"all the same, look at rank 3"},
	}, {
		name:     "a training loop that advances clears everyone",
		reports:  []SlurmStepReport{waiting, stuck.with(func(r *SlurmStepReport) { r.LoopAdvanced = true })},
		activity: Working, diagnosis: isWorking,
	}, {
		name:     "no ranks",
		reports:  []SlurmStepReport{waiting.withProcesses(func(p *stacks.Process) { p.Rank = launcher.NoRank })},
		activity: Idle, diagnosis: "unknown []: no rank was found",
	}, {
		name: "no processes", diagnosis: "unknown []: no process of the job was found",
	}} {
		t.Run(c.name, func(t *testing.T) {
			got := NewRules().JudgeUnsupervised(UnsupervisedJob{ID: "5", Reports: c.reports, IsPartial: c.isPartial})
			text := describe(got.Diagnosis)
			if got.Work.Activity != c.activity || !strings.HasPrefix(text, c.diagnosis) {
				t.Errorf("the job is %s, with %q", got.Work.Activity, text)
			}
			notes := strings.Join(got.Diagnosis.Notes, "\n")
			isPresent := func(part string) bool { return strings.Contains(notes, part) }
			if !every(c.notes, isPresent) || len(c.notes) == 0 && notes != "" {
				t.Errorf("the notes are:\n%s", notes)
			}
		})
	}
}
