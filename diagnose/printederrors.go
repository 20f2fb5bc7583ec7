package diagnose

import (
	"slices"
	"strings"

	"stepwatch/joblog"
	"stepwatch/launcher"
)

// This file picks, from all the errors that a job has printed, the one that has ended a rank or the job.

// withoutCaughtErrors drops the errors that a process may have outlived. They do not explain its death by a signal.
func withoutCaughtErrors(lines []ErrorLine) []ErrorLine {
	return filter(lines, func(line ErrorLine) bool {
		return line.Kind != joblog.Uncaught && line.Kind != joblog.Exception && line.Kind != joblog.KnownLine
	})
}

func linesByRank(lines []ErrorLine) map[int][]ErrorLine {
	byRank := map[int][]ErrorLine{}
	for _, line := range lines {
		byRank[line.Rank] = append(byRank[line.Rank], line)
	}
	return byRank
}

// errorOfRank returns the exception that has ended a rank, or a line without a text. A process has only one uncaught
// exception, so it has outlived every traceback but the last. An abort after the uncaught exception comes only from the
// clean-up.
func (r *Rules) errorOfRank(number int, lines []ErrorLine) ErrorLine {
	var last ErrorLine
	for _, line := range lines {
		if line.Rank != number || !line.isException() {
			continue
		}
		if rule := r.errorRuleFor(line.Text); rule.harmless || rule.fromLauncher {
			continue
		}
		isLaterTraceback := line.isFatal() && line.Location != "" && last.Location != "" && number != launcher.NoRank
		if !last.isFatal() || isLaterTraceback {
			last = line
		}
	}
	return last
}

// firstPrimaryError finds the error that has brought the job down, among those that do not follow from another.
func (r *Rules) firstPrimaryError(lines []ErrorLine) (ErrorLine, bool) {
	errorOf := map[int]ErrorLine{}
	for number, own := range linesByRank(lines) {
		errorOf[number] = r.errorOfRank(number, own)
	}
	var faults, exceptions, messages []ErrorLine
	hasManyProcesses := false
	for _, line := range lines {
		rule := r.errorRuleFor(line.Text)
		hasManyProcesses = hasManyProcesses || rule.secondary || line.Rank != launcher.NoRank
		switch {
		case rule.secondary || rule.harmless:
		case line.isException() && rule.cause == GPUFault:
			faults = append(faults, line)
		case line.isException() && (line.Rank == launcher.NoRank || line == errorOf[line.Rank]):
			exceptions = append(exceptions, line)
		case line.Kind == joblog.KnownLine || line.isFromOldEvidence() && rule.retry == retryAlways:
			messages = append(messages, line)
		}
	}

	hasRank := func(line ErrorLine) bool { return line.Rank != launcher.NoRank }
	if len(faults) > 0 { // All other errors follow from a fault of the hardware.
		return faults[max(slices.IndexFunc(faults, hasRank), 0)], true
	}
	// In a job of many processes, the first process to fail counts. A single process has outlived all its errors but
	// the last.
	if i := slices.IndexFunc(exceptions, ErrorLine.isFatal); i >= 0 && hasManyProcesses {
		return exceptions[i], true
	}
	if i := slices.IndexFunc(exceptions, hasRank); i >= 0 {
		return exceptions[i], true
	}
	if len(exceptions) > 0 {
		return lastUnlessRepeated(exceptions), true
	}
	if len(messages) > 0 {
		return r.mostSpecificMessage(messages), true
	}
	return ErrorLine{}, false
}

// lastUnlessRepeated returns the last exception. It returns an earlier exception if the last only quotes a part of the
// earlier one, or if the last has no traceback and follows a fatal error. An experiment tracker prints such a line at
// the exit.
func lastUnlessRepeated(exceptions []ErrorLine) ErrorLine {
	last := exceptions[len(exceptions)-1]
	for _, line := range exceptions {
		isPartOfLine := strings.Contains(line.Text, last.Text)
		isRepeatAfterFatal := line.isFatal() && !last.isFatal() && last.Location == ""
		if isPartOfLine || isRepeatAfterFatal {
			return line
		}
	}
	return last
}

// mostSpecificMessage returns the last message whose rule says more than that the job has crashed, or else the last
// message.
func (r *Rules) mostSpecificMessage(messages []ErrorLine) ErrorLine {
	for _, line := range slices.Backward(messages) {
		if rule := r.errorRuleFor(line.Text); rule.cause != Crash || rule.noRetryReason != "" {
			return line
		}
	}
	return messages[len(messages)-1]
}

// withPrintedError completes an exit with the error that its rank has printed.
func (r *Rules) withPrintedError(exit RankExit, linesOfRank map[int][]ErrorLine) RankExit {
	if exit.Rank == launcher.NoRank {
		return exit
	}
	own := linesOfRank[exit.Rank]
	if exit.Error != "" {
		exit.Error = r.withPrintedCause(exit.Error, slices.Concat(own, linesOfRank[launcher.NoRank]))
		return exit
	}
	if exit.Sudden || isSignal(exit.Status) {
		own = withoutCaughtErrors(own)
	}
	return exit.withError(r.errorOfRank(exit.Rank, own))
}

// withPrintedCause takes an exception as the hook has reported it, which is without its causes. If the printed form of
// that exception has a cause that a rule knows, it returns the printed form.
func (r *Rules) withPrintedCause(reported string, lines []ErrorLine) string {
	const comparedLength = 40
	start := reported[:min(len(reported), comparedLength)]
	for _, line := range slices.Backward(lines) {
		_, cause, _ := strings.Cut(line.Text, joblog.CausedBy)
		if line.isException() && strings.Contains(line.Text, start) && r.errorRuleFor(cause).isKnown() {
			return line.Text
		}
	}
	return reported
}

// withUnlabelledError completes the exit of the first rank to fail with an error whose lines name no rank, such as a
// C++ abort.
func (r *Rules) withUnlabelledError(exit RankExit, lines []ErrorLine) RankExit {
	if exit.Error != "" || exit.Status == statusKilled || exit.Status == statusTerminated {
		return exit
	}
	if exit.Sudden && exit.Status == "" || isSignal(exit.Status) {
		lines = withoutCaughtErrors(lines)
	}
	line, printed := r.firstPrimaryError(lines)
	if !printed || line.Rank != launcher.NoRank && line.Rank != exit.Rank {
		return exit
	}
	return exit.withError(line)
}

// sameErrorNotes says which other ranks have printed the error of a diagnosis, apart from the numbers in it. An error
// that all ranks have is the program's, and not the node's.
func sameErrorNotes(d Diagnosis, lines []ErrorLine) []string {
	words := joblog.HashOfWords(d.Error)
	var others []int
	for _, line := range lines {
		isOtherRank := line.Rank != launcher.NoRank && !slices.Contains(d.Culprits, line.Rank)
		if isOtherRank && line.isException() && joblog.HashOfWords(line.Text) == words {
			others = append(others, line.Rank)
		}
	}
	if len(others) == 0 || d.Error == "" {
		return nil
	}
	return []string{RanksWithVerb(sortedSet(others), "has", "have") + " printed the same error"}
}
