package stackdump

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"unique"

	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// tool is a program that prints stacks.
type tool int

const (
	noTool tool = iota
	gdb
	euStack
	// pySpy also stands for stepwatch, whose frames have the same form.
	pySpy
	pyStack
	faulthandler
	// pyBT is gdb's command "py-bt", on a single thread.
	pyBT
	traceback
	// cppTrace is the list of frames in an exception of PyTorch's C++ code.
	cppTrace
)

// listsOutermostFirst reports whether the tool prints the innermost frame last.
func (t tool) listsOutermostFirst() bool { return t == pyStack || t == traceback }

// parser reads the lines that have one prefix. Each of its read methods reports whether it has recognised the line.
type parser struct {
	found *dumpList
	// ranks are those that the prefix or the last heading has named. It holds launcher.NoRank if none has. It is empty
	// below the heading of a process that is to be left out.
	ranks         []int
	hasPrefixRank bool
	// expectsStack means that the last heading has had nothing below it so far.
	expectsStack bool
	// last is the last dump that this parser has found, or nil.
	last *Dump
	// sawFatalSignal means that the process has reported a fatal signal, so the next stacks were printed as it died.
	sawFatalSignal bool
	// endedByInterrupt means that the last chain of tracebacks has had an interrupt. inCleanUp means that the next
	// traceback goes on with that chain, and so shows only how the interrupt was handled.
	endedByInterrupt bool
	inCleanUp        bool

	current partialDump
	// pendingGDBFrame is the text of a frame that may go on in the next line.
	pendingGDBFrame strings.Builder
}

// partialDump is the output so far of one run of one tool on one process.
type partialDump struct {
	Dump
	tool tool
	// hasMain means that the tool has marked the main thread, which is Threads[mainIndex].
	hasMain   bool
	mainIndex int
	// frames counts the frames of all threads.
	frames int
	// followsCtrlC means that the terminal has echoed a Ctrl-C just before this traceback.
	followsCtrlC bool
}

func (d *partialDump) lastThread() *stacks.Thread { return &d.Threads[len(d.Threads)-1] }

// hasThreadOf reports whether the dump is by a tool, and has a thread to which frames can be added.
func (d *partialDump) hasThreadOf(t tool) bool { return d.tool == t && len(d.Threads) > 0 }

func (d *partialDump) addFrame(frame stacks.Frame) {
	thread := d.lastThread()
	if len(thread.Frames) >= stacks.MaxFrames || d.frames >= maxFramesKept {
		return
	}
	// All ranks have the same few names, and a name that is cut from a line would keep the whole line in memory.
	frame.Function = unique.Make(frame.Function).Value()
	frame.File = unique.Make(frame.File).Value()
	thread.Frames = append(thread.Frames, frame)
	d.frames++
}

// threadsWithMainFirst guesses the main thread if the tool has marked none.
func (d *partialDump) threadsWithMainFirst() []stacks.Thread {
	main := d.mainIndex
	if !d.hasMain {
		main = slices.IndexFunc(d.Threads, looksLikeMainThread)
	}
	if main < 0 && (d.tool == faulthandler || d.tool == pyStack) {
		main = len(d.Threads) - 1
	}
	if main <= 0 {
		return d.Threads
	}
	return slices.Concat(d.Threads[main:main+1], d.Threads[:main], d.Threads[main+1:])
}

func looksLikeMainThread(thread stacks.Thread) bool {
	isStartedByPython := slices.ContainsFunc(thread.Frames, func(frame stacks.Frame) bool {
		return frame.Function == "_bootstrap_inner"
	})
	return !isStartedByPython && slices.ContainsFunc(thread.Frames, func(frame stacks.Frame) bool {
		return frame.Function == "main" || frame.Function == "<module>"
	})
}

func (p *parser) readLine(whole joblog.Line) bool {
	line := strings.TrimSpace(whole.Message)
	indented := line != "" && whole.Message[0] != line[0]
	if continuesGDBFrame(p.pendingGDBFrame.String(), line, indented) {
		p.pendingGDBFrame.WriteString(" " + line)
		return true
	}
	p.endGDBFrame()
	text := strings.TrimSpace(whole.Text)
	return p.readNativeLine(line, text) || p.readPythonLine(line, indented) ||
		p.readProblem(text) || p.readHeading(text)
}

func (p *parser) startThread(t tool, thread stacks.Thread, isMain bool) {
	const maxThreads = 1 << 14
	if p.current.tool != t || len(p.current.Threads) >= maxThreads {
		p.endDump()
	}
	p.current.tool = t
	if isMain {
		p.current.hasMain = true
		p.current.mainIndex = len(p.current.Threads)
	}
	thread.Name = strings.Clone(thread.Name)
	p.current.Threads = append(p.current.Threads, thread)
}

// startProcess ends the current dump, and begins one whose tool has named its process.
func (p *parser) startProcess(t tool, pid int, title string) {
	if p.current.PID != pid || p.current.frames > 0 { // "ray stack" and py-spy both name the process.
		p.endDump()
	}
	p.current.tool = t
	p.current.PID = pid
	p.current.title = strings.Clone(title)
}

// endDump keeps the current dump, if it has any frames, or is known to be that of a process that could not be read.
func (p *parser) endDump() {
	p.endGDBFrame()
	ended := p.current
	p.current = partialDump{}
	dump := ended.Dump
	switch {
	case ended.isFragment && ended.frames == 1 && !p.expectsStack:
		return // A logger too may end its lines with a file and a line number.
	case ended.frames > 0:
		for _, thread := range ended.Threads {
			if ended.tool.listsOutermostFirst() {
				slices.Reverse(thread.Frames)
			}
		}
		dump.Threads = ended.threadsWithMainFirst()
		dump.PID = cmp.Or(dump.PID, dump.Threads[0].ID)
		isOfFatalSignal := p.sawFatalSignal && ended.tool == faulthandler
		dump.FromTraceback = ended.tool == traceback || ended.tool == cppTrace || isOfFatalSignal
		dump.Problem = ""
		p.sawFatalSignal = false
	case ended.Problem != "" || ended.PID != 0:
		dump.Threads = nil
		dump.Problem = "its stacks could not be read: " + cmp.Or(ended.Problem, "the tool has shown no frame")
	default:
		return
	}
	p.keep(dump)
}

// keep adds a dump for each rank of the last heading.
func (p *parser) keep(dump Dump) {
	p.expectsStack = false
	// Without ranks, a native dump and a Python dump in a row are taken to show one process.
	if slices.Equal(p.ranks, []int{launcher.NoRank}) && p.last != nil && p.last.Rank == launcher.NoRank {
		dump.Rank = launcher.NoRank
		if areNativeAndPython(*p.last, dump) {
			*p.last = joinDumps(*p.last, dump)
			return
		}
	}
	for _, rank := range p.ranks {
		p.last = new(dump)
		p.last.Rank = rank
		p.found.add(p.last)
	}
}

// decimal returns the value of a decimal number, or 0 for any other text.
func decimal(text string) int {
	value, _ := strconv.ParseInt(text, 10, 32)
	return int(value)
}
