package stackdump

import (
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file knows the lines of gdb and the debuggers that are based on it, of eu-stack, and of PyTorch's C++
// exceptions.

var (
	// gdbThread matches "Thread 2 (Thread 0x7f00 (LWP 4412))", and captures gdb's own number for the thread.
	gdbThread   = lazy.Compile(`^Thread (\d+)(?:\.\d+)? \((?:Thread 0x|LWP |process )`)
	gdbSwitch   = lazy.Compile(`^\[Switching to thread (\d+)`)
	gdbThreadID = lazy.Compile(`(?:LWP|process) (\d+)`)
	// gdbBacktrace matches a prompt at which the user asks for stacks.
	gdbBacktrace = lazy.Compile(`^\(\S*gdb\) *(?:bt|backtrace|where|py-bt|thread apply|t a a)`)
	// gdbPythonFrame matches a frame of "py-bt-full", and captures the file, the line and the function.
	gdbPythonFrame = lazy.Compile(`^Frame 0x[0-9a-f]+, for file (.*?), line (\d+), in (\S+)`)

	euStackProcess = lazy.Compile(`^PID (\d+) - (?:process|core)`)
	euStackThread  = lazy.Compile(`^TID (\d+):$`)
)

// readNativeLine takes a line without any prefix, and the same line with its logger's prefix.
func (p *parser) readNativeLine(line, text string) bool {
	switch {
	case strings.HasPrefix(line, "#"):
		return p.readNumberedFrame(line)
	case strings.HasPrefix(line, "frame #"):
		return p.readCppFrame(line)
	case strings.HasPrefix(line, "Thread "):
		return p.readGDBThread(line)
	case strings.HasPrefix(text, "[Switching"):
		return p.readGDBSwitch(text)
	case strings.HasPrefix(line, "("):
		return p.readGDBPrompt(line)
	case strings.HasPrefix(line, "PID "), strings.HasPrefix(line, "TID "):
		return p.readEUStackHeading(line)
	}
	return false
}

func (p *parser) readGDBThread(line string) bool {
	match := gdbThread().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	isMain := match[1] == "1"
	if p.current.tool == gdb && p.current.hasMain {
		// The next process begins with a second thread 1, after gdb has counted down to 1, or after a plain "bt".
		hasCountedDown := p.current.mainIndex > 0
		followsPlainBacktrace := p.current.Threads[0].ID == 0
		if isMain || hasCountedDown || followsPlainBacktrace {
			p.endDump()
		}
	}
	p.startThread(gdb, gdbThreadIn(line), isMain)
	return true
}

// readGDBSwitch reads the answer to the command "thread 2", after which "bt" shows another thread of the same process.
func (p *parser) readGDBSwitch(line string) bool {
	match := gdbSwitch().FindStringSubmatch(line)
	if match == nil {
		return false
	}
	p.startThread(gdb, gdbThreadIn(line), match[1] == "1")
	return true
}

// gdbThreadIn returns the thread of which a line speaks. Its ID is 0 unless the line has the kernel's id for it.
func gdbThreadIn(line string) stacks.Thread {
	var thread stacks.Thread
	if id := gdbThreadID().FindStringSubmatch(line); id != nil {
		thread.ID = decimal(id[1])
	}
	return thread
}

// readGDBPrompt forgets the single frame that gdb shows whenever it stops a process or switches to a thread, since the
// backtrace that follows has that frame again.
func (p *parser) readGDBPrompt(line string) bool {
	if !gdbBacktrace.Matches(line) {
		return false
	}
	if d := &p.current; d.hasThreadOf(gdb) && len(d.lastThread().Frames) == 1 {
		d.lastThread().Frames = nil
		d.frames--
	}
	return true
}

func (p *parser) readEUStackHeading(line string) bool {
	if match := euStackProcess().FindStringSubmatch(line); match != nil {
		p.startProcess(euStack, decimal(match[1]), "")
		return true
	}
	match := euStackThread().FindStringSubmatch(line)
	if match != nil {
		id := decimal(match[1])
		p.startThread(euStack, stacks.Thread{ID: id}, id == p.current.PID)
	}
	return match != nil
}

// cutFrameNumber takes "#1  0x4010 in f ()" apart into "1" and "0x4010 in f ()".
func cutFrameNumber(line string) (number, rest string, found bool) {
	text, hasSign := strings.CutPrefix(line, "#")
	rest = strings.TrimLeft(text, "0123456789")
	number = text[:len(text)-len(rest)]
	found = hasSign && number != "" && (strings.HasPrefix(rest, " ") || strings.HasPrefix(rest, "\t"))
	return number, strings.TrimSpace(rest), found
}

func isNumberedFrame(line string) bool {
	_, _, found := cutFrameNumber(line)
	return found
}

// readNumberedFrame reads gdb's "#1 0x4010 in f () at a.c:3", and eu-stack's "#1 0x4010 f - libc.so.6".
func (p *parser) readNumberedFrame(line string) bool {
	number, text, found := cutFrameNumber(line)
	// A line such as "#2 rank 1" is a heading.
	if !found || !strings.Contains(line, "(") && !strings.HasPrefix(text, "0x") && RankIn(line) != launcher.NoRank {
		return false
	}
	t := gdb
	if strings.HasPrefix(text, "0x") {
		_, afterAddress, _ := strings.Cut(text, " ")
		var isGDB bool
		text, isGDB = strings.CutPrefix(strings.TrimSpace(afterAddress), "in ")
		if !isGDB && !p.current.hasThreadOf(gdb) {
			t = euStack
		}
	} else if !strings.Contains(text, "(") && !strings.Contains(text, "::") && !p.current.hasThreadOf(gdb) {
		return false // Other programs number their lines too, as docker does.
	}
	if !p.current.hasThreadOf(t) || number == "0" && len(p.current.lastThread().Frames) > 0 {
		p.endDump() // A plain "bt" has no thread heading.
		p.startThread(t, stacks.Thread{}, true)
	}
	if t == gdb {
		p.pendingGDBFrame.WriteString(text)
		return true
	}
	function, library, _ := strings.Cut(" "+text, " - ")
	p.current.addFrame(stacks.Frame{Function: bareFunctionName(function), File: library, Native: true})
	return true
}

// continuesGDBFrame reports whether a line is the rest of a frame that gdb has spread over several lines.
func continuesGDBFrame(frame, line string, indented bool) bool {
	const maxFrameText = 1 << 16
	if frame == "" || len(frame) > maxFrameText || line == "" || isNumberedFrame(line) || gdbThread.Matches(line) {
		return false
	}
	isUnfinished := strings.Count(frame, "(") > strings.Count(frame, ")") ||
		strings.HasSuffix(frame, " at") || strings.HasSuffix(frame, " from")
	switch {
	case gdbBacktrace.Matches(line):
		return false
	case isUnfinished && (indented || RankIn(line) == launcher.NoRank):
		return true
	case !strings.Contains(frame, "(") && strings.Contains(line, "("): // The line has the frame's arguments.
		return true
	}
	// The line may be nothing but the origin, which the frame still lacks.
	_, frameOrigin := cutGDBOrigin(frame)
	beforeOrigin, _ := cutGDBOrigin(" " + line)
	return frameOrigin.File == "" && beforeOrigin == ""
}

// cutGDBOrigin removes " at a.c:3" or " from libc.so.6" from the end of a frame, and returns that file and line.
func cutGDBOrigin(text string) (rest string, origin stacks.Frame) {
	lastSpace := strings.LastIndexAny(text, " \t")
	before := strings.TrimRight(text[:lastSpace+1], " \t")
	lastWord := text[lastSpace+1:]
	if rest, isLibrary := strings.CutSuffix(before, " from"); isLibrary {
		return rest, stacks.Frame{File: lastWord}
	}
	colon := strings.LastIndexByte(lastWord, ':')
	if rest, isSource := strings.CutSuffix(before, " at"); isSource && colon > 0 {
		return rest, stacks.Frame{File: lastWord[:colon], Line: decimal(lastWord[colon+1:])}
	}
	return text, stacks.Frame{}
}

// endGDBFrame adds the pending frame, if there is one, to the current thread.
func (p *parser) endGDBFrame() {
	text := p.pendingGDBFrame.String()
	if text == "" {
		return
	}
	p.pendingGDBFrame.Reset()
	if match := gdbPythonFrame().FindStringSubmatch(text); match != nil {
		p.current.addFrame(stacks.Frame{Function: match[3], File: match[1], Line: decimal(match[2])})
		return
	}
	text, frame := cutGDBOrigin(text)
	frame.Native = true
	frame.Function = bareFunctionName(text)
	p.current.addFrame(frame)
}

// readCppFrame reads "frame #3: f(int) + 0x42 (0x7f00 in /lib/libc10.so)", and lldb's
// "frame #3: 0x7f00 libc10.so`f(int) + 66".
func (p *parser) readCppFrame(line string) bool {
	number, text, found := strings.Cut(strings.TrimPrefix(line, "frame #"), ": ")
	if !found {
		return false
	}
	if !p.current.hasThreadOf(cppTrace) || number == "0" {
		p.endDump()
		p.startThread(cppTrace, stacks.Thread{}, true)
	}
	function, origin, _ := strings.Cut(text, " + 0x")
	_, library, _ := strings.Cut(origin, " in ")
	if module, call, isLLDB := strings.Cut(text, "`"); isLLDB {
		library = module[strings.LastIndexByte(module, ' ')+1:]
		function, _, _ = strings.Cut(call, " + ")
	}
	frame := stacks.Frame{Function: bareFunctionName(function), File: strings.TrimSuffix(library, ")"), Native: true}
	p.current.addFrame(frame)
	return true
}

// bareFunctionName reduces a function as gdb prints it to the name that stepwatch itself would give the function. It
// drops the return type, the template arguments, and the parameters with their values.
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
	name, _, _ := strings.Cut(words[len(words)-1], "@") // The symbol's version may follow.
	_, err := strconv.ParseUint(name, 0, 64)
	isAddress := err == nil
	if isAddress || name == "??" {
		return ""
	}
	return stacks.DemangledName(strings.ReplaceAll(name, placeholder, anonymousNamespace))
}
