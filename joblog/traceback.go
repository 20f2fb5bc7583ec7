package joblog

import (
	"cmp"
	"strings"

	"stepwatch/launcher"
)

// This file follows a Python traceback from its heading to its exception.

// openTraceback is what the lines so far have told of the next exception of a source.
type openTraceback struct {
	// kind is what a heading has said of the exception, or is empty.
	kind Kind
	// rank is the rank that a heading has named, or launcher.NoRank. inTable means that the heading is a row of
	// torchrun's table of failures.
	rank        int
	rankIsLocal bool
	inTable     bool

	// inTraceback means that an exception is expected. frames counts the frames so far, and indent is their heading's.
	inTraceback bool
	frames      int
	indent      int
	// levelAbove is the level of the line above the traceback, or of its own lines.
	levelAbove level
	// beginsProgram means that the first frame is a program's outermost.
	beginsProgram bool
	// hasUnknownPrefix means that some text, which ParseLine has not recognised, stands before the frames.
	hasUnknownPrefix bool
	// location is the innermost frame of the user's code, or failing that the innermost frame.
	location        PythonFrame
	locationIsUsers bool
}

func (a *assembler) beginTraceback(s *sourceState, line lineInContext) {
	if strings.HasPrefix(line.text, "traceback :") { // torchrun's table quotes the traceback of a rank.
		s.kind = Fatal
	} else if s.inTable {
		s.rank = launcher.NoRank
	}
	if s.mayBeInterleaved && len(s.chain) == 0 { // The earlier traceback has ended after all.
		a.keepError(s)
	}
	s.inTraceback = true
	s.frames = 0
	s.indent = line.indent
	s.location = PythonFrame{}
	s.locationIsUsers = false
	switch {
	case s.kind != "":
	case strings.HasPrefix(line.text, "^C"): // Whatever exception this traceback has, an interrupt ends its chain.
		a.list.add(newError(Fatal, Interrupt, line))
		s.kind = harmless
	case line.level == levelWarning:
		s.kind = harmless
	case line.Numbering == launcher.GlobalRank && !line.isLogged && strings.Contains(line.Whole, "]: Traceback"):
		// PyTorch adds this prefix in its hook for uncaught exceptions. "torchrun --role rank" puts the same prefix
		// before every line, but with no space after it.
		s.kind = Fatal
	}
	s.levelAbove = cmp.Or(line.level, a.lastLevel[line.Source])
}

// kindOfException judges whether the exception at the end of a traceback was caught, if no heading has said so.
func (s *sourceState) kindOfException(line lineInContext) Kind {
	// Scripts try their optional imports in the outermost frame, before any step, and may print the failure.
	mayBeOptional := isFailedImport(line.text) && line.counts.steps == 0
	switch {
	case s.kind != "":
		return s.kind
	case s.levelAbove == levelWarning && !s.beginsProgram: // The traceback is a part of that warning.
		return harmless
	case s.levelAbove == noLevel && s.beginsProgram && !mayBeOptional:
		return Uncaught
	}
	return Exception
}

// readFrame reports whether a line is a frame of Python. An excerpt may begin with one, below a heading that is lost.
func (a *assembler) readFrame(line lineInContext) bool {
	start := strings.Index(line.text, `File "`)
	if start < 0 {
		return false
	}
	frame, found := ParsePythonFrame(line.text[start:])
	if !found {
		return false
	}
	s := a.stateOf(line)
	isUsers := !IsLibraryFile(frame.File)
	if frame.InnermostFirst { // faulthandler prints the stack after the error.
		if isUsers && s.last.Kind == Fatal && s.last.Location == "" {
			s.last.Location = shortened(frame.String(), maxPartLength)
		}
		return true
	}
	if !s.inTraceback {
		s.inTraceback = true
		s.frames = 0
		s.indent = max(line.indent-2, 0)
		s.levelAbove = noLevel
	}
	if s.frames == 0 {
		s.beginsProgram = frame.beginsProgram()
	}
	s.frames++
	s.hasUnknownPrefix = start > 0
	if isUsers || !s.locationIsUsers {
		s.location = frame
		s.locationIsUsers = isUsers
	}
	return true
}

// readInTraceback reports whether a line belongs to the traceback that its source is printing.
func (a *assembler) readInTraceback(s *sourceState, line lineInContext) bool {
	text := line.text
	isCode := line.indent > s.indent+1 || strings.HasPrefix(text, "│")
	if isCode && !IsException(text) {
		s.idleLines = 0
		return true
	}
	if s.hasUnknownPrefix && !MayEndTraceback(text) {
		text = exceptionWithin(text)
		if text == "" {
			return true
		}
	}
	// Any name may be that of a class if it comes right after the frames. It may as well begin a line of another
	// process, as "Epoch: 3" does, so it counts only until the traceback is seen to go on.
	name := leadingName(text)
	mayBeInterleaved := !MayEndTraceback(text)
	if mayBeInterleaved && (name == "" || !isUpper(name[0]) || s.frames == 0 || s.idleLines > 1) {
		return false
	}
	a.begin(s, s.kindOfException(line), text, line)
	s.mayBeInterleaved = mayBeInterleaved
	s.replaceable = s.replaceable || mayBeInterleaved
	return true
}

// isSourceCode reports whether a line that looks like a marker is only the source code below a frame.
func (s *sourceState) isSourceCode(line lineInContext, found marker) bool {
	return s.inTraceback && s.frames > 0 && line.indent > s.indent+2 && found != tracebackHeading && found != exitReport
}
