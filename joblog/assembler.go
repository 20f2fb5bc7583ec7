package joblog

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/secret"
	"stepwatch/launcher"
)

// This file joins the lines of one error. The lines of many processes are interleaved, so each source has its own
// unfinished error.

const (
	// maxErrorLength bounds the text of an error, and maxPartLength that of each detail or cause that is added to it.
	maxErrorLength = 700
	maxPartLength  = 300
	// maxDetails bounds the further lines that are added to an error, and maxChainLength the exceptions of a chain.
	maxDetails     = 3
	maxChainLength = 8
	// maxDetailDistance is how many lines of its source may follow an error before a detail no longer belongs to it.
	maxDetailDistance = 6
	// maxFrameDistance is how many lines of its source may follow the last frame of a traceback that has yet to end.
	maxFrameDistance = 40
)

// sourceState is what is known of the errors that one source is printing.
type sourceState struct {
	openError
	openTraceback
	// idleLines counts the source's lines since the last that belonged to an error.
	idleLines int
}

// openError is the last error of a source, which further lines may add to or replace.
type openError struct {
	// last has no Kind if there is no such error.
	last Error
	// details counts the lines that have been added. awaitsDetail means that the message goes on in the next line, as
	// it does after NCCL's "Last error:".
	details      int
	awaitsDetail bool
	// replaceable means that the error only introduces the next one. chain has its causes, the oldest first.
	replaceable bool
	chain       []Error
	// mayBeInterleaved means that the error may be only a line of another process in the middle of a traceback.
	mayBeInterleaved bool
	// cause ends the text of the error once that error is complete. It quotes one exception of the chain.
	cause string
}

// assembler turns lines into errors.
type assembler struct {
	isKnownError func(text string) bool
	list         errorList
	sources      map[uint64]*sourceState
	// launchers has the sources that have reported the exit of a rank, and so are launchers themselves.
	launchers map[uint64]bool
	// ncclWarning is the last of NCCL's warnings that a rule knows. It may be all that explains a later error.
	ncclWarning string
	// lastLoggedError is the last line at a logger's error level that is neither an exception nor a known error. Its
	// text is empty if there was no such line.
	lastLoggedError lineInContext
	// finishedAt has the counts at the last line that says that the training is complete.
	finishedAt readCounts
	// lastLevel has the level of each source's last line, if that line was a logger's warning or error.
	lastLevel map[uint64]level
}

// lineInContext is a line with all that the assembler needs to know of it.
type lineInContext struct {
	Line
	// text is the message without the spaces around it, and indent counts those before it.
	text   string
	indent int
	time   time.Time
	counts readCounts
}

func (a *assembler) read(line lineInContext) {
	found := markerOf(line)
	s := a.sources[line.Source]
	switch {
	case found != noMarker && (s == nil || !s.isSourceCode(line, found)):
		a.readMarker(found, line)
	case s != nil && a.readRayTrainLine(s, line):
	case a.readFrame(line):
	case s != nil && s.inTraceback && a.readInTraceback(s, line):
	case s != nil && a.readDetail(s, line):
	default:
		a.readStandaloneLine(line)
	}
	if line.level >= levelWarning && len(a.lastLevel) < a.list.limit {
		a.lastLevel[line.Source] = line.level
	} else {
		delete(a.lastLevel, line.Source)
	}
	if s != nil {
		a.endIfIdle(s, line.Source)
	}
}

// stateOf returns the state of a line's source, and notes that the line belongs to it.
func (a *assembler) stateOf(line lineInContext) *sourceState {
	s := a.sources[line.Source]
	if s == nil {
		if len(a.sources) >= a.list.limit {
			a.endAll()
		}
		s = &sourceState{openTraceback: openTraceback{rank: launcher.NoRank}}
		a.sources[line.Source] = s
	}
	s.idleLines = 0
	return s
}

func (a *assembler) endIfIdle(s *sourceState, source uint64) {
	s.idleLines++
	if s.idleLines > maxFrameDistance || s.idleLines > maxDetailDistance && !s.inTraceback && !s.replaceable {
		a.keepError(s)
		delete(a.sources, source)
	}
}

func (a *assembler) endAll() {
	for _, s := range a.sources {
		a.keepError(s)
	}
	clear(a.sources)
}

// keepError moves the last error of a source into the list.
func (a *assembler) keepError(s *sourceState) {
	if s.hasError() {
		a.list.add(s.wholeError())
	}
	s.openError = openError{}
}

func (s *sourceState) hasError() bool { return s.last.Kind != "" && s.last.Kind != harmless }

func (s *sourceState) wholeError() Error {
	e := s.last
	e.Text += s.cause
	return e
}

// errors returns all errors in the order of their lines, including those to which further lines may be added.
func (a *assembler) errors() []Error {
	list := errorList{limit: a.list.limit + len(a.sources), errors: maps.Clone(a.list.errors)}
	var open []Error
	for _, s := range a.sources {
		if s.hasError() {
			open = append(open, s.wholeError())
		}
	}
	slices.SortFunc(open, byLine)
	for _, e := range open {
		list.add(e)
	}
	return list.inOrder()
}

// begin makes a text the last error of a source.
func (a *assembler) begin(s *sourceState, kind Kind, text string, line lineInContext) {
	e := newError(kind, text, line)
	if s.rank != launcher.NoRank && s.inTraceback {
		e.Rank = s.rank
		e.RankIsLocal = s.rankIsLocal
		e.taskSource = 0
	}
	if s.inTraceback && s.frames > 0 {
		e.Location = shortened(s.location.String(), maxPartLength)
	}
	if s.replaceable {
		e = s.last.replacedBy(e)
	} else {
		a.keepError(s)
	}
	s.openError = openError{last: e, chain: s.chain}
	s.openTraceback = openTraceback{rank: launcher.NoRank}
	s.idleLines = 0
	if len(s.chain) > 0 { // Quote the first cause that a rule knows, or else the oldest cause.
		cause := s.chain[max(slices.IndexFunc(s.chain, func(e Error) bool { return a.isKnownError(e.Text) }), 0)]
		if cause.Text == e.Text { // A pool of processes raises the exception of its worker again.
			s.last.Location = cause.Location
		} else {
			s.cause = CausedBy + shortened(cause.Text, maxPartLength)
		}
	}
	if s.cause == "" && a.ncclWarning != "" && vagueNCCLErrors.Matches(text) {
		s.cause = CausedBy + a.ncclWarning
	}
	s.replaceable = wrapperExceptions.Matches(text)
	s.awaitsDetail = strings.HasSuffix(text, ":") && !s.replaceable
}

// replacedBy returns the next error of a chain, completed with the kind, the worker and the rank that only the earlier
// error has.
func (e Error) replacedBy(next Error) Error {
	// A heading gives its kind to the whole chain, unless a later traceback shows more reliably that the process has
	// ended.
	hadHeading := e.Kind != Exit && e.Kind != Exception
	nextIsMoreReliable := next.Kind == Fatal || next.Kind == Uncaught && e.Kind != Fatal
	if hadHeading && !nextIsMoreReliable {
		next.Kind = e.Kind
	}
	if wrapperExceptions.Matches(e.Text) {
		next.RayWorker = cmp.Or(next.RayWorker, e.RayWorker)
	}
	if e.hasReliableRank() && !next.hasReliableRank() {
		next.Rank = e.Rank
		next.RankIsLocal = e.RankIsLocal
		next.taskSource = 0
	}
	return next
}

// readDetail reports whether a line goes on with the message of its source's last error.
func (a *assembler) readDetail(s *sourceState, line lineInContext) bool {
	if s.last.Kind == "" || s.last.Kind == Exit || s.inTraceback || s.idleLines > maxDetailDistance || line.isLogged {
		return false
	}
	if launcher.ReportsActorDeath(s.last.Text) {
		if worker, found := s.last.RayWorker.WithDetail(line.text); found {
			s.last.RayWorker = worker
			return true
		}
	}
	if line.text == "Last error:" || strings.Trim(line.text, "=-*") == "" {
		s.awaitsDetail = s.awaitsDetail || line.text == "Last error:"
		return true
	}
	isNCCLError := strings.HasPrefix(line.text, "nccl") && IsException(line.text)
	if !isNCCLError && (IsException(line.text) || !s.awaitsDetail && !a.isKnownError(line.text)) {
		return false
	}
	s.awaitsDetail = strings.HasSuffix(line.text, ":")
	if s.details < maxDetails {
		s.details++
		s.last.Text += " " + shortened(line.text, maxPartLength)
	}
	return true
}

// readStandaloneLine reads a line that belongs to no traceback and to no earlier error.
func (a *assembler) readStandaloneLine(line lineInContext) {
	// The port of NCCL's status service is often taken, and that does no harm.
	if _, warning, found := strings.Cut(line.text, "NCCL WARN "); found && !strings.Contains(warning, "bind") {
		if a.isKnownError(line.text) {
			a.ncclWarning = shortened("NCCL WARN "+warning, maxPartLength)
		}
	}
	if line.level == levelWarning {
		return
	}
	kind := Exception
	text := line.text
	if !IsException(text) {
		text = exceptionWithin(text)
	}
	if text == "" && a.isKnownError(line.text) {
		kind = KnownLine
		text = line.text
	}
	if text == "" {
		if line.level == levelError {
			a.lastLoggedError = line
		}
		return
	}
	isAmidOtherText := kind == KnownLine || len(text) < len(line.text)
	if isAmidOtherText && (line.level == levelInfo || harmlessMessages.Matches(line.text)) {
		return
	}
	if kind == KnownLine {
		a.list.add(newError(kind, text, line))
		return
	}
	s := a.stateOf(line)
	a.begin(s, cmp.Or(s.kind, kind), text, line)
}

func newError(kind Kind, text string, line lineInContext) Error {
	e := Error{
		Kind:        kind,
		Rank:        line.Rank,
		RankIsLocal: line.Numbering == launcher.LocalRank,
		Text:        shortened(text, maxErrorLength),
		RayWorker:   launcher.ParseRayTaskError(text),
		Time:        line.time,
		counts:      line.counts,
	}
	if rank := rankInWatchdogMessage(text); rank != launcher.NoRank && line.Numbering != launcher.GlobalRank {
		e.Rank = rank
		e.RankIsLocal = false
	} else if line.Numbering == launcher.TaskNumber {
		e.taskSource = line.Source
	}
	return e
}

// rankInWatchdogMessage reads "[Rank 3]" or "[PG ID 0 PG GUID 0(default_pg) Rank 3]". It returns launcher.NoRank for
// the message of any other process group, since that counts the ranks within the group.
func rankInWatchdogMessage(text string) int {
	if _, group, found := strings.Cut(text, "[PG "); found {
		group, _, _ = strings.Cut(strings.TrimPrefix(group, "ID "), "]")
		if !hasAnyPrefix(group, "0 ", "0(") {
			return launcher.NoRank
		}
		return statedRank(group)
	}
	if start := strings.Index(text, "[Rank "); start >= 0 {
		return statedRank(text[start:])
	}
	return launcher.NoRank
}

// shortened cuts a text down to a length, and leaves no part of a secret at its end.
func shortened(text string, length int) string {
	return strings.ToValidUTF8(secret.Cut(text, length), "?")
}
