package probes

import (
	"regexp"
	"sync"
)

// Pattern is a regular expression that is compiled on first use. Most runs never need their tables of
// patterns, and compiling those would be a third of each start of the program.
type Pattern func() *regexp.Regexp

// Lazy returns the pattern for an expression, which must be valid.
func Lazy(expression string) Pattern {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

// Matches reports whether text contains a match. A nil pattern matches anything.
func (p Pattern) Matches(text string) bool { return p == nil || p().MatchString(text) }
