package stacks

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// This file undoes what happens to a stack on its way through a terminal, a log and a bug report.

var (
	pagerPrompt = lazy.Compile(`-+Type <(?:RET|return)>.*?(?:paging|quit)--+c?`)
	quoteMarks  = lazy.Compile(`^(?:> ?)+`)
)

// decode reads UTF-8, or the UTF-16 that Windows writes.
func decode(data []byte) string {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return string(data)
	}
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	return string(utf16.Decode(units))
}

var normalise = strings.NewReplacer(
	"\ufeff", "", "\r\r\n", "\n", "\r\n", "\n", "\r", "\n", "\u00a0", " ", "“", `"`, "”", `"`, "&lt;", "<", "&gt;", ">",
)

// textLine is a line, and the rank that its prefix named.
type textLine struct {
	rank int
	text string
}

func undress(text string) textLine {
	if strings.HasPrefix(text, ">") {
		text = quoteMarks().ReplaceAllString(text, "")
	}
	bare, rank := launcher.StripPrefixes([]byte(text))
	return textLine{rank, strings.TrimRight(string(bare), " \t")}
}

func cleanLines(data []byte) (lines []textLine) {
	for _, text := range unwrap(strings.Split(normalise.Replace(decode(data)), "\n")) {
		line := undress(text)
		if strings.Contains(text, "Type <") {
			if line.text = pagerPrompt().ReplaceAllString(line.text, ""); strings.TrimSpace(line.text) == "" {
				continue
			}
		}
		lines = append(lines, line)
	}
	return lines
}

// standsAlone reports whether a line is one that a tool prints, and not the rest of another.
func standsAlone(raw string) bool {
	line := undress(raw)
	text := strings.TrimSpace(line.text)
	return raw == "" || line.rank != launcher.NoRank || strings.Contains(text, "Type <") ||
		strings.HasPrefix(line.text, "  ") || slices.ContainsFunc(
		[]lazy.Pattern{gdbFrame, gdbThread, spyProcess, spyThread, faultThread},
		func(start lazy.Pattern) bool { return start.Matches(text) })
}

// unwrap joins the lines that a terminal has broken at its edge. The edge is at the end of the longest
// line of a tool, and shows in a second line of that length, or in that line's being cut short.
func unwrap(lines []string) (joined []string) {
	const narrowest = 40
	width, alone := narrowest, make([]bool, len(lines)+1)
	for i, line := range lines {
		if alone[i] = standsAlone(line); alone[i] {
			width = max(width, utf8.RuneCountInString(line))
		}
	}
	alone[len(lines)] = true
	broken := func(i int) bool { return !alone[i+1] && utf8.RuneCountInString(lines[i]) == width }
	evidence := 0
	for i, line := range lines {
		if broken(i) {
			if evidence++; strings.Count(line, "(") != strings.Count(line, ")") || strings.Count(line, `"`)%2 == 1 ||
				strings.Contains(line, `File "`) && !faultFrame.Matches(strings.TrimSpace(undress(line).text)) {
				evidence++
			}
		}
	}
	if evidence < 2 {
		return lines
	}
	var whole strings.Builder
	for i, line := range lines {
		if whole.WriteString(line); !broken(i) {
			joined = append(joined, whole.String())
			whole.Reset()
		}
	}
	return joined
}
