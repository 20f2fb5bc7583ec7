package stackdump

import (
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/joblog"
	"stepwatch/probes/stacks"
)

// This file knows the lines of py-spy, "ray stack", pystack, faulthandler, gdb's "py-bt", Python's tracebacks, and
// stepwatch's own dumps.

var (
	pySpyProcess = lazy.Compile(`^(Parent )?Process (\d+): (.*)`)
	// rayProcess captures the pid and the title from the line of ps that "ray stack" prints above each dump.
	rayProcess = lazy.Compile(`^Stack dump for \S+ +(\d+) .*?(ray::.*)?$`)
	// pySpyThread matches `Thread 4411 (idle): "MainThread"`, and captures the id and the name.
	pySpyThread = lazy.Compile(`^Thread (\d+|0x[0-9A-Fa-f]+)(?: \((?:idle|active)[^)]*\))?(?::? "(.*)")?$`)
	// ownThread matches a thread in our own stacks.txt, and captures the id, the name, the state and the wchan.
	ownThread = lazy.Compile(`^thread (\d+) "(.*)", state (\S*) ?(.*)`)

	pyStackThread      = lazy.Compile(`^Traceback for thread (\d+)`)
	faulthandlerThread = lazy.Compile(
		`^(?:(?:Current t|T)hread 0x[0-9a-f]+|Stack)(?: \[.*\])? \(most recent call first\):`)
)

func (p *parser) readPythonLine(line string, indented bool) bool {
	switch {
	case strings.HasPrefix(line, `File "`):
		return p.readFileFrame(line)
	case strings.HasPrefix(line, "(Python) "), strings.HasPrefix(line, "(C) "):
		return p.readPyStackFrame(line)
	case strings.HasSuffix(line, "):") && p.readCallsHeading(line):
		return true
	case strings.HasPrefix(line, "Thread "), strings.HasPrefix(line, "thread "):
		return p.readPySpyThread(line)
	case strings.HasPrefix(line, "Process "), strings.HasPrefix(line, "Parent "), strings.HasPrefix(line, "Stack dump"):
		return p.readPySpyProcess(line)
	case (line == "Waiting for the GIL" || strings.HasPrefix(line, "<built-in ")) && len(p.current.Threads) == 0:
		p.startThread(pyBT, stacks.Thread{}, true) // Only "py-bt" prints these, so its heading has been left out.
		return true
	case strings.HasPrefix(line, "Fatal Python error"):
		p.endDump()
		p.sawFatalSignal = true
		return true
	case strings.HasPrefix(line, "During handling of the above exception"):
		p.inCleanUp = p.endedByInterrupt
		return true
	case p.current.hasThreadOf(traceback):
		return p.readTracebackEnd(line, indented)
	}
	return p.readPySpyFrame(line, indented)
}

// readCallsHeading reads the lines that end in "(most recent call first):" or "(most recent call last):".
func (p *parser) readCallsHeading(line string) bool {
	if match := pyStackThread().FindStringSubmatch(line); match != nil {
		p.startThreadAfterMain(pyStack, stacks.Thread{ID: decimal(match[1])})
		return true
	}
	switch {
	case faulthandlerThread.Matches(line):
		p.startThreadAfterMain(faulthandler, stacks.Thread{})
		// A process that dumps its stacks again and again is known by the address of its main thread, which comes last.
		_, address, _ := strings.Cut(line, "0x")
		p.current.threadAddress, _, _ = strings.Cut(strings.Clone(address), " ")
	case line == "Traceback (most recent call first):":
		if !p.awaitsPyBT() { // "thread apply all py-bt" has begun the thread with a heading of its own.
			p.endDump()
			p.startThread(pyBT, stacks.Thread{}, true)
		}
	case strings.HasSuffix(line, "(most recent call last):"):
		p.endDump()
		p.startThread(traceback, stacks.Thread{}, true)
		p.current.followsCtrlC = strings.HasPrefix(line, "^C")
	default:
		return false
	}
	return true
}

// startThreadAfterMain is for the tools that list the main thread last. The thread after it is another process's.
func (p *parser) startThreadAfterMain(t tool, thread stacks.Thread) {
	if p.current.hasThreadOf(t) && looksLikeMainThread(*p.current.lastThread()) {
		p.endDump()
	}
	p.startThread(t, thread, false)
}

// awaitsPyBT reports whether gdb has begun a thread, and has shown no native frame of it.
func (p *parser) awaitsPyBT() bool {
	if !p.current.hasThreadOf(gdb) {
		return false
	}
	frames := p.current.lastThread().Frames
	return len(frames) == 0 || p.current.lastThread().ID != 0 && frames[0].IsPython()
}

// readFileFrame reads `File "a.py", line 3, in f`, which many tools print.
func (p *parser) readFileFrame(line string) bool {
	frame, found := joblog.ParsePythonFrame(line)
	if !found {
		return false
	}
	d := &p.current
	switch {
	case frame.InnermostFirst && !d.hasThreadOf(faulthandler):
		p.startThread(faulthandler, stacks.Thread{}, false)
	case frame.InnermostFirst, d.hasThreadOf(traceback), d.hasThreadOf(pyBT), p.awaitsPyBT():
	default:
		p.endDump()
		p.startThread(traceback, stacks.Thread{}, true)
	}
	d.addFrame(stacks.Frame{Function: frame.Function, File: frame.File, Line: frame.Line})
	return true
}

// readTracebackEnd keeps a traceback that an interrupt has ended, since that shows where the process was. Any other
// exception shows only where the process has failed.
func (p *parser) readTracebackEnd(line string, indented bool) bool {
	if !joblog.MayEndTraceback(line) || indented && !joblog.IsException(line) {
		return indented
	}
	isInterrupt := strings.HasPrefix(line, joblog.Interrupt) || p.current.followsCtrlC
	if !isInterrupt || p.inCleanUp {
		p.current = partialDump{}
	}
	p.endedByInterrupt = isInterrupt || p.inCleanUp
	p.inCleanUp = false
	p.expectsStack = false
	p.endDump()
	return true
}

// readPyStackFrame reads `(Python) File "a.py", line 3, in f` and `(C) File "a.c", line 3, in f (/lib/liba.so)`.
func (p *parser) readPyStackFrame(line string) bool {
	language, text, _ := strings.Cut(line, " ")
	parsed, found := joblog.ParsePythonFrame(text)
	if !found {
		return false
	}
	if !p.current.hasThreadOf(pyStack) {
		p.startThread(pyStack, stacks.Thread{}, false)
	}
	frame := stacks.Frame{Function: parsed.Function, File: parsed.File, Line: parsed.Line, Native: language == "(C)"}
	if frame.Native {
		if frame.Line == 0 { // The source file is unknown, so the library stands for it.
			frame.File = strings.TrimSuffix(text[strings.LastIndexByte(text, '(')+1:], ")")
		}
		frame.Function = bareFunctionName(frame.Function)
	}
	p.current.addFrame(frame)
	return true
}

func (p *parser) readPySpyProcess(line string) bool {
	if match := rayProcess().FindStringSubmatch(line); match != nil {
		p.startProcess(pySpy, decimal(match[1]), match[2])
		return true
	}
	match := pySpyProcess().FindStringSubmatch(line)
	switch {
	case match == nil:
		return false
	case match[1] != "":
		p.current.Parent = decimal(match[2])
	default:
		p.startProcess(pySpy, decimal(match[2]), match[3])
	}
	return true
}

func (p *parser) readPySpyThread(line string) bool {
	var thread stacks.Thread
	if match := ownThread().FindStringSubmatch(line); match != nil {
		thread = stacks.Thread{ID: decimal(match[1]), Name: match[2], State: match[3], Wchan: match[4]}
		p.startThread(pySpy, thread, !p.current.hasThreadOf(pySpy)) // The main thread comes first.
		return true
	}
	match := pySpyThread().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	thread = stacks.Thread{ID: decimal(match[1]), Name: match[2]}
	isNamedMain := thread.Name == "MainThread"
	if isNamedMain && p.current.hasMain || p.current.isFragment {
		p.endDump()
	}
	p.startThread(pySpy, thread, isNamedMain || thread.ID != 0 && thread.ID == p.current.PID)
	return true
}

// readPySpyFrame reads "f (a.py:3)" and "f (libc.so.6)".
func (p *parser) readPySpyFrame(line string, indented bool) bool {
	frame, found := parsePySpyFrame(line)
	hasThread := p.current.hasThreadOf(pySpy)
	// Prose can end in parentheses too, so these must hold something like a file's name. The first line of a stack that
	// has no thread line above it must be even more like a frame.
	hasFile := frame.Line > 0 || !strings.Contains(frame.File, " ") && (indented || strings.Contains(frame.File, "."))
	isUnmistakable := !strings.Contains(frame.Function, " ") &&
		(frame.Line > 0 && strings.HasSuffix(frame.File, ".py") || strings.Contains(frame.File, ".so"))
	if !found || !hasFile || !isUnmistakable && (!hasThread || p.current.isFragment && frame.Line == 0) {
		isComplete := line == "" && hasThread && looksLikeMainThread(*p.current.lastThread())
		if p.current.isFragment && (isComplete || !indented && line != "" && line != "...") {
			p.endDump()
		}
		return false
	}
	if !hasThread {
		p.startThread(pySpy, stacks.Thread{}, true)
		p.current.isFragment = p.current.PID == 0
	}
	p.current.addFrame(pySpyFrame(frame))
	return true
}

// withoutRemark removes what a person has written behind a frame, as in "f (a.py:3)  <- stuck here".
func withoutRemark(line string) string {
	for _, mark := range []string{" <-", " ←", " #", " //"} {
		before, _, _ := strings.Cut(line, mark)
		before = strings.TrimRight(before, " ")
		if strings.HasSuffix(before, ")") {
			line = before
		}
	}
	return line
}

func parsePySpyFrame(line string) (frame stacks.Frame, found bool) {
	line = withoutRemark(line)
	line, frame.Guessed = strings.CutSuffix(line, " [guessed]")
	line, found = strings.CutSuffix(line, ")")
	start := strings.LastIndex(line, " (")
	if !found || start <= 0 || strings.ContainsAny(line[start+len(" ("):], "()") {
		return stacks.Frame{}, false
	}
	frame.Function = strings.TrimRight(line[:start], " ")
	frame.File = line[start+len(" ("):]
	if colon := strings.LastIndexByte(frame.File, ':'); colon > 0 {
		if number, err := strconv.ParseUint(frame.File[colon+1:], 10, 31); err == nil {
			frame.Line = int(number)
			frame.File = frame.File[:colon]
		}
	}
	return frame, true
}

// pySpyFrame completes a frame of which py-spy has given the function, the file and the line.
func pySpyFrame(frame stacks.Frame) stacks.Frame {
	frame.Native = !joblog.IsPythonFile(frame.File)
	if frame.Native {
		frame.Function = bareFunctionName(frame.Function)
	} else { // Newer versions put the class before the name.
		frame.Function = frame.Function[strings.LastIndexByte(frame.Function, '.')+1:]
	}
	return frame
}
