package output

import (
	"bytes"
	"hash/maphash"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/secret"
	"stepwatch/launcher"
)

const (
	// maxLine is the length at which a line is cut into pieces.
	maxLine = 4096
	// readBudget is how many bytes a second are searched for known lines. Beyond it only the end of each
	// chunk is, so that a flood is not slowed down.
	readBudget = 1 << 20
	maxKnown   = 1 << 16 // counters, and lines that have been seen
	keptLines  = 256
	keptLength = 500
)

// Progress is the strongest sign of progress in some output.
type Progress struct {
	Strength Strength
	Step     int64 // the counter's value, if it is a number
}

// Line is a line of output, without its prefixes.
type Line struct {
	Rank int // -1 if it had none
	Text string
	Time time.Time
}

// Watcher reads the output of one attempt.
type Watcher struct {
	pattern *regexp.Regexp
	seed    maphash.Seed

	mu           sync.Mutex
	news         Progress
	counters     map[string]string
	seen         map[uint64]struct{}
	tail, errors []Line
	origin       *int64
	second       time.Time // when the budget was last renewed
	spent        int
}

// NewWatcher returns a watcher that knows the common progress lines, and pattern unless it is nil.
func NewWatcher(pattern *regexp.Regexp) *Watcher {
	return &Watcher{pattern: pattern, seed: maphash.MakeSeed(), counters: map[string]string{}, seen: map[uint64]struct{}{}}
}

// Stream returns a writer for one stream of output.
func (w *Watcher) Stream() io.Writer { return &splitter{watcher: w} }

// Poll returns the progress since the last call.
func (w *Watcher) Poll() Progress {
	w.mu.Lock()
	defer w.mu.Unlock()
	news := w.news
	w.news = Progress{}
	return news
}

// Origin returns the steps that were done before the first line that counts a whole training's.
func (w *Watcher) Origin() (origin int64, known bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.origin == nil {
		return 0, false
	}
	return *w.origin, true
}

// Lines returns the last lines, and the last of those that speak of a failure.
func (w *Watcher) Lines() (tail, errors []Line) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.tail), slices.Clone(w.errors)
}

type splitter struct {
	watcher *Watcher
	pending []byte
	// before is the output just before pending, if pending begins in the middle of a line. A secret may lie across
	// the two.
	before []byte
}

// Write never fails, so that output is still relayed if parsing it panics.
func (s *splitter) Write(chunk []byte) (int, error) {
	finished := guard.Run("reading the job's output", func() { s.split(chunk) })
	if !finished {
		s.startNextPiece(nil)
	}
	return len(chunk), nil
}

func (s *splitter) split(chunk []byte) {
	w, size, now := s.watcher, len(chunk), time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if now.Sub(w.second) > time.Second {
		w.second, w.spent = now, 0
	}
	w.spent += size
	flooded := w.spent > readBudget
	if flooded && w.pattern == nil && size > keptLength {
		s.startNextPiece(append(s.pending, lastBytes(chunk[:size-keptLength], secret.Context)...))
		chunk = chunk[size-keptLength:]
	}
	for len(chunk) > 0 {
		room := min(len(chunk), maxLine-len(s.pending))
		end := bytes.IndexAny(chunk[:room], "\n\r\b") // bars redraw with the last two
		if end < 0 {
			s.pending, chunk = append(s.pending, chunk[:room]...), chunk[room:]
			if len(s.pending) < maxLine {
				w.read(s, partial, now) // a bar does not end its line until it is drawn again
				break
			}
		} else {
			s.pending, chunk = append(s.pending, chunk[:end]...), chunk[end+1:]
		}
		if flooded && len(chunk) > keptLength {
			w.read(s, skimmed, now)
		} else {
			w.read(s, whole, now)
		}
		if end < 0 {
			s.startNextPiece(s.pending)
		} else {
			s.startNextPiece(nil)
		}
	}
}

// startNextPiece empties pending for the next piece of output. The argument is the preceding text of the same
// line, or nil at the start of a line.
func (s *splitter) startNextPiece(earlier []byte) {
	s.before = append(s.before[:0], lastBytes(earlier, secret.Context)...)
	s.pending = s.pending[:0]
}

func lastBytes(data []byte, count int) []byte { return data[max(len(data)-count, 0):] }

// shorten returns the part of a line that is kept. It leaves no part of a secret at either end.
func (s *splitter) shorten(line []byte) string {
	text := string(s.before) + string(line[:min(len(line), keptLength+secret.Context)])
	kept := secret.Process().Slice(text, len(s.before), len(s.before)+keptLength)
	return strings.ToValidUTF8(kept, "?")
}

type depth int

const (
	whole   depth = iota
	partial       // it will be read again
	skimmed       // only for --progress-regex
)

func (w *Watcher) read(from *splitter, how depth, now time.Time) {
	raw := from.pending
	line, rank := launcher.StripPrefixes(raw)
	if len(line) == 0 {
		return
	}
	if w.pattern != nil {
		r, always, ok := readPattern(w.pattern, line)
		if !ok && len(line) != len(raw) {
			r, always, ok = readPattern(w.pattern, raw)
		}
		if ok && (how != partial || !always) {
			w.count(r, rank, always)
		}
	}
	if how == skimmed {
		return
	}
	if r, ok := readFormats(line); ok {
		w.count(r, rank, false)
	} else if w.unseen(line) {
		w.note(Progress{Strength: Text})
	}
	if how == whole {
		kept := Line{Rank: rank, Text: from.shorten(line), Time: now}
		w.tail = append(w.tail[max(len(w.tail)-keptLines+1, 0):], kept)
		if slices.ContainsFunc(alarms, func(word string) bool { return strings.Contains(kept.Text, word) }) {
			w.errors = append(w.errors[max(len(w.errors)-keptLines+1, 0):], kept)
		}
	}
}

// alarms pick the lines that are worth keeping for a diagnosis.
var alarms = []string{"Error", "error", "Exception", "ignal", "exit", "Abort", "Watchdog", "already in use"}

func (w *Watcher) count(r reading, rank int, always bool) {
	key := strconv.Itoa(rank) + " " + r.counter
	if last, known := w.counters[key]; known && last == r.value && !always {
		return
	}
	if len(w.counters) >= maxKnown {
		clear(w.counters)
	}
	w.counters[key] = r.value
	step, err := strconv.ParseInt(strings.Trim(r.value, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ :="), 10, 64)
	if r.global && err == nil && w.origin == nil {
		w.origin = new(step - 1)
	}
	w.note(Progress{Strength: r.strength, Step: step})
}

func (w *Watcher) note(p Progress) {
	if p.Strength >= w.news.Strength {
		w.news = p
	}
}

// unseen reports whether a line is more than an earlier one with other numbers. A word with a digit
// in it counts as a number, which covers times, addresses and identifiers.
func (w *Watcher) unseen(line []byte) bool {
	var hash maphash.Hash
	hash.SetSeed(w.seed)
	for word := range bytes.FieldsSeq(line) {
		if !slices.ContainsFunc(word, isDigit) {
			_, _ = hash.Write(word)
		}
	}
	if _, seen := w.seen[hash.Sum64()]; seen {
		return false
	}
	if len(w.seen) >= maxKnown {
		clear(w.seen)
	}
	w.seen[hash.Sum64()] = struct{}{}
	return true
}
