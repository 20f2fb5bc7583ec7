package stacks

import (
	"bytes"
	"encoding/binary"
	"regexp"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"stepwatch/probes"
)

// This file undoes what happens to a stack on its way through a terminal, a log and a bug report.

var (
	pagerPrompt = regexp.MustCompile(`-+Type <(?:RET|return)>.*?(?:paging|quit)--+c?`)
	quoteMarks  = regexp.MustCompile(`^(?:> ?)+`)
	// lineStart matches the lines that no terminal has made by wrapping another.
	lineStart = regexp.MustCompile(`^(?:#\d+ |\s+\S+ \(|\s+File "|(?:Current t|T)hread \S|$)`)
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

func cleanLines(data []byte) (lines []textLine) {
	for _, text := range unwrap(strings.Split(normalise.Replace(decode(data)), "\n")) {
		if strings.Contains(text, "Type <") {
			if text = pagerPrompt.ReplaceAllString(text, ""); strings.TrimSpace(text) == "" {
				continue
			}
		}
		if strings.HasPrefix(text, ">") {
			text = quoteMarks.ReplaceAllString(text, "")
		}
		bare, rank := probes.Undress([]byte(text))
		lines = append(lines, textLine{rank, strings.TrimRight(string(bare), " \t")})
	}
	return lines
}

// unwrap joins the lines that a terminal has broken at its edge. That shows as many lines of the very
// same length, and few that are longer.
func unwrap(lines []string) (joined []string) {
	const narrowest = 40
	lengths, width := map[int]int{}, 0
	for i, line := range lines[:len(lines)-1] {
		if n := utf8.RuneCountInString(line); n >= narrowest && !lineStart.MatchString(lines[i+1]) {
			if lengths[n]++; lengths[n] > lengths[width] {
				width = n
			}
		}
	}
	longer := 0
	for _, line := range lines {
		if utf8.RuneCountInString(line) > width && lineStart.MatchString(line) {
			longer++
		}
	}
	if longer > 0 || width == 0 {
		return lines
	}
	var whole strings.Builder
	for i, line := range lines {
		whole.WriteString(line)
		if utf8.RuneCountInString(line) != width || i+1 == len(lines) || lineStart.MatchString(lines[i+1]) {
			joined = append(joined, whole.String())
			whole.Reset()
		}
	}
	return joined
}
