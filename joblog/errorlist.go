package joblog

import (
	"hash/maphash"
	"maps"
	"slices"
	"strings"
)

// errorList keeps a bounded number of errors. An error that a rank repeats with other numbers takes only one place.
type errorList struct {
	limit  int
	errors map[errorKey]Error
}

type errorKey struct {
	kind Kind
	rank int
	// words is a hash of the error's text, without its numbers.
	words uint64
}

func keyOf(e Error) errorKey {
	key := errorKey{kind: e.Kind, rank: e.Rank, words: HashOfWords(e.Text)}
	// The numbers of an exit say which process has ended, and those of a watchdog's status which group it is about.
	if e.Kind == Exit || strings.HasPrefix(e.Text, "[PG ") {
		key.words = maphash.String(hashSeed, e.Text)
	}
	return key
}

// HashOfWords is equal for two texts that differ only in their numbers. A word that contains a digit counts as a
// number, which covers times, addresses and identifiers.
func HashOfWords(text string) uint64 {
	var hash uint64
	for text != "" {
		var word string
		word, text, _ = strings.Cut(text, " ")
		if word != "" && lengthWhile(word, func(char byte) bool { return !isDigit(char) }) == len(word) {
			hash = hash*31 + maphash.String(hashSeed, word)
		}
	}
	return hash
}

// add keeps an error. Of two errors with the same key it keeps the first, unless the job has made steps between the
// two.
func (l *errorList) add(e Error) {
	key := keyOf(e)
	earlier, isRepeat := l.errors[key]
	if isRepeat && earlier.isSameFailureAs(e) {
		if e.counts.serial < earlier.counts.serial { // The errors of two sources may be complete in any order.
			earlier, e = e, earlier
		}
		earlier.Time = e.Time
		e = earlier
	}
	if !isRepeat && len(l.errors) >= l.limit {
		l.makeRoom()
	}
	e.Text = strings.Clone(e.Text) // The text may be a small part of a long line.
	l.errors[key] = e
}

// isSameFailureAs reports whether a repeat of an error belongs to the same failure, as the errors of many ranks do.
func (e Error) isSameFailureAs(repeat Error) bool {
	const maxLinesApart = 10_000
	isNear := repeat.counts.lines-e.counts.lines < maxLinesApart
	return e.counts.steps == repeat.counts.steps && (e.Kind == Fatal || e.Kind == Uncaught || isNear)
}

// makeRoom drops a quarter of the errors from the middle. The first errors may be the cause of all others, and the last
// ones tell how the job has ended.
func (l *errorList) makeRoom() {
	all := l.inOrder()
	for _, e := range all[len(all)/4 : len(all)/2+1] {
		delete(l.errors, keyOf(e))
	}
}

// inOrder returns the errors in the order of their lines.
func (l *errorList) inOrder() []Error {
	return slices.SortedFunc(maps.Values(l.errors), byLine)
}

func byLine(a, b Error) int { return a.counts.serial - b.counts.serial }
