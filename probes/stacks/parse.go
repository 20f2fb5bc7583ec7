package stacks

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// tool is a program that prints stacks.
type tool int

const (
	gdb tool = iota + 1
	pySpy
	faulthandler
)

var (
	gdbThread   = lazy.Compile(`^Thread (\d+)(?:\.\d+)? \((?:Thread 0x|LWP |process )`)
	gdbLWP      = lazy.Compile(`(?:LWP|process) (\d+)`)
	gdbFrame    = lazy.Compile(`^#(\d+)\s+(?:0x[0-9a-fA-F]+\s+in\s+)?(\S.*)`)
	gdbOrigin   = lazy.Compile(`\s(?:at\s+(\S+):(\d+)|from\s+(\S+))$`)
	spyProcess  = lazy.Compile(`^Process (\d+): `)
	spyThread   = lazy.Compile(`^[Tt]hread (\d+|0x[0-9A-Fa-f]+)(?: \((?:idle|active)[^)]*\)(?:: "(.*)")?$| ".*", state )`)
	spyFrame    = lazy.Compile(`^(\S.*?) \(([^()]+?)(?::(\d+))?\)(?: \[guessed\])?$`)
	faultThread = lazy.Compile(`^(?:(?:Current t|T)hread 0x[0-9a-f]+|Stack)(?: \[.*\])? \(most recent call first\):`)
	faultFrame  = lazy.Compile(`^File "(.*)", line (\d+|\?\?\?) in (.*)`)
	rankMention = lazy.Compile(`(?i)(?:^|[^a-z])rank[\s#=:_-]*(\d{1,7})`)
)

// Parse finds the stacks in text from gdb, py-spy or faulthandler. A process has a rank if a heading
// or a prefix gave it one.
func Parse(data []byte) []Process {
	var order []*parser
	parsers := map[int]*parser{} // the ranks' lines may be interleaved
	for _, line := range cleanLines(data) {
		p := parsers[line.rank]
		if p == nil {
			p = &parser{rank: line.rank}
			parsers[line.rank], order = p, append(order, p)
		}
		p.read(line.text)
	}
	var processes []Process
	for _, p := range order {
		p.endDump()
		processes = append(processes, p.processes...)
	}
	return processes
}

// RankIn returns the rank that a text such as a file name mentions, if it mentions just one.
func RankIn(text string) int {
	if mentions := rankMention().FindAllStringSubmatch(text, 2); len(mentions) == 1 {
		return int(number(mentions[0][1]))
	}
	return launcher.NoRank
}

// parser reads the lines of one prefix. A dump is one run of one tool on one process.
type parser struct {
	rank      int
	processes []Process
	unpaired  tool // that of the last process, if it had only one

	tool    tool
	pid     int
	threads []Thread
	main    int             // an index of threads plus one, or 0
	frame   strings.Builder // a gdb frame, which may go on in the next line
}

func (p *parser) read(raw string) {
	line := strings.TrimSpace(raw)
	if p.continues(raw, line) {
		p.frame.WriteString(" " + line)
		return
	}
	p.endFrame()
	if m := gdbFrame().FindStringSubmatch(line); m != nil && RankIn(line) == launcher.NoRank || m != nil && strings.Contains(line, "(") {
		if p.tool != gdb || len(p.threads) == 0 || m[1] == "0" && len(p.last().Frames) > 0 {
			p.endDump() // a plain "bt" has no thread heading
			p.startThread(gdb, Thread{}, true)
		}
		p.frame.WriteString(m[2])
	} else if m := gdbThread().FindStringSubmatch(line); m != nil {
		var thread Thread
		if lwp := gdbLWP().FindStringSubmatch(line); lwp != nil {
			thread.ID = int(number(lwp[1]))
		}
		if p.tool == gdb && p.main != 0 && (m[1] == "1" || p.main > 1 || p.threads[0].ID == 0) {
			p.endDump() // gdb counts down to 1, so this is the next process
		}
		p.startThread(gdb, thread, m[1] == "1")
	} else if m := spyProcess().FindStringSubmatch(line); m != nil {
		p.endDump()
		p.tool, p.pid = pySpy, int(number(m[1]))
	} else if m := spyThread().FindStringSubmatch(line); m != nil {
		id := int(number(m[1]))
		if m[2] == "MainThread" && p.main != 0 {
			p.endDump()
		}
		p.startThread(pySpy, Thread{ID: id, Name: m[2]}, m[2] == "MainThread" || id != 0 && id == p.pid)
	} else if faultThread.Matches(line) {
		if p.tool == faulthandler && len(p.threads) > 0 && isMain(*p.last()) {
			p.endDump() // the main thread comes last
		}
		p.startThread(faulthandler, Thread{}, false)
	} else if !p.readFrame(line, raw != line) {
		p.readHeading(line)
	}
}

func (p *parser) continues(raw, line string) bool {
	frame := p.frame.String()
	if frame == "" || len(frame) > 1<<16 || line == "" || gdbFrame.Matches(line) || gdbThread.Matches(line) {
		return false
	}
	open := strings.Count(frame, "(") > strings.Count(frame, ")") || strings.HasSuffix(frame, " at") || strings.HasSuffix(frame, " from")
	return open && (raw != line || RankIn(line) == launcher.NoRank) || !strings.Contains(frame, "(") && strings.Contains(line, "(") ||
		!gdbOrigin.Matches(frame) && gdbOrigin().FindString(" "+line) == " "+line
}

func (p *parser) readFrame(line string, indented bool) bool {
	if m := faultFrame().FindStringSubmatch(line); m != nil {
		if p.tool != faulthandler || len(p.threads) == 0 {
			p.startThread(faulthandler, Thread{}, false)
		}
		p.add(Frame{Function: m[3], File: m[1], Line: int(number(m[2]))})
		return true
	}
	m := spyFrame().FindStringSubmatch(line)
	if m == nil || p.tool != pySpy || len(p.threads) == 0 || m[3] == "" && (strings.Contains(m[2], " ") || !indented && !strings.Contains(m[2], ".")) {
		return false
	}
	frame := Frame{Function: m[1], File: m[2], Line: int(number(m[3]))}
	if frame.Native = !strings.HasSuffix(frame.File, ".py") && !strings.HasPrefix(frame.File, "<"); frame.Native {
		frame.Function = bareName(frame.Function)
	} else { // newer versions put the class before the name
		frame.Function = frame.Function[strings.LastIndexByte(frame.Function, '.')+1:]
	}
	p.add(frame)
	return true
}

// readHeading takes a line for a heading if it looks like one, and not like a sentence about a rank.
func (p *parser) readHeading(line string) {
	const fewWords = 4
	rank := RankIn(line)
	if rank != launcher.NoRank && (len(strings.Fields(line)) <= fewWords || strings.HasSuffix(line, ":") || strings.ContainsAny(line[:1], "=#*-")) {
		p.endDump()
		p.rank = rank
	} else if strings.HasPrefix(line, "==== process") { // in our own stacks.txt: one that is no rank
		p.endDump()
		p.rank = notRank
	}
}

const notRank = -2

func (p *parser) last() *Thread { return &p.threads[len(p.threads)-1] }

func (p *parser) add(frame Frame) {
	if thread := p.last(); len(thread.Frames) < maxFrames {
		thread.Frames = append(thread.Frames, frame)
	}
}

func (p *parser) startThread(by tool, thread Thread, main bool) {
	if p.tool != by {
		p.endDump()
	}
	if p.tool, p.threads = by, append(p.threads, thread); main {
		p.main = len(p.threads)
	}
}

func (p *parser) endFrame() {
	text := p.frame.String()
	if p.frame.Reset(); text == "" {
		return
	}
	frame := Frame{Native: true}
	if m := gdbOrigin().FindStringSubmatch(text); m != nil {
		frame.File, frame.Line, text = m[1]+m[3], int(number(m[2])), strings.TrimSuffix(text, m[0])
	}
	frame.Function = bareName(text)
	p.add(frame)
}

func isMain(thread Thread) bool {
	return slices.ContainsFunc(thread.Frames, func(f Frame) bool { return f.Function == "main" || f.Function == "<module>" })
}

func (p *parser) endDump() {
	p.endFrame()
	threads, main, by, pid := p.threads, p.main-1, p.tool, p.pid
	p.threads, p.main, p.tool, p.pid = nil, 0, 0, 0
	if p.rank == notRank || !slices.ContainsFunc(threads, func(t Thread) bool { return len(t.Frames) > 0 }) {
		return
	}
	if main < 0 {
		if main = slices.IndexFunc(threads, isMain); main < 0 && by == faulthandler {
			main = len(threads) - 1
		}
	}
	if main > 0 {
		threads = slices.Concat(threads[main:main+1], threads[:main], threads[main+1:])
	}
	process := Process{PID: max(pid, threads[0].ID), Rank: p.rank, Threads: threads}

	// gdb and a Python tool show two sides of one process. The same tool again shows the next one.
	if last := len(p.processes) - 1; p.rank == launcher.NoRank && p.unpaired != 0 && (p.unpaired == gdb) != (by == gdb) {
		p.processes[last], p.unpaired = join(p.processes[last], process), 0
		return
	}
	p.processes, p.unpaired = append(p.processes, process), by
}

// bareName reduces a function as gdb prints it, with its return type, template arguments, parameters
// and their values, to the name that Reader would give it.
func bareName(text string) string {
	text = strings.ReplaceAll(text, "(anonymous namespace)", "\x00")
	var name []byte
	depth := 0
	for i := 0; i < len(text) && (depth > 0 || text[i] != '(' && text[i] != '['); i++ {
		switch c := text[i]; {
		case c == '<':
			depth++
		case c == '>' && depth > 0:
			depth--
		case depth == 0:
			name = append(name, c)
		}
	}
	words := strings.Fields(string(name))
	if len(words) == 0 {
		return ""
	}
	last := words[len(words)-1]
	if _, err := strconv.ParseUint(last, 0, 64); err == nil || last == "??" {
		return ""
	}
	return readable(strings.ReplaceAll(last, "\x00", "(anonymous namespace)"))
}

// Number gives the parsed processes that have no rank the lowest numbers that are free, and joins those
// that have the same: the native and the Python side of a rank may come in two files. Pids only tell
// processes apart, so one that is missing or taken, perhaps by another node, becomes a negative number.
func Number(processes []Process) (ranks []Process) {
	index, pids, next := map[int]int{}, map[int]bool{0: true}, 0
	taken := map[int]bool{}
	for _, p := range processes {
		taken[p.Rank] = true
	}
	for _, p := range processes {
		for ; p.Rank == launcher.NoRank; next++ {
			if !taken[next] {
				p.Rank = next
			}
		}
		if i, again := index[p.Rank]; again {
			ranks[i] = join(ranks[i], p)
			continue
		}
		if pids[p.PID] {
			p.PID = -1 - len(ranks)
		}
		index[p.Rank], pids[p.PID], ranks = len(ranks), true, append(ranks, p)
	}
	return ranks
}

// join makes one process of two views of it. Of two views of the same side, the later counts.
func join(a, b Process) Process {
	python := func(p Process) bool {
		return slices.ContainsFunc(p.Main().Frames, func(f Frame) bool { return !f.Native })
	}
	if b.PID = a.PID; python(a) == python(b) {
		return b
	}
	if python(a) {
		a, b = b, a
	}
	a.Threads[0].Frames = append(a.Threads[0].Frames, b.Threads[0].Frames...)
	return a
}
