// Package diagnose turns evidence about a job into a judgement: whether the job is working or idle, why it has
// stalled or crashed, and which ranks are to blame.
//
// The package is pure. It has no clock, I/O or goroutines, and equal evidence always gives an equal judgement, so a
// judgement can be replayed from stored evidence.
//
// A stall goes through the package in three steps:
//
//  1. On each node, a WorkTracker compares each Sample with the earlier ones of the quiet period. It counts only
//     the work of the threads that the job waits for, which awaited.go finds.
//  2. Rules.JudgeLook joins the reports of all nodes (a Look), and decides whether the job is working.
//  3. On every look, JudgeLook also calls Rules.Stall. Stall classifies each rank by its stack, and tries the rules of
//     stall.go in order to find a Diagnosis.
//
// An exit goes through Rules.JudgeEnding, which finds the node that failed first, and Rules.Crash, which finds the
// rank that failed first.
//
// Rules.ExplainSaved applies the rules for stalls and for exits to the files of a job that is over (saved.go).
// Rules.JudgeUnsupervised judges a running Slurm job that was started without stepwatch (unsupervised.go), and a
// Profile says where a slow job spends its time (profile.go).
//
// Later facts can revise a diagnosis. After a collective timeout, a StallMemory restores the diagnosis from before that
// timeout. After the kill, Diagnosis.WithKernels adds what the GPUs were running. revisions.go adds faults of the
// hardware, lost nodes and silent ranks.
//
// What the package knows of particular libraries is in the tables of framerules.go, errorrules.go and patterns.go,
// which NewRules puts into a Rules value, and to which Rules.With adds the user's rules. What it knows of srun, mpirun
// and torchrun comes from package launcher. The files whose names begin with ray have the rules for jobs that run on
// Ray.
//
// Begin reading at Rules.JudgeLook in look.go, and go on to stall.go, ranks.go and threadclass.go.
package diagnose
