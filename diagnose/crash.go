package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepwatch/launcher"
)

// Crash explains why a job has exited with an error. status is a result of DescribeExit, or empty if that is unknown.
func (r *Rules) Crash(sample Sample, status string) Diagnosis {
	d := Diagnosis{Cause: Crash, Culprits: []int{}, Summary: "the job failed"}
	beforeError := " with "
	if status != "" {
		d.Summary = "the job ended with " + status
		beforeError = ": "
	}
	// killedFromOutside means that the first process to fail may have been killed, for example by the kernel.
	killedFromOutside := status == statusKilled
	lines := sample.Errors
	if isSignal(status) {
		lines = withoutCaughtErrors(lines)
	}

	first, found := r.firstToBlame(sample, lines)
	switch {
	case !found:
	case first.Rank == launcher.NoRank:
		rule := r.errorRuleFor(first.Error)
		d.Cause = rule.cause
		if worker := first.rayWorker; worker.PID != 0 {
			d.Summary = describeRayWorker(worker.PID, worker.Name) + " failed"
			beforeError = " with "
		}
		d.Summary += beforeError + first.Error
		d.setError(first.Error, rule)
	case first.Error != "":
		d = r.explainRankExit(first)
		d.Cause = r.errorRuleFor(first.Error).cause
	case isSingleProcess(sample):
		d.Culprits = []int{first.Rank}
		d.FailedAt = asStored(first.Time)
	default:
		d = r.explainRankExit(first)
	}
	killedFromOutside = killedFromOutside || found && first.mayHaveBeenKilled()
	if sample.CoreDumpArmed {
		d = r.withOriginalKernelError(d, sample.Errors)
	}
	d.Summary += first.describeOrigin()
	if sample.OOMKill != "" && killedFromOutside {
		d.Cause = OOM
		d.Summary += "; " + sample.OOMKill
	}
	d.Notes = append(d.Notes, sameErrorNotes(d, lines)...)
	d.Groups = []Group{}
	d.TimedOut = r.timeoutReports(sample)
	errorMayBeTransient := d.NoRetryReason == "" && r.errorRuleFor(d.Error).retry != retryAfterAStep
	d.Transient = sample.Fault.Found() || d.Cause == OOM || errorMayBeTransient
	return d
}

// withOriginalKernelError undoes a side effect of CUDA's core dump. While the dump is armed, CUDA reports every fault
// in a kernel as an unspecified launch failure. A failed assertion can still be recognised by the line that the kernel
// prints.
func (r *Rules) withOriginalKernelError(d Diagnosis, lines []ErrorLine) Diagnosis {
	if !strings.Contains(d.Error, "unspecified launch failure") {
		return d
	}
	i := slices.IndexFunc(lines, func(line ErrorLine) bool { return r.patterns.kernelAssertion.Matches(line.Text) })
	if i < 0 {
		d.Notes = append(d.Notes, "stepwatch has enabled CUDA's core dump, so CUDA reports every fault in a kernel "+
			"as an unspecified launch failure; run with --no-kernel-dump to see the original error")
		return d
	}
	d.Summary += "; a kernel's assertion had failed: " + lines[i].Text
	d.setError(d.Error, r.errorRuleFor("device-side assert triggered"))
	return d
}

// launcherWasSignalled reports whether the launcher says, in any of these lines, that it was told to end.
func launcherWasSignalled(lines []ErrorLine) bool {
	return slices.ContainsFunc(lines, func(line ErrorLine) bool { return launcher.ReportsOwnSignal(line.Text) })
}

// isSingleProcess reports whether the job was one process, for which "rank 0 died" would say nothing.
func isSingleProcess(sample Sample) bool {
	return len(sample.RankExits) == 1 && sample.WorldSize <= 1 && len(exitsReportedByLauncher(sample.Errors)) == 0
}

// firstToBlame finds the rank that has brought a job down, by the best evidence that there is. If the error is known
// and its rank is not, the result has the rank launcher.NoRank.
func (r *Rules) firstToBlame(sample Sample, lines []ErrorLine) (RankExit, bool) {
	exits := sample.RankExits
	if failure, found := r.failureOfRayWorker(exits, lines); found {
		return failure, true
	}
	first, failed := r.firstFailure(exits, lines)
	line, printed := r.firstPrimaryError(lines)
	// The one process that stepwatch has seen may only have passed on the errors of ranks that it has started
	// elsewhere.
	onlyRelayedErrors := printed && first.Error == "" && isSingleProcess(sample) && !isSignal(first.Status)
	switch {
	case failed && !onlyRelayedErrors:
		return first, true
	case printed && line.Rank != launcher.NoRank:
		return RankExit{Rank: line.Rank}.withError(line), true
	case len(exits) > 1 && exits[0].Error == "" && r.isSecondary(exits[1].Error):
		return r.withUnlabelledError(exits[0], lines), true // The first rank exited, but the others still needed it.
	}
	return RankExit{Rank: launcher.NoRank}.withError(line), printed
}

// firstFailure finds the first rank that failed by itself. The ranks that then lost their connections, and those that
// the launcher then killed, ended after that rank.
func (r *Rules) firstFailure(exits []RankExit, lines []ErrorLine) (RankExit, bool) {
	reported := exitsReportedByLauncher(lines)
	linesOfRank := linesByRank(lines)
	var secondary []RankExit
	for _, exit := range exits {
		if i := slices.IndexFunc(reported, exit.isReportedBy); i >= 0 {
			exit.Status = cmp.Or(exit.Status, reported[i].Status)
		}
		exit = r.withPrintedError(exit, linesOfRank)
		if r.isSecondary(exit.Error) {
			secondary = append(secondary, exit)
		} else if exit.isFailureOfKnownRank() {
			return r.withUnlabelledError(exit, lines), true
		}
	}

	// A launcher reports the first exit that it has noticed, which may be a victim's.
	line, printed := r.firstPrimaryError(lines)
	for _, report := range reported {
		report = r.withPrintedError(report, linesOfRank)
		isSecondary := r.isSecondary(report.Error) ||
			slices.ContainsFunc(secondary, func(exit RankExit) bool { return exit.isReportedBy(report) })
		endedByLauncher := report.Status == statusTerminated && len(reported) > 1
		switch {
		case isSecondary || endedByLauncher || !report.isFailureOfKnownRank():
		case printed && line.Rank != launcher.NoRank && line.isException() && !report.diedWithoutWarning():
			return RankExit{Rank: line.Rank}.withError(line), true
		default:
			return r.withUnlabelledError(report, lines), true
		}
	}
	return RankExit{}, false
}

// isSecondary reports whether an error only follows from the failure of another process.
func (r *Rules) isSecondary(message string) bool {
	return message != "" && r.errorRuleFor(message).secondary
}

// explainRankExit blames a rank for its exit.
func (r *Rules) explainRankExit(exit RankExit) Diagnosis {
	d := Diagnosis{Cause: RankDied, Culprits: []int{exit.Rank}, FailedAt: asStored(exit.Time)}
	switch {
	case exit.Error != "":
		d.Summary = fmt.Sprintf("rank %d failed with %s", exit.Rank, exit.Error)
		if exit.rankIsLocal {
			d.Summary = "local " + d.Summary
		}
		rule := r.errorRuleFor(exit.Error)
		d.setError(exit.Error, rule)
		if rule.cause == OOM || rule.cause == GPUFault {
			d.Cause = rule.cause
		}
	case exit.Status != "" && exit.Status != statusSuccess:
		d.Summary = fmt.Sprintf("rank %d died with %s", exit.Rank, exit.Status)
	case exit.Sudden && exit.Status == "":
		d.Summary = fmt.Sprintf("rank %d died", exit.Rank)
	default:
		d.Summary = fmt.Sprintf("rank %d has exited", exit.Rank)
	}
	return d
}

// setError records the first error of a failure, and what the error's rule says about a restart.
func (d *Diagnosis) setError(message string, rule errorRule) {
	d.Error = message
	d.NoRetryReason = rule.noRetryReason
	d.NeedsExplaining = rule.noRetryReason != "" && !rule.isTypo
	d.RetryOnce = rule.retry == retryOnce
	d.ServiceOutage = rule.retry == retryLater
}
