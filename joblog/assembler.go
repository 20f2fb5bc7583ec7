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

// unfinished is what is known of the errors that one source is printing.
type unfinished struct {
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
	sources      map[uint64]*unfinished
	// launchers has the sources that have reported the exits of ranks below them.
	launchers map[uint64]bool
	// ncclWarning is the last of NCCL's warnings that a rule knows. It may be all that explains a later error.
	ncclWarning string
	// lastLoggedError is the last line at a logger's error level that was nothing else. It may have no text.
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
	u := a.sources[line.Source]
	switch {
	case found != noMarker && (u == nil || !u.isSourceCode(line, found)):
		a.readMarker(found, line)
	case u != nil && a.readRayTrainLine(u, line):
	case a.readFrame(line):
	case u != nil && u.inTraceback && a.readInTraceback(u, line):
	case u != nil && a.readDetail(u, line):
	default:
		a.readLoneLine(line)
	}
	if line.level >= levelWarning && len(a.lastLevel) < a.list.limit {
		a.lastLevel[line.Source] = line.level
	} else {
		delete(a.lastLevel, line.Source)
	}
	if u != nil {
		a.endIfIdle(u, line.Source)
	}
}

// unfinishedOf returns the state of a line's source, and notes that the line belongs to it.
func (a *assembler) unfinishedOf(line lineInContext) *unfinished {
	u := a.sources[line.Source]
	if u == nil {
		if len(a.sources) >= a.list.limit {
			a.endAll()
		}
		u = &unfinished{openTraceback: openTraceback{rank: launcher.NoRank}}
		a.sources[line.Source] = u
	}
	u.idleLines = 0
	return u
}

func (a *assembler) endIfIdle(u *unfinished, source uint64) {
	u.idleLines++
	if u.idleLines > maxFrameDistance || u.idleLines > maxDetailDistance && !u.inTraceback && !u.replaceable {
		a.keepError(u)
		delete(a.sources, source)
	}
}

func (a *assembler) endAll() {
	for _, u := range a.sources {
		a.keepError(u)
	}
	clear(a.sources)
}

// keepError moves the last error of a source into the list.
func (a *assembler) keepError(u *unfinished) {
	if u.hasError() {
		a.list.add(u.wholeError())
	}
	u.openError = openError{}
}

func (u *unfinished) hasError() bool { return u.last.Kind != "" && u.last.Kind != survived }

func (u *unfinished) wholeError() Error {
	e := u.last
	e.Text += u.cause
	return e
}

// errors returns all errors in the order of their lines, with those that may yet grow.
func (a *assembler) errors() []Error {
	list := errorList{limit: a.list.limit + len(a.sources), errors: maps.Clone(a.list.errors)}
	var open []Error
	for _, u := range a.sources {
		if u.hasError() {
			open = append(open, u.wholeError())
		}
	}
	slices.SortFunc(open, byLine)
	for _, e := range open {
		list.add(e)
	}
	return list.inOrder()
}

// begin makes a text the last error of a source.
func (a *assembler) begin(u *unfinished, kind Kind, text string, line lineInContext) {
	e := newError(kind, text, line)
	if u.rank != launcher.NoRank && u.inTraceback {
		e.Rank = u.rank
		e.RankIsLocal = u.rankIsLocal
		e.taskSource = 0
	}
	if u.inTraceback && u.frames > 0 {
		e.Location = shortened(u.location.String(), maxPartLength)
	}
	if u.replaceable {
		e = u.last.replacedBy(e)
	} else {
		a.keepError(u)
	}
	u.openError = openError{last: e, chain: u.chain}
	u.openTraceback = openTraceback{rank: launcher.NoRank}
	u.idleLines = 0
	if len(u.chain) > 0 { // The first cause that a rule knows says the most, and otherwise the first of all.
		cause := u.chain[max(slices.IndexFunc(u.chain, func(e Error) bool { return a.isKnownError(e.Text) }), 0)]
		if cause.Text == e.Text { // A pool of processes raises the exception of its worker again.
			u.last.Location = cause.Location
		} else {
			u.cause = CausedBy + shortened(cause.Text, maxPartLength)
		}
	}
	if u.cause == "" && a.ncclWarning != "" && vagueNCCLErrors.Matches(text) {
		u.cause = CausedBy + a.ncclWarning
	}
	u.replaceable = wrapperExceptions.Matches(text)
	u.awaitsDetail = strings.HasSuffix(text, ":") && !u.replaceable
}

// replacedBy returns the next error of a chain, with what only the earlier heading has told.
func (e Error) replacedBy(next Error) Error {
	// A heading makes a whole chain harmless, a thread's, or fatal, unless a later traceback is surer.
	hadHeading := e.Kind != Exit && e.Kind != Exception
	nextIsSurer := next.Kind == Fatal || next.Kind == Uncaught && e.Kind != Fatal
	if hadHeading && !nextIsSurer {
		next.Kind = e.Kind
	}
	if wrapperExceptions.Matches(e.Text) {
		next.RayWorker = cmp.Or(next.RayWorker, e.RayWorker)
	}
	if e.hasSureRank() && !next.hasSureRank() {
		next.Rank = e.Rank
		next.RankIsLocal = e.RankIsLocal
		next.taskSource = 0
	}
	return next
}

// readDetail reports whether a line goes on with the message of its source's last error.
func (a *assembler) readDetail(u *unfinished, line lineInContext) bool {
	if u.last.Kind == "" || u.last.Kind == Exit || u.inTraceback || u.idleLines > maxDetailDistance || line.isLogged {
		return false
	}
	if launcher.ReportsActorDeath(u.last.Text) {
		if worker, found := u.last.RayWorker.WithDetail(line.text); found {
			u.last.RayWorker = worker
			return true
		}
	}
	if line.text == "Last error:" || strings.Trim(line.text, "=-*") == "" {
		u.awaitsDetail = u.awaitsDetail || line.text == "Last error:"
		return true
	}
	isOfNCCL := strings.HasPrefix(line.text, "nccl") && IsException(line.text)
	if !isOfNCCL && (IsException(line.text) || !u.awaitsDetail && !a.isKnownError(line.text)) {
		return false
	}
	u.awaitsDetail = strings.HasSuffix(line.text, ":")
	if u.details < maxDetails {
		u.details++
		u.last.Text += " " + shortened(line.text, maxPartLength)
	}
	return true
}

// readLoneLine reads a line that belongs to no traceback and to no earlier error.
func (a *assembler) readLoneLine(line lineInContext) {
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
	if isAmidOtherText && (line.level == levelInfo || survivalWords.Matches(line.text)) {
		return
	}
	if kind == KnownLine {
		a.list.add(newError(kind, text, line))
		return
	}
	u := a.unfinishedOf(line)
	a.begin(u, cmp.Or(u.kind, kind), text, line)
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
	return strings.ToValidUTF8(secret.ForThisProcess().Slice(text, 0, length), "?")
}
