package joblog

import (
	"slices"
	"strings"

	"stepwatch/internal/patternset"
	"stepwatch/launcher"
)

// This file has the lines by which an error is recognised without any rule: headings, aborts, faults and reports of
// exits.

// marker is a kind of line that begins, continues or ends an error.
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
	faultReport
	torchrunTableRank
	exitReport
	ownDiagnosisLine
	trainingFinished
)

// markerExpressions has the expressions for each marker. The first that matches a line wins.
var markerExpressions = []struct {
	marker      marker
	expressions []string
}{
	{ownDiagnosisLine, []string{`^cause    [a-z-]+: `}},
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
	{torchrunTableRank, []string{`^rank +: \d+ \(local_rank: \d+\)`}},
	{exitReport, launcher.ExitExpressions()},
	{trainingFinished, []string{
		`(?i)\btraining (?:is |has )?(?:completed?|finished|done)\b`, `(?i)\b(?:finished|done) training\b`,
		`(?i)(?:completed|finished) successfully\W*$`, `(?i)^done\W*$`,
	}},
	{faultReport, []string{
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
	if isOnlyQuoted && (found == trainingFinished || found == faultReport) {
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

// vagueNCCLErrors matches the errors whose reason stands only in an earlier warning.
var vagueNCCLErrors = patternset.New(`unhandled (?:system|cuda) error`)

// harmlessMessages matches the messages after which a job goes on, whatever their level.
var harmlessMessages = patternset.New(
	`NCCL WARN`, `Warning: `, `(?i)^warning\b`, `(?i)\bretrying\b`, `(?i)\bwill retry\b`, `(?i)\bskipping\b`,
	`(?i)\bfalling back\b`, `(?i)\bignoring\b`, `(?i)\brecover from\b`,
)

func (a *assembler) readMarker(found marker, line lineInContext) {
	s := a.stateOf(line)
	isTorchrunReport := found == torchrunTableRank || found == exitReport && strings.Contains(line.text, "(pid: ")
	if (isTorchrunReport || found == spawnHeading) && len(a.launchers) < maxRemembered {
		a.launchers[line.Source] = true
	}
	switch found {
	case tracebackHeading:
		a.beginTraceback(s, line)
	case chainLink:
		if s.last.Kind != "" && len(s.chain) < maxChainLength {
			s.chain = append(s.chain, s.last)
		}
		s.replaceable = s.last.Kind != ""
	case threadHeading:
		a.list.add(newError(Background, line.text, line))
		s.kind = Background
	case harmlessHeading:
		s.kind = harmless
	case fatalHeading:
		s.kind = Fatal
	case spawnHeading:
		s.rank = firstNumber(line.text)
		s.rankIsLocal = true
	case torchrunTableRank:
		s.rank = firstNumber(line.text)
		s.rankIsLocal = false
		s.inTable = true
	case abortHeading:
		// The heading alone tells only that a process has ended. Its reason replaces it, and may come many lines
		// later, since the aborts of several ranks interleave.
		a.keepError(s)
		const start = "terminate called"
		_, rest, _ := strings.Cut(line.text, start)
		s.last = newError(Exit, start+rest, line)
		s.replaceable = true
	case abortReason:
		_, reason, _ := strings.Cut(line.text, "what(): ")
		a.begin(s, Fatal, strings.TrimSpace(reason), line)
	case faultReport:
		a.begin(s, Fatal, line.text, line)
	case exitReport:
		exit := newError(Exit, withoutCommand(line.text), line)
		if s.rank != launcher.NoRank && strings.HasPrefix(line.text, "exitcode") {
			exit.Rank = s.rank
			exit.RankIsLocal = false
			exit.taskSource = 0
		}
		a.list.add(exit)
	case ownDiagnosisLine:
		a.list.add(newError(OwnDiagnosis, strings.TrimSpace(strings.TrimPrefix(line.text, "cause")), line))
	case trainingFinished:
		a.finishedAt = line.counts
	case noMarker:
	}
}

// readRayTrainLine reports whether a line begins a part of the exception in which Ray Train lists the errors of its
// ranks. Each of those errors is as fatal as the whole exception.
func (a *assembler) readRayTrainLine(s *sourceState, line lineInContext) bool {
	switch {
	case s.hasError() && launcher.IsRayTrainHeading(line.text):
		heading := newError(s.last.Kind, "Training failed due to worker errors", line)
		heading.RayWorker.Name = launcher.RayTrainWorker
		if !s.replaceable {
			a.keepError(s)
		}
		s.openError = openError{last: heading, replaceable: true}
		s.idleLines = 0
	case s.replaceable && s.last.RayWorker.Name == launcher.RayTrainWorker && launcher.ReportsActorDeath(line.text):
		a.begin(s, s.last.Kind, line.text, line)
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
