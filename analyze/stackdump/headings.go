package stackdump

import (
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/internal/patternset"
	"stepwatch/launcher"
)

// This file reads the lines between the stacks: headings that name ranks, and the tools' error messages.

var (
	// rankMention captures one rank, or a list such as "1-3, 5".
	rankMention = lazy.Compile(`(?i)(?:^|[^a-z])ranks?[\s#=:_\[-]*(\d{1,7}(?:(?:-|, ?)\d{1,7}\b)*)`)
	// bareHeading matches a line that has nothing but its ranks, or that is set off by rules.
	bareHeading = lazy.Compile(`(?i)^\W*ranks?[\W\d_]+$|^(?:==|--|##|\*\*)`)
	// otherRanksHeading stands above a stack that is shown once for many ranks.
	otherRanksHeading = patternset.New(
		`(?i)\b(?:other|remaining) (?:\d+ )?(?:rank|process|worker|gpu)`, `(?i)\bothers\b`)
)

// RankIn returns the rank that a text such as a file name mentions. It returns launcher.NoRank unless the text has
// exactly one such mention.
func RankIn(text string) int {
	list := rankListIn(text)
	if list == "" {
		return launcher.NoRank
	}
	return decimal(list[:len(list)-len(strings.TrimLeft(list, "0123456789"))])
}

// rankListIn returns the ranks that follow the word "rank" in a text, if it has that word exactly once.
func rankListIn(text string) string {
	if !strings.Contains(text, "ank") && !strings.Contains(text, "ANK") {
		return ""
	}
	if mentions := rankMention().FindAllStringSubmatch(text, 2); len(mentions) == 1 {
		return mentions[0][1]
	}
	return ""
}

// readHeading takes the ranks from a line that looks like a heading, and not like a sentence about a rank.
func (p *parser) readHeading(line string) bool {
	if p.hasPrefixRank || !looksLikeHeading(line) {
		return false
	}
	ranks := launcher.ParseRankList(rankListIn(line))
	switch {
	case len(ranks) > 0:
	case strings.HasPrefix(line, "==== process"): // In our own stacks.txt, this heads a process that is no rank.
	case otherRanksHeading.Matches(line):
		ranks = []int{launcher.NoRank}
	default:
		return false
	}
	p.endSection()
	p.ranks = ranks
	p.expectsStack = len(ranks) > 0 && ranks[0] != launcher.NoRank && bareHeading.Matches(line)
	return true
}

func looksLikeHeading(line string) bool {
	const maxWords = 4
	if line == "" {
		return false
	}
	if strings.HasSuffix(line, ":") || strings.IndexByte("=#*-", line[0]) >= 0 {
		return true
	}
	words := 0
	for range strings.FieldsSeq(line) {
		words++
		if words > maxWords {
			return false
		}
	}
	return true
}

// emptySection is the problem of a rank whose heading has no stack below it.
const emptySection = "there is no stack below its heading"

// endSection ends all that stands below one heading.
func (p *parser) endSection() {
	p.endDump()
	if p.expectsStack {
		var empty Dump
		empty.Problem = emptySection
		p.keep(empty)
	}
}

// toolErrors are what py-spy, gdb, eu-stack and pystack print when they cannot read a process.
var toolErrors = patternset.New(
	`^Error: Failed to (?:get|suspend|find|open|merge|read|copy) .*(?i:process|python|stack|frames|thread|interpreter)`,
	`^Error: .* \(os error \d+\)$`,
	`^Error: Unsupported version of Python`,
	`^Permission Denied: Try running again`,
	`^ptrace: `,
	`^eu-stack: dwfl_`,
	`Engine error: `,
)

func (p *parser) readProblem(line string) bool {
	if !toolErrors.Matches(line) {
		return false
	}
	if p.current.tool == euStack && p.current.frames > 0 && strings.Contains(line, " tid ") {
		return true // Only one thread could not be unwound to its end.
	}
	if p.current.frames > 0 || p.current.Problem != "" {
		p.endDump()
	}
	const maxLength = 200
	p.current.Problem = strings.ToValidUTF8(strings.Clone(line[:min(len(line), maxLength)]), "")
	return true
}
