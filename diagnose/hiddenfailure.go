package diagnose

// This file finds the failure of a training whose command has exited with 0, as "torchrun ... | tee log" does.

import (
	"cmp"
	"slices"
)

// FinalFailures holds the failures after which a job has done no more training. A script that retries by itself, and
// then succeeds, has none.
type FinalFailures struct {
	// RankExits lists the ranks whose hook has reported an uncaught exception, the earliest first.
	RankExits []RankExit `json:"rank_exits,omitempty"`
	// Errors are the errors that the job has printed.
	Errors []ErrorLine `json:"error_lines,omitempty"`
	// LacksHook means that a printed traceback is all that an exception would leave behind.
	LacksHook bool `json:"lacks_hook,omitempty"`
}

// explainHiddenFailure explains the exit of a command that has exited with 0, if a rank has failed all the same.
func (r *Rules) explainHiddenFailure(exit ExitEvidence) (d Diagnosis, found bool) {
	if exit.Code != 0 {
		return d, false
	}
	final := cmp.Or(exit.FinalFailures, &FinalFailures{})
	sample := exit.Sample
	isUncaughtException := func(line ErrorLine) bool { return line.isFatal() && line.Location != "" }
	isFailure := func(report RankExit) bool { return report.Status != statusSuccess }
	switch {
	case len(final.RankExits) > 0:
		sample.RankExits = final.RankExits
	case slices.ContainsFunc(exitsReportedByLauncher(final.Errors), isFailure):
		sample.Errors = final.Errors
	case final.LacksHook && slices.ContainsFunc(final.Errors, isUncaughtException):
		sample.Errors = final.Errors
	case sample.OOMKill != "" && slices.ContainsFunc(sample.RankExits, func(rank RankExit) bool { return rank.Sudden }):
		// Without the kernel's report of the kill, such a death looks like a call of os._exit(0).
	default:
		return d, false
	}
	d = r.Crash(sample, "")
	wasEndedOnPurpose := launcherWasSignalled(sample.Errors) || d.Error == "" && len(d.Culprits) == 0
	return d, !wasEndedOnPurpose
}

// lastLauncherRunFailed reports whether the agents that have ended last, which one srun or mpirun had started, include
// one whose command has failed.
func (e Ending) lastLauncherRunFailed() bool {
	agents := filter(e.Nodes, func(node NodeEnding) bool { return !node.LauncherOnly })
	if len(agents) == 0 {
		return false
	}
	last := slices.MaxFunc(agents, func(a, b NodeEnding) int { return asStored(a.ExitedAt).Compare(b.ExitedAt) })
	return slices.ContainsFunc(agents, func(node NodeEnding) bool {
		return node.Failed && node.LauncherStep == last.LauncherStep
	})
}
