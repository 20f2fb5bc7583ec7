// Package secret finds tokens, keys and passwords in text, and replaces them. docs/record.md has the rules.
//
// The package works on plain text and never on JSON, so it cannot damage the structure of a file. Diagnosis reads
// the job's text as it is. Redaction follows, before the text is stored, printed or given to a user's command.
//
// Begin with Redactor.Redact, which finds secrets in two ways. The index (index.go) finds the values that the redactor
// has learned from environments and command lines. The scanner finds unknown secrets by the name before them (scan.go)
// or by their form (patterns.go). names.go and values.go judge whether a name and a value look like a secret's.
package secret

import (
	"os"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"
)

// Marker stands where a secret was.
const Marker = "[redacted]"

// SliceMargin is the number of bytes that Slice reads beyond a cut, to recognise a secret that lies across the cut.
const SliceMargin = 256

// Redactor knows the values of some secrets, and recognises others by the text around them. Its zero value
// knows no values. It is safe for concurrent use.
type Redactor struct {
	mu    sync.RWMutex
	known index
}

// ForThisProcess returns the redactor that knows the secrets of this process's environment and command line.
var ForThisProcess = sync.OnceValue(func() *Redactor {
	redactor := &Redactor{}
	redactor.LearnEnvironment(os.Environ())
	redactor.LearnCommand(os.Args)
	return redactor
})

// Redact replaces the secrets in a text, with the redactor of this process.
func Redact(text string) string { return ForThisProcess().Redact(text) }

// Cut shortens a text to a limit in bytes, with the redactor of this process. See Slice.
func Cut(text string, limit int) string { return ForThisProcess().Slice(text, 0, limit) }

// Learn adds values that are known to be secrets, or parts of secrets.
func (r *Redactor) Learn(values ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, value := range values {
		r.known.add(value)
	}
}

// LearnEnvironment adds the secrets among some variables, each of which is given as NAME=VALUE.
func (r *Redactor) LearnEnvironment(environment []string) {
	for _, entry := range environment {
		name, value, _ := strings.Cut(entry, "=")
		if isSecret(classify(name), value) {
			r.learnValue(value)
		}
		// Any variable may hold a URL with a password, or a command with a key.
		for _, found := range scan(value, commandText) {
			r.learnValue(found.textIn(value))
		}
	}
}

// LearnCommand adds the secrets among the words of a command.
func (r *Redactor) LearnCommand(command []string) {
	for i, word := range command {
		for _, found := range scanArgument(command, i) {
			r.learnValue(found.textIn(word))
		}
	}
}

// Redact replaces the secrets in a text. A text that has been redacted before stays as it is.
func (r *Redactor) Redact(text string) string {
	return replace(text, r.find(text))
}

// RedactCommand returns a copy of a command without its secrets. Here the name of an option is enough to
// mark the value as a secret, however short the value is.
func (r *Redactor) RedactCommand(command []string) []string {
	redacted := slices.Clone(command)
	for i, word := range command {
		redacted[i] = replace(word, append(r.find(word), scanArgument(command, i)...))
	}
	return redacted
}

// KnownIn returns the pieces of a text that belong to known secrets. Another redactor can learn those
// pieces, without being told any secret that the text does not hold.
func (r *Redactor) KnownIn(text string) []string {
	var pieces []string
	for _, found := range merge(text, r.findKnown(text)) {
		pieces = append(pieces, found.textIn(text))
	}
	return pieces
}

// Slice returns text[from:to], or as much of that range as there is. A secret that lies across either end is
// replaced, because the part that remains could not be recognised later. Whole secrets stay for Redact.
func (r *Redactor) Slice(text string, from, to int) string {
	if from == 0 && len(text) <= to {
		return text
	}
	to = min(to, len(text))
	text = text[:min(len(text), to+SliceMargin)]
	var cutSecrets []span
	for _, found := range merge(text, r.find(text)) {
		if found.crosses(from) || found.crosses(to) {
			cutSecrets = append(cutSecrets, span{max(found.start, from) - from, min(found.end, to) - from})
		}
	}
	// The copy lets a long text be freed.
	return strings.Clone(replace(text[from:to], cutSecrets))
}

// find returns the known secrets in a text, and those that the scanner recognises. The spans may overlap.
func (r *Redactor) find(text string) []span {
	return append(r.findKnown(text), scan(text, freeText)...)
}

func (r *Redactor) findKnown(text string) []span {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.known.find(text)
}

// span is the range of bytes that a secret takes up in a text.
type span struct{ start, end int }

func (s span) textIn(text string) string { return text[s.start:s.end] }

func (s span) crosses(position int) bool { return s.start < position && position < s.end }

// merge sorts spans, widens them to whole characters, and joins those that touch.
func merge(text string, spans []span) []span {
	slices.SortFunc(spans, func(a, b span) int { return a.start - b.start })
	var merged []span
	for _, next := range spans {
		for next.start > 0 && next.start < len(text) && !utf8.RuneStart(text[next.start]) {
			next.start--
		}
		for next.end < len(text) && !utf8.RuneStart(text[next.end]) {
			next.end++
		}
		last := len(merged) - 1
		if last >= 0 && next.start <= merged[last].end {
			merged[last].end = max(merged[last].end, next.end)
		} else {
			merged = append(merged, next)
		}
	}
	return merged
}

// replace puts the Marker in place of each span.
func replace(text string, spans []span) string {
	if len(spans) == 0 {
		return text
	}
	// A marker that is already there counts as a secret, so that a match inside the marker cannot break it up.
	for _, start := range occurrences(text, Marker) {
		spans = append(spans, span{start, start + len(Marker)})
	}
	var result strings.Builder
	copied := 0
	for _, found := range merge(text, spans) {
		result.WriteString(text[copied:found.start])
		result.WriteString(Marker)
		copied = found.end
	}
	result.WriteString(text[copied:])
	return result.String()
}

// occurrences returns the positions at which a part begins in a text.
func occurrences(text, part string) []int {
	var positions []int
	for from := 0; ; {
		offset := strings.Index(text[from:], part)
		if offset < 0 {
			return positions
		}
		positions = append(positions, from+offset)
		from += offset + len(part)
	}
}
