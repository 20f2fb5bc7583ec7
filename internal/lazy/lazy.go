// Package lazy puts work off until its result is needed, and then remembers the result.
package lazy

import (
	"regexp"
	"sync"
)

// Pattern is a regular expression that is compiled on first use. Most runs never need their tables of
// patterns, and compiling those tables would take a third of the program's start-up time.
type Pattern func() *regexp.Regexp

// Compile returns the pattern for an expression, which must be valid.
func Compile(expression string) Pattern {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

// Matches reports whether text contains a match. A nil pattern matches anything.
func (p Pattern) Matches(text string) bool { return p == nil || p().MatchString(text) }

// Memo wraps a pure function so that its results are remembered. When there are too many results, all are forgotten.
// The returned function is safe for concurrent use.
func Memo[K comparable, V any](f func(K) V) func(K) V {
	const maxResults = 1 << 13
	var mu sync.Mutex
	results := map[K]V{}
	return func(key K) V {
		mu.Lock()
		defer mu.Unlock()
		result, known := results[key]
		if !known {
			if len(results) == maxResults {
				clear(results)
			}
			result = f(key)
			results[key] = result
		}
		return result
	}
}
