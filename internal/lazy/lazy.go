// Package lazy puts work off until its result is needed, and then remembers the result.
package lazy

import (
	"regexp"
	"sync"
)

// Pattern is a regular expression that is compiled on first use. Most runs never need their tables of
// patterns, and compiling those would be a third of each start of the program.
type Pattern func() *regexp.Regexp

// Compile returns the pattern for an expression, which must be valid.
func Compile(expression string) Pattern {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

// Matches reports whether text contains a match. A nil pattern matches anything.
func (p Pattern) Matches(text string) bool { return p == nil || p().MatchString(text) }

// Memo remembers the results of a pure function, up to a bound. It is safe for concurrent use.
func Memo[K comparable, V any](f func(K) V) func(K) V {
	const bound = 1 << 13
	var mu sync.Mutex
	results := map[K]V{}
	return func(key K) V {
		mu.Lock()
		defer mu.Unlock()
		result, known := results[key]
		if !known {
			if len(results) == bound {
				clear(results)
			}
			result = f(key)
			results[key] = result
		}
		return result
	}
}
