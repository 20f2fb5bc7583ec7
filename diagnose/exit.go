package diagnose

import "stepwatch/probes"

// ExitEvidence holds what one node knows about the exit of its command.
type ExitEvidence struct {
	// Evidence has the ranks' exits, the error lines, the world size, and any fault or OOM kill.
	Evidence Evidence `json:"evidence"`
	// Status describes the exit, as in "exit code 3" or "SIGSEGV".
	Status string `json:"status"`
	// EndedFromOutside means that someone else has ended the job, or has stopped reading its output.
	EndedFromOutside bool `json:"ended_from_outside,omitempty"`
}

// ExitJudgement is what the rules make of an exit.
type ExitJudgement struct {
	// Diagnosis explains the exit, in case it was a crash.
	Diagnosis Diagnosis
	// EndedFromOutside means that someone else has ended the job, or has stopped reading its output.
	EndedFromOutside bool
}

// ExitWithoutProcesses returns the evidence of a node that knows only its exit code, because its command never
// started or because gathering the rest has failed.
func ExitWithoutProcesses(code int, fault probes.Fault) ExitEvidence {
	return ExitEvidence{Evidence: Evidence{Fault: fault}, Status: DescribeExit(code, 0)}
}

// JudgeExit explains the exit of one node's command.
func (r *Rules) JudgeExit(exit ExitEvidence) ExitJudgement {
	return ExitJudgement{
		Diagnosis:        r.Crash(exit.Evidence, exit.Status),
		EndedFromOutside: exit.EndedFromOutside || r.LauncherWasSignalled(exit.Evidence.Errors),
	}
}

// judgeByCode explains an exit without reading the ranks' errors.
func (e ExitEvidence) judgeByCode() ExitJudgement {
	diagnosis := Diagnosis{Cause: Crash, Summary: "the job ended with " + e.Status, Culprits: []int{}, Groups: []Group{}}
	return ExitJudgement{Diagnosis: diagnosis, EndedFromOutside: e.EndedFromOutside}
}
