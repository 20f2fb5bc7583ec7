package analyze

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/analyze/stackdump"
	"stepwatch/diagnose"
	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/probes/host"
)

const (
	// blockBytes is how much is read at once.
	blockBytes = 128 << 10
	// maxLineLength is how much of a line is read. A frame with C++ templates can be some thousand bytes long.
	maxLineLength = 16 << 10
	// minLineLength is the length below which a line can only be the rest of a wrapped line.
	minLineLength = 4
	// maxErrors bounds the errors that are kept of one file. Each rank of a large job prints a few.
	maxErrors = 1 << 15
	// maxKernelFindings bounds the different findings that are kept of one file.
	maxKernelFindings = 64
)

// textReader gives each line of a text to the readers of logs, of stacks and of the kernel's log.
type textReader struct {
	file      *file
	log       *joblog.Reader
	stacks    stackdump.Reader
	kernelLog host.SavedLog
	// number is the current line's number. afterShortLine means that the line before it was nearly empty.
	number         int
	afterShortLine bool
	// lines is the memory that split uses again for each block.
	lines []numberedLine
}

// readText streams a text, whatever its length.
func (f *file) readText(rules *diagnose.Rules, content io.Reader) error {
	r := textReader{file: f, log: joblog.NewReader(rules.LogConfig(maxErrors)), number: 1}
	scanner := bufio.NewScanner(fullReader{content})
	scanner.Buffer(make([]byte, 0, blockBytes), maxWholeBytes)
	scanner.Split(scanWholeLines)
	blocks := skimmer{reader: &r}
	for scanner.Scan() {
		blocks.add(scanner.Bytes())
	}
	blocks.finish()
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d is larger than %d MiB", r.number, maxWholeBytes>>20)
	}
	// io.ErrUnexpectedEOF comes from the last, short block, or from a truncated gzip file, whose start is still of use.
	if err := scanner.Err(); err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	r.finish()
	return nil
}

// fullReader fills the whole buffer at each read, so that a pipe and a file are split into the same blocks.
type fullReader struct{ io.Reader }

func (r fullReader) Read(buffer []byte) (int, error) { return io.ReadFull(r.Reader, buffer) }

// isLineEnd includes the two bytes with which a progress bar draws itself again.
func isLineEnd(char byte) bool { return char == '\n' || char == '\r' || char == '\b' }

// scanWholeLines makes a token of a whole block of lines.
func scanWholeLines(data []byte, atEOF bool) (advance int, token []byte, err error) {
	end := len(data)
	if !atEOF && end > 0 { // A carriage return at the very end may be followed by a line feed.
		end = bytes.LastIndexAny(data[:end-1], "\n\r\b") + 1
		if data[end] == '\n' {
			end++
		}
	}
	if end == 0 {
		return 0, nil, nil
	}
	return end, data[:end], nil
}

// stepSearch says whether lines are searched for steps too.
type stepSearch bool

const (
	withSteps    stepSearch = true
	withoutSteps stepSearch = false
)

// numberedLine is a line as it was printed, with its number in the file.
type numberedLine struct {
	text   string
	number int
}

// readLines reads a block of whole lines. The readers share nothing, so two of them work at once.
func (r *textReader) readLines(block []byte, search stepSearch) {
	lines := r.split(block)
	var others sync.WaitGroup
	others.Go(func() {
		for _, line := range lines {
			r.stacks.Read(line.text)
			if entry, found := r.kernelLog.Read(line.text); found {
				r.addKernelEntry(entry)
			}
		}
	})
	for _, line := range lines {
		parsed := joblog.ParseLine(line.text)
		if search == withSteps {
			r.log.ReadProgress(parsed, time.Time{})
		}
		r.log.ReadErrors(parsed, line.number, time.Time{})
	}
	others.Wait()
}

// split returns the lines of a block. They are valid until the next call.
func (r *textReader) split(block []byte) []numberedLine {
	r.lines = r.lines[:0]
	start := 0
	for i, char := range block {
		if char > '\r' || !isLineEnd(char) {
			continue
		}
		// "\r\n" ends one line, and so does "\r\r\n".
		if i > start || i == 0 || block[i-1] == '\n' {
			r.addLine(block[start:i])
		}
		if char == '\n' {
			r.number++
		}
		start = i + 1
	}
	if start < len(block) {
		r.addLine(block[start:])
	}
	return r.lines
}

func (r *textReader) addLine(raw []byte) {
	isShort := len(raw) < minLineLength
	if isShort && r.afterShortLine {
		return
	}
	r.afterShortLine = isShort
	raw = bytes.TrimLeft(raw, "\x00") // A file on NFS can have a hole of zero bytes.
	text := asPrinted(string(raw[:min(len(raw), maxLineLength)]))
	r.lines = append(r.lines, numberedLine{text: text, number: r.number})
}

// plainCharacters restores the characters that editors, terminals and web pages replace.
var plainCharacters = strings.NewReplacer(
	"\ufeff", "", // Files that were concatenated have byte order marks in the middle.
	"\u00a0", " ",
	"“", `"`,
	"”", `"`,
	"&lt;", "<",
	"&gt;", ">",
)

// asPrinted undoes what happens to a line on its way through a mail or a bug report.
func asPrinted(line string) string {
	for _, firstByte := range []byte("\xef\xc2\xe2&") { // Most lines have none of these, and skip the replacer.
		if strings.IndexByte(line, firstByte) >= 0 {
			line = plainCharacters.Replace(line)
			break
		}
	}
	for strings.HasPrefix(line, ">") {
		line = strings.TrimPrefix(line[1:], " ")
	}
	return line
}

func (r *textReader) addKernelEntry(entry host.LogEntry) {
	f := r.file
	finding := diagnose.KernelFinding{Bus: entry.Bus}
	switch {
	case entry.Xid != nil:
		var noteworthy bool
		finding.Finding, noteworthy = entry.Xid.Interpret()
		if !noteworthy {
			return
		}
	case entry.Fault != nil:
		finding.Finding = *entry.Fault
	default:
		_, process, _ := strings.Cut(entry.Text, "Killed process ")
		process, _, _ = strings.Cut(process, " total-vm")
		f.oomKill = "the kernel killed process " + process + " for lack of memory"
		return
	}
	isSame := func(other diagnose.KernelFinding) bool {
		return other.Bus == finding.Bus && other.Reason == finding.Reason
	}
	if len(f.kernelFindings) < maxKernelFindings && !slices.ContainsFunc(f.kernelFindings, isSame) {
		f.kernelFindings = append(f.kernelFindings, finding)
	}
}

func (r *textReader) finish() {
	f := r.file
	f.dumps = r.stacks.Finish()
	f.lastStep.Value, f.lastStep.Set = r.log.LastStep()
	f.loggedRanks = r.log.Ranks()
	last, outlived := r.log.SplitErrors()
	if f.hasKernelLines() { // Some of the kernel's lines match the rules for a job's errors too.
		last = slices.DeleteFunc(last, func(e joblog.Error) bool { return host.IsOfKernel(e.Text) })
		outlived = nil
	}
	if len(outlived) > 0 {
		f.lastOutlived = new(outlived[len(outlived)-1])
	}
	f.errors = last
	if f.rank == launcher.NoRank || len(f.loggedRanks) > 1 {
		return
	}
	// The file is the log of one rank. Its name may give only the local rank, so a rank in its lines is preferred.
	rank := f.rank
	isLocal := torchrunLog.Matches(f.path) && len(f.loggedRanks) == 0
	if len(f.loggedRanks) == 1 {
		rank = f.loggedRanks[0]
	}
	f.loggedRanks = []int{rank}
	for i, e := range f.errors {
		if e.Rank == launcher.NoRank && e.Kind != joblog.Exit {
			f.errors[i].Rank = rank
			f.errors[i].RankIsLocal = isLocal
		}
	}
}
