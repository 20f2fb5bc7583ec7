package launcher

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
)

// This file reads what launchers, schedulers and shells print when processes end.

// ExitExpressions returns regular expressions for the lines that tell of the end of a process, and not of its reason.
func ExitExpressions() []string {
	return []string{
		`exitcode *: -?\d+\)? (?:local_rank: \d+ )?\(pid: `, // torchrun
		`process rank \d+ with PID \d+ on node`,             // Open MPI
		`detected that one or more processes exited with non-zero status`,
		`BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES`, // MPICH
		`srun: error: \S+ tasks? \d`,
		`exits with return code = -?\d+`,                        // DeepSpeed
		`process \d+ terminated with (?:signal SIG|exit code )`, // torch.multiprocessing.spawn
		`Child process with PID \d+ terminated with code`,       // Lightning
		`died with <Signals\.`,                                  // Python's subprocess, as under accelerate
		`: line \d+: +\d+ (?:Killed|Aborted|Segmentation fault|Bus error|Illegal instruction)`,
		`\(core dumped\)`,
		`^Killed$`,
		`Fatal Python error: Aborted`,
		oomKillExpression,
		cancelExpression,
		nodeFailureExpression,
	}
}

const (
	oomKillExpression = `Detected \d+ oom[-_]kill event`
	cancelExpression  = `\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+?` +
		`(?: DUE (?:TO|to) ([^*,]*?))?(?:,.*)? \*\*\*`
	nodeFailureExpression = `error: Node failure on (\S+)`
)

var (
	oomKillLine     = lazy.Compile(oomKillExpression)
	cancelLine      = lazy.Compile(cancelExpression)
	nodeFailureLine = lazy.Compile(nodeFailureExpression)
	taskExitLine    = lazy.Compile(`srun: error: \S+ tasks? ([\d,-]+): (.*)`)
)

// ReportsOOMKill reports whether Slurm says, in this line, that a process was killed for lack of memory.
func ReportsOOMKill(line string) bool {
	return oomKillLine.Matches(line) || taskExitLine.Matches(line) && strings.HasSuffix(line, "Out Of Memory")
}

// ParseCancel reads the line with which Slurm ends a job or a step. reason is, for example, "time limit". It is empty
// after scancel, and when Slurm ends a step because one of its tasks has failed.
func ParseCancel(line string) (reason string, found bool) {
	match := cancelLine().FindStringSubmatch(line)
	if match == nil {
		return "", false
	}
	return strings.ToLower(match[1]), true
}

// ParseNodeFailure reads a line in which Slurm says that a node has failed. node is empty if the line names none.
func ParseNodeFailure(line string) (node string, found bool) {
	if match := nodeFailureLine().FindStringSubmatch(line); match != nil {
		return match[1], true
	}
	reason, _ := ParseCancel(line)
	return "", reason == "node failure"
}

// ParseTaskExit reads a line in which srun tells how some tasks have ended, as in "Segmentation fault". task is NoRank
// if the line is about several tasks.
func ParseTaskExit(line string) (task int, status string, found bool) {
	match := taskExitLine().FindStringSubmatch(line)
	if match == nil {
		return NoRank, "", false
	}
	return numberOrNone(match[1]), match[2], true
}

// ReportedExit is what a launcher has printed about the exit of a rank.
type ReportedExit struct {
	// Rank is NoRank if the line names none. torchrun gives the local rank, which is right on one node only.
	Rank int
	// PID is 0 from Open MPI 4.
	PID int
	// Code is the exit code. It counts only if Signal is 0 and UnnamedSignal is false.
	Code   int
	Signal int
	// UnnamedSignal means that the rank died of a signal, and that the line does not say which.
	UnnamedSignal bool
}

// ParseExit reads a line of output in which a launcher tells how a rank has exited.
func ParseExit(line string) (exit ReportedExit, found bool) {
	for _, candidate := range launchers {
		if candidate.parseExit == nil {
			continue
		}
		if exit, found := candidate.parseExit(line); found {
			return exit, true
		}
	}
	return ReportedExit{}, false
}

// ReportsOwnSignal reports whether a launcher says, in this line of output, that it was told to end.
func ReportsOwnSignal(line string) bool {
	return slices.ContainsFunc(launchers, func(candidate launcher) bool {
		return candidate.reportsOwnSignal != nil && candidate.reportsOwnSignal(line)
	})
}

// numberOrNone reads a number that a pattern has matched. It returns -1, which is NoRank, for a group that is empty.
func numberOrNone(text string) int {
	number, err := strconv.Atoi(text)
	if err != nil {
		return -1
	}
	return number
}
