package stacks

import (
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// This file knows the lines that each tool prints. Each of its read methods reports whether it has recognised the line.

var (
	// gdbThread matches "Thread 2 (Thread 0x7f00 (LWP 4412))", and captures gdb's own number for the thread.
	gdbThread   = lazy.Compile(`^Thread (\d+)(?:\.\d+)? \((?:Thread 0x|LWP |process )`)
	gdbThreadID = lazy.Compile(`(?:LWP|process) (\d+)`)
	// gdbFrame matches "#1 0x4010 in f () at a.c:3", and captures the depth and the text from the function on.
	gdbFrame = lazy.Compile(`^#(\d+)\s+(?:0x[0-9a-fA-F]+\s+in\s+)?(\S.*)`)
	// gdbFrameOrigin matches the end of a frame, and captures a source file and a line, or else a library.
	gdbFrameOrigin = lazy.Compile(`\s(?:at\s+(\S+):(\d+)|from\s+(\S+))$`)

	pySpyProcess = lazy.Compile(`^Process (\d+): `)
	// pySpyThread matches `Thread 4411 (idle): "MainThread"`, and captures the id and the name. It also matches the
	// thread headings of our own stacks.txt.
	pySpyThread = lazy.Compile(
		`^[Tt]hread (\d+|0x[0-9A-Fa-f]+)(?: \((?:idle|active)[^)]*\)(?:: "(.*)")?$| ".*", state )`)
	// pySpyFrame matches "f (a.py:3)" and "f (libc.so.6)", and captures the function, the file and the line.
	pySpyFrame = lazy.Compile(`^(\S.*?) \(([^()]+?)(?::(\d+))?\)(?: \[guessed\])?$`)

	faulthandlerThread = lazy.Compile(
		`^(?:(?:Current t|T)hread 0x[0-9a-f]+|Stack)(?: \[.*\])? \(most recent call first\):`)
	faulthandlerFrame = lazy.Compile(`^File "(.*)", line (\d+|\?\?\?) in (.*)`)
)

func (p *dumpParser) readGDBThread(line string) bool {
	match := gdbThread().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	var thread Thread
	if id := gdbThreadID().FindStringSubmatch(line); id != nil {
		thread.ID = decimal(id[1])
	}
	isMain := match[1] == "1"
	if p.current.tool == gdb && p.current.hasMain {
		// The next process begins with a second thread 1, after gdb has counted down to 1, or after a plain "bt".
		hasCountedDown := p.current.mainIndex > 0
		followsPlainBacktrace := p.current.threads[0].ID == 0
		if isMain || hasCountedDown || followsPlainBacktrace {
			p.endDump()
		}
	}
	p.startThread(gdb, thread, isMain)
	return true
}

func (p *dumpParser) readGDBFrame(line string) bool {
	match := gdbFrame().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	// A line such as "#2 rank 1" is a heading.
	if RankIn(line) != launcher.NoRank && !strings.Contains(line, "(") {
		return false
	}
	isInnermost := match[1] == "0"
	if !p.current.hasThreadOf(gdb) || isInnermost && len(p.current.lastThread().Frames) > 0 {
		p.endDump() // A plain "bt" has no thread heading.
		p.startThread(gdb, Thread{}, true)
	}
	p.pendingGDBFrame.WriteString(match[2])
	return true
}

// continuesGDBFrame reports whether a line is the rest of a frame that gdb has spread over several lines.
func continuesGDBFrame(frame, line string, indented bool) bool {
	const maxFrameText = 1 << 16
	if frame == "" || len(frame) > maxFrameText || line == "" || gdbFrame.Matches(line) || gdbThread.Matches(line) {
		return false
	}
	isUnfinished := strings.Count(frame, "(") > strings.Count(frame, ")") ||
		strings.HasSuffix(frame, " at") || strings.HasSuffix(frame, " from")
	switch {
	case isUnfinished && (indented || RankIn(line) == launcher.NoRank):
		return true
	case !strings.Contains(frame, "(") && strings.Contains(line, "("): // The line has the frame's arguments.
		return true
	}
	// The line may be nothing but the origin, which the frame still lacks.
	return !gdbFrameOrigin.Matches(frame) && gdbFrameOrigin().FindString(" "+line) == " "+line
}

// endGDBFrame adds the pending frame, if there is one, to the current thread.
func (p *dumpParser) endGDBFrame() {
	text := p.pendingGDBFrame.String()
	if text == "" {
		return
	}
	p.pendingGDBFrame.Reset()
	frame := Frame{Native: true}
	if origin := gdbFrameOrigin().FindStringSubmatch(text); origin != nil {
		frame.File = origin[1] + origin[3] // One of the two is empty.
		frame.Line = decimal(origin[2])
		text = strings.TrimSuffix(text, origin[0])
	}
	frame.Function = bareFunctionName(text)
	p.current.addFrame(frame)
}

func (p *dumpParser) readPySpyProcess(line string) bool {
	match := pySpyProcess().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	p.endDump()
	p.current = dump{tool: pySpy, pid: decimal(match[1])}
	return true
}

func (p *dumpParser) readPySpyThread(line string) bool {
	match := pySpyThread().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	thread := Thread{ID: decimal(match[1]), Name: match[2]}
	isNamedMain := thread.Name == "MainThread"
	if isNamedMain && p.current.hasMain {
		p.endDump()
	}
	p.startThread(pySpy, thread, isNamedMain || thread.ID != 0 && thread.ID == p.current.pid)
	return true
}

func (p *dumpParser) readPySpyFrame(line string, indented bool) bool {
	match := pySpyFrame().FindStringSubmatch(line)
	if match == nil || !p.current.hasThreadOf(pySpy) {
		return false
	}
	frame := Frame{Function: match[1], File: match[2], Line: decimal(match[3])}
	// Prose can end in parentheses too, so without a line number the parentheses must hold something like a file name.
	looksLikeFile := !strings.Contains(frame.File, " ") && (indented || strings.Contains(frame.File, "."))
	if match[3] == "" && !looksLikeFile {
		return false
	}
	frame.Native = !strings.HasSuffix(frame.File, ".py") && !strings.HasPrefix(frame.File, "<")
	if frame.Native {
		frame.Function = bareFunctionName(frame.Function)
	} else { // Newer versions put the class before the name.
		frame.Function = frame.Function[strings.LastIndexByte(frame.Function, '.')+1:]
	}
	p.current.addFrame(frame)
	return true
}

func (p *dumpParser) readFaulthandlerThread(line string) bool {
	if !faulthandlerThread.Matches(line) {
		return false
	}
	if p.current.hasThreadOf(faulthandler) && looksLikeMainThread(*p.current.lastThread()) {
		p.endDump() // The main thread comes last, so this thread belongs to the next process.
	}
	p.startThread(faulthandler, Thread{}, false)
	return true
}

func (p *dumpParser) readFaulthandlerFrame(line string) bool {
	match := faulthandlerFrame().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	if !p.current.hasThreadOf(faulthandler) {
		p.startThread(faulthandler, Thread{}, false)
	}
	p.current.addFrame(Frame{Function: match[3], File: match[1], Line: decimal(match[2])})
	return true
}

// bareFunctionName reduces a function as gdb prints it to the name that a Reader would give the function. It drops the
// return type, the template arguments, and the parameters with their values.
func bareFunctionName(text string) string {
	// The parentheses and the space of an anonymous namespace are part of the name, so a placeholder hides them.
	const (
		anonymousNamespace = "(anonymous namespace)"
		placeholder        = "\x00"
	)
	var declaration []byte
	templateDepth := 0
	for _, char := range []byte(strings.ReplaceAll(text, anonymousNamespace, placeholder)) {
		if templateDepth == 0 && (char == '(' || char == '[') {
			break
		}
		switch {
		case char == '<':
			templateDepth++
		case char == '>' && templateDepth > 0:
			templateDepth--
		case templateDepth == 0:
			declaration = append(declaration, char)
		}
	}
	words := strings.Fields(string(declaration))
	if len(words) == 0 {
		return ""
	}
	name := words[len(words)-1]
	_, err := strconv.ParseUint(name, 0, 64)
	isAddress := err == nil
	if isAddress || name == "??" {
		return ""
	}
	return demangledName(strings.ReplaceAll(name, placeholder, anonymousNamespace))
}
