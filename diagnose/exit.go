package diagnose

import (
	"cmp"
	"slices"
	"syscall"
	"time"

	"stepwatch/probes"
)

// ExitEvidence holds what one node knows about the exit of its command.
type ExitEvidence struct {
	// Sample has the ranks' exits, the error lines, the world size, and any fault or OOM kill.
	Sample Sample `json:"evidence"`
	// Code is the command's exit code as a shell would show it, which is 128+N after a death by signal N.
	Code int `json:"code"`
	// CodeOnly means that the node has not examined the command's processes. Code is then taken as a plain number,
	// and never for a signal.
	CodeOnly bool `json:"code_only,omitempty"`
	// OutputClosed means that stepwatch's own output is a pipe whose reader has gone.
	OutputClosed bool `json:"output_closed,omitempty"`
	// GroupKill is set if the command has died of a signal that the job sent to its own process group.
	GroupKill *GroupKill `json:"group_kill,omitempty"`
	// CommandRank is set if a launcher above stepwatch has given the command a rank.
	CommandRank *CommandRank `json:"command_rank,omitempty"`
	// FinalFailures is set only if Code is 0.
	FinalFailures *FinalFailures `json:"final_failures,omitempty"`
	// ImageLacksShell means that a container has not started, because stepwatch had put a shell before its command.
	ImageLacksShell bool `json:"image_lacks_shell,omitempty"`
}

// GroupKill holds what a node saw of a job before the job ran "kill 0".
type GroupKill struct {
	// LastCommand is the pid of the last command that the sender of the signal was seen to run, or 0.
	LastCommand int `json:"last_command,omitempty"`
	// EndedBefore lists the processes that were gone before the signal was sent. Only the last command and the ranks
	// are considered.
	EndedBefore []ProcessExit `json:"ended_before,omitempty"`
}

// ProcessExit is the end of a process that is not stepwatch's child.
type ProcessExit struct {
	PID int `json:"pid"`
	// CodeKnown means that the kernel has told the exit code, as Linux does from 6.15 on.
	CodeKnown bool `json:"code_known,omitempty"`
	// Code is as in ExitEvidence.
	Code int `json:"code,omitempty"`
}

// CommandRank is the rank that a launcher above stepwatch has given to the command, as in "srun stepwatch python".
type CommandRank struct {
	Rank      int `json:"rank"`
	WorldSize int `json:"world_size,omitempty"`
	// PID is the id of the command's own process, and ExitedAt the time of that process's exit.
	PID      int       `json:"pid,omitempty"`
	ExitedAt time.Time `json:"exited_at,omitzero"`
}

// ExitJudgement is what the rules conclude from an exit.
type ExitJudgement struct {
	// Diagnosis explains the exit, in case it was a crash.
	Diagnosis Diagnosis
	// EndedFromOutside means that someone else has ended the job, or has stopped reading its output.
	EndedFromOutside bool
	// FailureHidden means that a rank has failed, even if the command has exited with 0.
	FailureHidden bool
	// Kernels has the GPU kernels that the ranks of all nodes were running when stepwatch killed them.
	Kernels []RankKernels
	// RevisesStall means that Diagnosis is that of the stall for which the job was killed, as Kernels have changed it.
	RevisesStall bool
}

// ExitWithoutProcesses returns the evidence of a node that knows only its exit code, because its command never
// started or because gathering the rest has failed.
func ExitWithoutProcesses(code int, fault probes.Fault) ExitEvidence {
	return ExitEvidence{Sample: Sample{Fault: fault}, Code: code, CodeOnly: true}
}

// JudgeExit explains the exit of one node's command.
func (r *Rules) JudgeExit(exit ExitEvidence) ExitJudgement {
	if exit.ImageLacksShell {
		diagnosis := ExplainLaunchFailure("the image has no /bin/sh, which stepwatch needs to load its Python hook")
		diagnosis.Notes = []string{"a restart runs the container without the hook; --no-inject does so from the start"}
		diagnosis.Transient = true
		return ExitJudgement{Diagnosis: diagnosis, FailureHidden: true}
	}
	if diagnosis, found := r.explainHiddenFailure(exit); found {
		return ExitJudgement{Diagnosis: diagnosis, FailureHidden: true, EndedFromOutside: exit.endedFromOutside()}
	}
	return ExitJudgement{
		Diagnosis:        r.Crash(exit.WithCommandAsRank(), exit.status()),
		EndedFromOutside: exit.endedFromOutside() || launcherWasSignalled(exit.Sample.Errors),
	}
}

// judgeByCode explains an exit without reading the ranks' errors.
func (e ExitEvidence) judgeByCode() ExitJudgement {
	summary := "the job ended with " + e.status()
	return ExitJudgement{
		Diagnosis:        Diagnosis{Cause: Crash, Summary: summary, Culprits: []int{}, Groups: []Group{}},
		EndedFromOutside: e.endedFromOutside(),
	}
}

// WithCommandAsRank returns e.Sample. If the command is itself one rank of a larger job, the command's exit is
// entered there as the exit of that rank. Entering the exit a second time changes nothing.
func (e ExitEvidence) WithCommandAsRank() Sample {
	sample := e.Sample
	command := e.CommandRank
	if command == nil || command.WorldSize <= 1 {
		return sample
	}
	launchedOwnRanks := sample.WorldSize > command.WorldSize || len(sample.RankExits) > 1
	if launchedOwnRanks {
		return sample
	}
	exit := RankExit{Rank: command.Rank, PID: command.PID, Time: command.ExitedAt}
	if len(sample.RankExits) == 1 {
		exit = sample.RankExits[0]
	}
	exit.Status = e.status()
	sample.RankExits = []RankExit{exit}
	sample.WorldSize = command.WorldSize
	return sample
}

// status describes the exit, as in "exit code 3" or "SIGSEGV".
func (e ExitEvidence) status() string {
	if e.CodeOnly {
		return DescribeExit(e.Code, 0)
	}
	return cmp.Or(e.failureBeforeGroupKill(), DescribeExit(e.Code, signalOfExitCode(e.Code)))
}

// endedFromOutside reports whether the job has ended for a reason that a restart must respect.
func (e ExitEvidence) endedFromOutside() bool {
	switch {
	case e.CodeOnly:
		return false
	case e.OutputClosed:
		return true
	case e.GroupKill != nil:
		return e.failureBeforeGroupKill() == ""
	}
	return endsJobOnPurpose(signalOfExitCode(e.Code))
}

// failureBeforeGroupKill describes how a job had failed before it killed its own process group. It returns "" if
// there was no such kill, or if nothing shows a failure.
//
// A wrapper script with "trap 'kill 0' EXIT" dies of TERM after a success and after a crash alike, so the script's
// status says nothing. Such a job may have finished, so it is restarted only on evidence of a failure.
func (e ExitEvidence) failureBeforeGroupKill() string {
	if e.GroupKill == nil {
		return ""
	}
	lastCommand, _ := e.GroupKill.exitOf(e.GroupKill.LastCommand)
	if failure := lastCommand.failure(); failure != "" {
		return failure
	}
	// The last command may be only the tee of a pipeline, so the ranks count too.
	for _, rank := range e.Sample.RankExits {
		exit, endedBefore := e.GroupKill.exitOf(rank.PID)
		if failure := exit.failure(); failure != "" {
			return failure
		}
		// os._exit(0) also looks like a sudden death, so Sudden counts only if the last command's code is unknown.
		looksFailed := rank.Error != "" || rank.Sudden && !lastCommand.CodeKnown
		if endedBefore && !exit.CodeKnown && looksFailed {
			return "a failure"
		}
	}
	return ""
}

// exitOf returns the exit of a process, if the process ended before the group was killed.
func (k *GroupKill) exitOf(pid int) (exit ProcessExit, endedBefore bool) {
	i := slices.IndexFunc(k.EndedBefore, func(exit ProcessExit) bool { return exit.PID == pid })
	if i < 0 {
		return ProcessExit{}, false
	}
	return k.EndedBefore[i], true
}

// failure describes the exit if the exit is known to be a failure, and returns "" otherwise.
func (p ProcessExit) failure() string {
	signal := signalOfExitCode(p.Code)
	if !p.CodeKnown || p.Code == 0 || endsJobOnPurpose(signal) {
		return ""
	}
	return DescribeExit(p.Code, signal)
}

// signalOfExitCode returns the signal that an exit code stands for, or 0. A wrapper script passes on the signal that
// killed its child in this way.
func signalOfExitCode(code int) syscall.Signal {
	if code > 128 && code < 128+32 {
		return syscall.Signal(code - 128)
	}
	return 0
}

// endsJobOnPurpose reports whether a death by this signal means that someone has ended the job, or has stopped reading
// its output.
func endsJobOnPurpose(signal syscall.Signal) bool {
	switch signal {
	case syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGPIPE:
		return true
	default:
		return false
	}
}

// ExplainLaunchFailure explains an attempt whose command could not be started.
func ExplainLaunchFailure(problem string) Diagnosis {
	return Diagnosis{Cause: Crash, Summary: problem, Error: problem, Culprits: []int{}, Groups: []Group{}}
}
