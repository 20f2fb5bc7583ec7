// Package stackdump finds the stacks that other tools have printed, in any text.
//
// Begin with Reader, in reader.go. It hands the lines of each process to a parser (parser.go), which knows the lines of
// debuggers (native.go) and of tools for Python (python.go), and takes ranks from headings (headings.go). json.go reads
// py-spy's JSON. AssignRanks (ranks.go) then joins the dumps of all files into one process for each rank, and
// roles.go tells launchers and workers from ranks.
package stackdump

import (
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/joblog"
	"stepwatch/launcher"
)

const (
	// contextLines is how many lines before and after a stack are read, since they may hold its heading or its end.
	contextLines = 100
	// maxBlockBytes is how much text is collected before it is parsed. Wrapped lines are recognised within such a
	// block.
	maxBlockBytes = 1 << 20
	// maxFramesKept bounds the frames of one text. Beyond that, the oldest dumps are dropped.
	maxFramesKept = 600_000
	// maxParsers bounds the processes whose lines may be interleaved.
	maxParsers = 1 << 14
)

// Reader reads one text line by line, in bounded memory. The zero value is ready.
type Reader struct {
	// block has the lines that will be parsed. heldLines has the latest lines that are far from any stack. They are
	// parsed only if a stack follows them.
	block      []string
	blockBytes int
	heldLines  []string
	// linesSinceStack counts the lines since the last that may belong to a stack.
	linesSinceStack int

	parsers map[parserKey]*parser
	// order has the parsers in the order of their first lines.
	order []*parser
	found dumpList
}

// parserKey is equal for the lines that have the same prefixes.
type parserKey struct {
	source uint64
	rank   int
}

// Read takes the next line, without its end.
func (r *Reader) Read(line string) {
	if mayShowStack(line) {
		for _, earlier := range r.heldLines {
			r.addToBlock(earlier)
		}
		r.heldLines = r.heldLines[:0]
		r.linesSinceStack = 0
	}
	r.linesSinceStack++
	if r.linesSinceStack <= contextLines {
		r.addToBlock(line)
		return
	}
	if len(r.heldLines) == 2*contextLines {
		r.heldLines = slices.Delete(r.heldLines, 0, contextLines)
	}
	r.heldLines = append(r.heldLines, line)
}

// mayShowStack is a quick test, by which most lines of a log skip the parser.
func mayShowStack(line string) bool {
	if _, after, found := strings.Cut(line, "#"); found && after != "" && after[0] >= '0' && after[0] <= '9' {
		return true
	}
	if strings.HasSuffix(strings.TrimRight(line, " "), ")") {
		origin := line[strings.LastIndexByte(line, '(')+1:]
		if strings.Contains(origin, ".py:") || strings.Contains(origin, ".so") || strings.Contains(origin, "os error") {
			return true
		}
	}
	return strings.Contains(line, `File `) || strings.Contains(line, "Thread ") || strings.Contains(line, "LWP ") ||
		strings.Contains(line, "symbols") || strings.HasPrefix(line, "==")
}

func (r *Reader) addToBlock(line string) {
	const bytesPerLine = 32 // An empty line takes memory too.
	r.block = append(r.block, line)
	r.blockBytes += len(line) + bytesPerLine
	if r.blockBytes > maxBlockBytes {
		r.parseBlock()
	}
}

var gdbPagerPrompt = lazy.Compile(`-+Type <(?:RET|return)>.*?(?:paging|quit)--+c?`)

// pagerPromptStart is a quick test for gdbPagerPrompt.
const pagerPromptStart = "Type <"

func (r *Reader) parseBlock() {
	for _, raw := range joinWrappedLines(r.block) {
		if strings.Contains(raw, pagerPromptStart) {
			raw = gdbPagerPrompt().ReplaceAllString(raw, "")
			if strings.TrimSpace(joblog.ParseLine(raw).Message) == "" {
				continue
			}
		}
		r.parseLine(joblog.ParseLine(raw))
	}
	r.block = r.block[:0]
	r.blockBytes = 0
}

func (r *Reader) parseLine(line joblog.Line) {
	if isHeadingWithFrame(line) {
		p := r.parserFor(parserKey{line.Source, launcher.NoRank})
		p.readHeading(strings.TrimSpace(strings.TrimSuffix(line.Text, line.Message)))
		p.readLine(joblog.ParseLine(line.Message))
		return
	}
	if r.parserFor(parserKey{line.Source, line.Rank}).readLine(line) || line.Rank == launcher.NoRank {
		return
	}
	// A logger puts its prefix only before the first line of a message, so that line may head lines without a rank.
	if line.Numbering == launcher.StatedRank {
		r.parserFor(parserKey{line.Source, launcher.NoRank}).readHeading(strings.TrimSpace(line.Text))
	}
}

// isHeadingWithFrame recognises "Rank 3: f (a.py:1)", with which a person begins a stack in a bug report.
func isHeadingWithFrame(line joblog.Line) bool {
	if line.Numbering != launcher.StatedRank {
		return false
	}
	label, _, _ := strings.Cut(line.Text, ":")
	frame, isFrame := parsePySpyFrame(strings.TrimSpace(line.Message))
	return isFrame && frame.Line > 0 && strings.EqualFold(strings.Trim(label, " 0123456789"), "rank")
}

func (r *Reader) parserFor(key parserKey) *parser {
	p := r.parsers[key]
	if p == nil {
		if len(r.order) >= maxParsers || r.parsers == nil {
			r.endAllDumps()
		}
		p = &parser{ranks: []int{key.rank}, hasPrefixRank: key.rank != launcher.NoRank, found: &r.found}
		r.parsers[key] = p
		r.order = append(r.order, p)
	}
	return p
}

func (r *Reader) endAllDumps() {
	for _, p := range r.order {
		p.endSection()
	}
	r.order = nil
	r.parsers = map[parserKey]*parser{}
}

// Finish returns the dumps of the whole text.
func (r *Reader) Finish() []Dump {
	r.parseBlock()
	r.endAllDumps()
	var dumps []Dump
	hasHeadedStack := slices.ContainsFunc(r.found.dumps, func(d *Dump) bool { return d.HasStack() && d.Rank >= 0 })
	for _, dump := range r.found.dumps {
		// A line with nothing below it is a heading only among others that have stacks below them.
		if dump.Problem != emptySection || hasHeadedStack {
			dumps = append(dumps, *dump)
		}
	}
	return dumps
}
