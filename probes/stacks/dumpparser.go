package stacks

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/launcher"
)

// Parse finds the stacks in text from gdb, py-spy or faulthandler. A process has a rank if a heading or a prefix has
// given it one.
func Parse(data []byte) []Process {
	// The lines of several ranks may be interleaved, so each prefix has its own parser.
	var parsers []*dumpParser
	parserOfRank := map[int]*dumpParser{}
	for _, line := range dumpLines(data) {
		parser := parserOfRank[line.rank]
		if parser == nil {
			parser = &dumpParser{rank: line.rank}
			parserOfRank[line.rank] = parser
			parsers = append(parsers, parser)
		}
		parser.readLine(line.text)
	}
	var processes []Process
	for _, parser := range parsers {
		parser.endDump()
		processes = append(processes, parser.processes...)
	}
	return processes
}

// dumpTool is a program that prints stacks.
type dumpTool int

const (
	noTool dumpTool = iota
	gdb
	pySpy
	faulthandler
)

// skippedProcess stands in for the rank of a process that is known not to be a rank. Its stacks are left out.
const skippedProcess = -2

// dumpParser reads the lines that have one prefix. dumpformats.go has its methods for each tool.
type dumpParser struct {
	// rank is the rank that the prefix or the last heading has named.
	rank      int
	processes []Process
	// unpairedTool is the tool that has shown the last of the processes, unless two tools have shown that process.
	unpairedTool dumpTool

	current dump
	// pendingGDBFrame is the text of a frame that may go on in the next line.
	pendingGDBFrame strings.Builder
}

// dump is the output of one run of one tool on one process.
type dump struct {
	tool    dumpTool
	pid     int
	threads []Thread
	// hasMain means that the tool has marked the main thread, which is threads[mainIndex].
	hasMain   bool
	mainIndex int
}

func (d *dump) lastThread() *Thread { return &d.threads[len(d.threads)-1] }

// hasThreadOf reports whether the dump is by a tool, and has a thread to which frames can be added.
func (d *dump) hasThreadOf(tool dumpTool) bool { return d.tool == tool && len(d.threads) > 0 }

func (d *dump) addFrame(frame Frame) {
	if thread := d.lastThread(); len(thread.Frames) < maxFrames {
		thread.Frames = append(thread.Frames, frame)
	}
}

// threadsWithMainFirst guesses the main thread if the tool has marked none.
func (d *dump) threadsWithMainFirst() []Thread {
	main := d.mainIndex
	if !d.hasMain {
		main = slices.IndexFunc(d.threads, looksLikeMainThread)
	}
	if main < 0 && d.tool == faulthandler {
		main = len(d.threads) - 1
	}
	if main <= 0 {
		return d.threads
	}
	return slices.Concat(d.threads[main:main+1], d.threads[:main], d.threads[main+1:])
}

func looksLikeMainThread(thread Thread) bool {
	return slices.ContainsFunc(thread.Frames, func(frame Frame) bool {
		return frame.Function == "main" || frame.Function == "<module>"
	})
}

func (p *dumpParser) readLine(text string) {
	line := strings.TrimSpace(text)
	indented := line != text
	if continuesGDBFrame(p.pendingGDBFrame.String(), line, indented) {
		p.pendingGDBFrame.WriteString(" " + line)
		return
	}
	p.endGDBFrame()
	recognised := p.readGDBFrame(line) || p.readGDBThread(line) ||
		p.readPySpyProcess(line) || p.readPySpyThread(line) ||
		p.readFaulthandlerThread(line) || p.readFaulthandlerFrame(line) ||
		p.readPySpyFrame(line, indented)
	if !recognised {
		p.readHeading(line)
	}
}

// readHeading takes the rank from a line that looks like a heading, and not like a sentence about a rank.
func (p *dumpParser) readHeading(line string) {
	rank := RankIn(line)
	switch {
	case rank != launcher.NoRank && looksLikeHeading(line):
		p.endDump()
		p.rank = rank
	case strings.HasPrefix(line, "==== process"): // In our own stacks.txt, this heads a process that is no rank.
		p.endDump()
		p.rank = skippedProcess
	}
}

func looksLikeHeading(line string) bool {
	const maxWords = 4
	return len(strings.Fields(line)) <= maxWords || strings.HasSuffix(line, ":") || strings.IndexAny(line, "=#*-") == 0
}

func (p *dumpParser) startThread(tool dumpTool, thread Thread, isMain bool) {
	if p.current.tool != tool {
		p.endDump()
	}
	p.current.tool = tool
	if isMain {
		p.current.hasMain = true
		p.current.mainIndex = len(p.current.threads)
	}
	p.current.threads = append(p.current.threads, thread)
}

// endDump turns the current dump into a process, if the dump has any frames.
func (p *dumpParser) endDump() {
	p.endGDBFrame()
	ended := p.current
	p.current = dump{}
	hasFrames := slices.ContainsFunc(ended.threads, func(thread Thread) bool { return len(thread.Frames) > 0 })
	if p.rank == skippedProcess || !hasFrames {
		return
	}
	threads := ended.threadsWithMainFirst()
	process := Process{PID: max(ended.pid, threads[0].ID), Rank: p.rank, Threads: threads}

	// Without ranks, gdb and a Python tool in a row show two sides of one process. The same tool again shows the next
	// process.
	showsOtherSide := p.unpairedTool != noTool && (p.unpairedTool == gdb) != (ended.tool == gdb)
	if p.rank == launcher.NoRank && showsOtherSide {
		last := len(p.processes) - 1
		p.processes[last] = joinViews(p.processes[last], process)
		p.unpairedTool = noTool
		return
	}
	p.processes = append(p.processes, process)
	p.unpairedTool = ended.tool
}

// decimal returns the value of a decimal number, or 0 for any other text.
func decimal(text string) int {
	value, _ := strconv.Atoi(text)
	return value
}
