package joblog

import (
	"slices"
	"strings"

	"stepwatch/internal/patternset"
	"stepwatch/launcher"
)

// This file has the lines by which an error is recognised without any rule: headings, aborts, faults and reports of
// exits.

// marker is a line that gives an error its structure.
type marker int

const (
	noMarker marker = iota
	tracebackHeading
	chainLink
	threadHeading
	harmlessHeading
	fatalHeading
	spawnHeading
	abortHeading
	abortReason
	fault
	tableRank
	exitReport
	ownCause
	finished
)

// markerExpressions has the expressions for each marker. The first that matches a line wins.
var markerExpressions = []struct {
	marker      marker
	expressions []string
}{
	{ownCause, []string{`^cause    [a-z-]+: `}},
	{tracebackHeading, []string{`Traceback \(most recent call last\)`}},
	{chainLink, []string{`During handling of the above exception`, `The above exception was the direct cause`}},
	{threadHeading, []string{`^Exception in thread .*:$`}},
	{harmlessHeading, []string{
		`^Exception ignored `, `^--- Logging error ---`, `^Error in atexit\.`, `^Task exception was never retrieved`,
	}},
	{fatalHeading, []string{`^Error executing job with overrides`}}, // Hydra
	{spawnHeading, []string{`^-- Process \d+ terminated with the following error`}},
	{abortHeading, []string{`terminate called (?:after throwing|without an active)`}},
	{abortReason, []string{`what\(\): `}},
	{tableRank, []string{`^rank +: \d+ \(local_rank: \d+\)`}},
	{exitReport, launcher.ExitExpressions()},
	{finished, []string{
		`(?i)\btraining (?:is |has )?(?:completed?|finished|done)\b`, `(?i)\b(?:finished|done) training\b`,
		`(?i)(?:completed|finished) successfully\W*$`, `(?i)^done\W*$`,
	}},
	{fault, []string{
		`Fatal Python error: `,
		`Memory access fault by GPU node`, // ROCm
		`HW Exception by GPU node`,
		`aborting with error ?: HSA_STATUS_ERROR`,
		`watchdog thread terminated with exception: `, // PyTorch
		`^Check failed: `,                             // glog, as in XLA
		`Terminating process because the JAX distributed service`,
		`^Signal: (?:Segmentation fault|Bus error|Illegal instruction|Floating point)`, // Open MPI
		`Caught signal \d+ \(`,                                                         // UCX
		`\*\*\* SIG(?:SEGV|BUS|ILL|FPE) .*received`,
	}},
}

// markerSet finds the position of an expression, and markerAt has the marker for each position.
var markerSet, markerAt = func() (*patternset.Set, []marker) {
	var expressions []string
	var markers []marker
	for _, row := range markerExpressions {
		expressions = append(expressions, row.expressions...)
		markers = append(markers, slices.Repeat([]marker{row.marker}, len(row.expressions))...)
	}
	return patternset.New(expressions...), markers
}()

func markerOf(line lineInContext) marker {
	index, matches := markerSet.First(line.text)
	if !matches {
		return noMarker
	}
	found := markerAt[index]
	// An exception or a warning may quote any words.
	isOnlyQuoted := IsException(line.text) || line.level == levelWarning
	if isOnlyQuoted && (found == finished || found == fault) {
		return noMarker
	}
	return found
}

// wrapperExceptions only carry the exception of another process or thread, which is printed below them.
var wrapperExceptions = patternset.New(
	`Caught \w+ in (?:DataLoader worker|replica|pin memory thread)`,
	`RayTaskError`,
	`error raised in its creation task`,
	`Training failed due to worker errors`,
	`ProcessRaisedException`,
	`CheckpointException ranks`,
)

// vagueNCCLErrors leave their reason to an earlier warning.
var vagueNCCLErrors = patternset.New(`unhandled (?:system|cuda) error`)

// survivalWords mark a message as one that the job has outlived, whatever its level.
var survivalWords = patternset.New(
	`NCCL WARN`, `Warning: `, `(?i)^warning\b`, `(?i)\bretrying\b`, `(?i)\bwill retry\b`, `(?i)\bskipping\b`,
	`(?i)\bfalling back\b`, `(?i)\bignoring\b`, `(?i)\brecover from\b`,
)

func (a *assembler) readMarker(found marker, line lineInContext) {
	u := a.unfinishedOf(line)
	isOfTorchrun := found == tableRank || found == exitReport && strings.Contains(line.text, "(pid: ")
	if (isOfTorchrun || found == spawnHeading) && len(a.launchers) < maxRemembered {
		a.launchers[line.Source] = true
	}
	switch found {
	case tracebackHeading:
		a.beginTraceback(u, line)
	case chainLink:
		if u.last.Kind != "" && len(u.chain) < maxChainLength {
			u.chain = append(u.chain, u.last)
		}
		u.replaceable = u.last.Kind != ""
	case threadHeading:
		a.list.add(newError(Background, line.text, line))
		u.kind = Background
	case harmlessHeading:
		u.kind = survived
	case fatalHeading:
		u.kind = Fatal
	case spawnHeading:
		u.rank = firstNumber(line.text)
		u.rankIsLocal = true
	case tableRank:
		u.rank = firstNumber(line.text)
		u.rankIsLocal = false
		u.inTable = true
	case abortHeading:
		// The heading alone tells only that a process has ended. Its reason replaces it, and may come many lines
		// later, since the aborts of several ranks interleave.
		a.keepError(u)
		const start = "terminate called"
		_, rest, _ := strings.Cut(line.text, start)
		u.last = newError(Exit, start+rest, line)
		u.replaceable = true
	case abortReason:
		_, reason, _ := strings.Cut(line.text, "what(): ")
		a.begin(u, Fatal, strings.TrimSpace(reason), line)
	case fault:
		a.begin(u, Fatal, line.text, line)
	case exitReport:
		exit := newError(Exit, withoutCommand(line.text), line)
		if u.rank != launcher.NoRank && strings.HasPrefix(line.text, "exitcode") {
			exit.Rank = u.rank
			exit.RankIsLocal = false
			exit.taskSource = 0
		}
		a.list.add(exit)
	case ownCause:
		a.list.add(newError(OwnDiagnosis, strings.TrimSpace(strings.TrimPrefix(line.text, "cause")), line))
	case finished:
		a.finishedAt = line.counts
	case noMarker:
	}
}

// readRayTrainLine reports whether a line gives a structure to the exception in which Ray Train lists the errors of its
// ranks. Each of those errors is as fatal as the whole exception.
func (a *assembler) readRayTrainLine(u *unfinished, line lineInContext) bool {
	switch {
	case u.hasError() && launcher.IsRayTrainHeading(line.text):
		heading := newError(u.last.Kind, "Training failed due to worker errors", line)
		heading.RayWorker.Name = launcher.RayTrainWorker
		if !u.replaceable {
			a.keepError(u)
		}
		u.openError = openError{last: heading, replaceable: true}
		u.idleLines = 0
	case u.replaceable && u.last.RayWorker.Name == launcher.RayTrainWorker && launcher.ReportsActorDeath(line.text):
		a.begin(u, u.last.Kind, line.text, line)
	default:
		return false
	}
	return true
}

// withoutCommand shortens the report of an exit that begins with a whole command line, as a list of Python's.
func withoutCommand(report string) string {
	if end := strings.LastIndex(report, "']"); end > maxPartLength {
		return strings.TrimLeft(report[end+len("']"):], "' ")
	}
	return report
}

func firstNumber(text string) int {
	number := text[strings.IndexAny(text, "0123456789"):]
	return statedRank("rank " + number)
}
