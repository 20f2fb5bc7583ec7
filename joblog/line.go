package joblog

import (
	"hash/maphash"
	"strings"

	"stepwatch/launcher"
)

// level is the severity that a logger has given to a line.
type level int

const (
	noLevel level = iota
	levelInfo
	levelWarning
	levelError
)

// Line is a line of output, taken apart. None of its texts has colours.
type Line struct {
	// Whole is the line with all its prefixes.
	Whole string
	// Text is what the job has printed. It lacks the prefixes with which launchers begin the line to give its rank.
	Text string
	// Message lacks all prefixes, those of loggers too. It keeps its own indentation.
	Message string
	// Rank is the number in the most reliable prefix, or launcher.NoRank. Numbering says what that number counts.
	Rank      int
	Numbering launcher.Numbering
	// Source is equal for the lines that have the same names, ranks and pids in their prefixes, and so are likely to be
	// from one process. It is 0 for a line with no such prefix.
	Source uint64

	// sourceWithoutRank is what Source would be without the prefix that gives the global rank.
	sourceWithoutRank uint64
	level             level
	// isLogged means that the line has a time or a level, as a line from a logger does.
	isLogged bool
}

// maxPrefixes bounds the work on a line that consists of little but brackets.
const maxPrefixes = 16

var hashSeed = maphash.MakeSeed()

// ParseLine takes a line apart. The line must not include its end.
func ParseLine(raw string) Line {
	whole := withoutColours(raw)
	line := Line{Whole: whole, Text: whole, Message: whole, Rank: launcher.NoRank}
	line.cutPrefixes()
	if line.Numbering != launcher.GlobalRank {
		// PyTorch's prefix is recognised behind any other, and behind a progress bar that has not ended its line.
		start := strings.Index(line.Message, "[rank")
		if start > 0 && line.cutRankPrefix(line.Message[start:]) {
			line.cutPrefixes()
		}
	}
	return line
}

func (l *Line) cutPrefixes() {
	for range maxPrefixes {
		if !l.cutRankPrefix(l.Message) && !l.cutOtherPrefix() {
			return
		}
	}
}

// cutRankPrefix reports whether a part of the message begins with a launcher's prefix. If so, the message is cut there.
func (l *Line) cutRankPrefix(text string) bool {
	rest, rank, numbering := launcher.CutRankPrefix(text)
	if numbering == launcher.NoNumbering {
		return false
	}
	// A bare number that a logger has printed is a pid, a thread or a GPU.
	isLoggersNumber := l.level != noLevel || l.isLogged && strings.HasSuffix(text[:len(text)-len(rest)], "] ")
	if numbering == launcher.TaskNumber && isLoggersNumber {
		return false
	}
	if len(l.Text) == len(text) {
		l.Text = rest
	}
	l.Message = rest
	l.setRank(rank, numbering)
	sourceBefore := l.sourceWithoutRank
	l.addToSource(strings.TrimSpace(text[:len(text)-len(rest)]))
	if numbering == launcher.GlobalRank {
		l.sourceWithoutRank = sourceBefore
	}
	return true
}

// setRank sets the line's rank, unless a more reliable prefix has done so.
func (l *Line) setRank(rank int, numbering launcher.Numbering) {
	isFirstStated := numbering != launcher.StatedRank || l.Numbering != launcher.StatedRank
	if rank != launcher.NoRank && numbering >= l.Numbering && isFirstStated {
		l.Rank = rank
		l.Numbering = numbering
	}
}

// addToSource takes a prefix that stays the same in all lines of one process.
func (l *Line) addToSource(prefix string) {
	l.Source = l.Source*31 + maphash.String(hashSeed, prefix)
	l.sourceWithoutRank = l.sourceWithoutRank*31 + maphash.String(hashSeed, prefix)
}

// withoutColours removes a terminal's escape sequences.
func withoutColours(line string) string {
	const introducer = "\x1b["
	if !strings.Contains(line, introducer) {
		return line
	}
	var plain strings.Builder
	plain.Grow(len(line))
	for {
		before, after, found := strings.Cut(line, introducer)
		plain.WriteString(before)
		if !found {
			return plain.String()
		}
		line = strings.TrimLeft(after, "0123456789;?")
		if line != "" && isLetter(line[0]) {
			line = line[1:]
		}
	}
}
