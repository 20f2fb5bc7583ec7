package stacks

import (
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// This file undoes what happens to a stack dump on its way through a terminal, a log and a bug report.

// pagerPromptStart is a cheap test for gdbPagerPrompt.
const pagerPromptStart = "Type <"

var (
	gdbPagerPrompt = lazy.Compile(`-+Type <(?:RET|return)>.*?(?:paging|quit)--+c?`)
	// mailQuoteMarks matches the marks with which mail and Markdown quote a line.
	mailQuoteMarks = lazy.Compile(`^(?:> ?)+`)
)

// plainCharacters restores the characters that editors, terminals and web pages replace.
var plainCharacters = strings.NewReplacer(
	"\ufeff", "", // Files that were concatenated have byte order marks in the middle.
	"\r\r\n", "\n",
	"\r\n", "\n",
	"\r", "\n",
	"\u00a0", " ",
	"“", `"`,
	"”", `"`,
	"&lt;", "<",
	"&gt;", ">",
)

// dumpLine is a line as the tool has printed it.
type dumpLine struct {
	// rank is the rank that a prefix of the line has named, or launcher.NoRank.
	rank int
	text string
}

// dumpLines decodes a file and cleans its lines. The file is UTF-8, unless a byte order mark says that it is UTF-16.
func dumpLines(data []byte) (lines []dumpLine) {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	for _, raw := range joinWrappedLines(strings.Split(plainCharacters.Replace(string(decoded)), "\n")) {
		line := stripPrefixes(raw)
		if strings.Contains(raw, pagerPromptStart) {
			line.text = gdbPagerPrompt().ReplaceAllString(line.text, "")
			if strings.TrimSpace(line.text) == "" {
				continue
			}
		}
		lines = append(lines, line)
	}
	return lines
}

// stripPrefixes removes quote marks, the prefixes of launchers and logs, and trailing spaces.
func stripPrefixes(raw string) dumpLine {
	if strings.HasPrefix(raw, ">") {
		raw = mailQuoteMarks().ReplaceAllString(raw, "")
	}
	text, rank := launcher.StripPrefixes([]byte(raw))
	return dumpLine{rank: rank, text: strings.TrimRight(string(text), " \t")}
}

// joinWrappedLines joins the lines that a terminal has wrapped. The terminal's width is taken to be the length of the
// longest line that a tool has begun. The lines are joined only if there is evidence for that width: a second line
// that seems to be wrapped there, or a line that is visibly cut short.
func joinWrappedLines(lines []string) (joined []string) {
	const (
		minTerminalWidth = 40
		enoughEvidence   = 2
	)
	width := minTerminalWidth
	isStart := make([]bool, len(lines))
	for i, line := range lines {
		isStart[i] = startsToolLine(line)
		if isStart[i] {
			width = max(width, utf8.RuneCountInString(line))
		}
	}
	isWrapped := func(i int) bool {
		return i+1 < len(lines) && !isStart[i+1] && utf8.RuneCountInString(lines[i]) == width
	}
	evidence := 0
	for i, line := range lines {
		if !isWrapped(i) {
			continue
		}
		evidence++
		if isCutShort(line) {
			evidence++
		}
	}
	if evidence < enoughEvidence {
		return lines
	}
	var whole strings.Builder
	for i, line := range lines {
		whole.WriteString(line)
		if !isWrapped(i) {
			joined = append(joined, whole.String())
			whole.Reset()
		}
	}
	return joined
}

// startsToolLine reports whether raw is the start of a line that a tool prints, and not the rest of a wrapped line.
func startsToolLine(raw string) bool {
	line := stripPrefixes(raw)
	text := strings.TrimSpace(line.text)
	isIndented := strings.HasPrefix(line.text, "  ")
	if raw == "" || line.rank != launcher.NoRank || isIndented || strings.Contains(text, pagerPromptStart) {
		return true
	}
	starts := []lazy.Pattern{gdbFrame, gdbThread, pySpyProcess, pySpyThread, faulthandlerThread}
	return slices.ContainsFunc(starts, func(start lazy.Pattern) bool { return start.Matches(text) })
}

// isCutShort reports whether a line ends inside parentheses, inside quotes, or inside a frame of faulthandler.
func isCutShort(raw string) bool {
	if strings.Count(raw, "(") != strings.Count(raw, ")") || strings.Count(raw, `"`)%2 == 1 {
		return true
	}
	return strings.Contains(raw, `File "`) && !faulthandlerFrame.Matches(strings.TrimSpace(stripPrefixes(raw).text))
}
