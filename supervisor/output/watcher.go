package output

import (
	"io"
	"slices"
	"sync"
	"time"

	"stepwatch/joblog"
)

const (
	// maxSeenLines bounds the hashes of lines that are remembered. At the bound all are forgotten.
	maxSeenLines = 1 << 16
	// maxKeptLines bounds the last lines that are kept.
	maxKeptLines = 256
	// MaxErrors bounds the errors that are kept of one attempt.
	MaxErrors = 512
)

// Watcher finds progress and errors in the output of one attempt. It is safe for concurrent use.
type Watcher struct {
	// hasUserPatterns means that the user has given patterns for steps, so no line may be skipped.
	hasUserPatterns bool

	mu      sync.Mutex
	reader  *joblog.Reader
	streams []*splitter
	// lineCount counts the lines that the reader has been given.
	lineCount int
	// progress is the strongest sign of progress since the last call of Poll.
	progress joblog.ProgressSign
	// seenLines holds the hashes that isNewText has made.
	seenLines map[uint64]struct{}
	lastLines []string
	flood     floodMeter
}

// NewWatcher returns a watcher for a job that starts now.
func NewWatcher(config joblog.Config) *Watcher {
	config.Started = time.Now()
	countsProgress := func(rule joblog.ProgressRule) bool { return rule.Strength != joblog.Nothing }
	return &Watcher{
		hasUserPatterns: config.ProgressPattern != nil || slices.ContainsFunc(config.ProgressRules, countsProgress),
		reader:          joblog.NewReader(config),
		seenLines:       map[uint64]struct{}{},
	}
}

// Stream returns a writer for one stream of output.
func (w *Watcher) Stream() io.WriteCloser {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.streams = append(w.streams, &splitter{watcher: w})
	return w.streams[len(w.streams)-1]
}

// Poll returns the progress since the last call.
func (w *Watcher) Poll() joblog.ProgressSign {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.catchUp()
	progress := w.progress
	w.progress = joblog.ProgressSign{}
	return progress
}

// Origin returns how many steps were done before this attempt. It is known from the first line whose counter counts the
// steps of the whole training.
func (w *Watcher) Origin() (origin int64, known bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.reader.Origin()
}

// LastLines returns the last lines of output, without colours and without the launchers' prefixes.
func (w *Watcher) LastLines() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.catchUp()
	return slices.Clone(w.lastLines)
}

// Errors returns the errors that the job has printed. It leaves out an error after which the job has printed steps.
func (w *Watcher) Errors() []joblog.Error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.catchUp()
	return w.reader.Errors()
}

// NaNLoss is as in joblog.Reader.
func (w *Watcher) NaNLoss() (series joblog.NaNSeries, found bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.reader.NaNLoss()
}

// catchUp reads the end of a flood. The caller must hold w.mu, as for all the methods below.
func (w *Watcher) catchUp() {
	for _, stream := range w.streams {
		stream.guarded(stream.readBacklog)
	}
}

// readLine reads the pending line of a splitter.
func (w *Watcher) readLine(stream *splitter, kind lineKind, now time.Time) {
	line := joblog.ParseLine(string(stream.pending))
	if line.Text == "" {
		return
	}
	var sign joblog.ProgressSign
	switch kind {
	case floodLine:
		sign = w.reader.ReadByUserRules(line)
	case unfinishedLine:
		sign = w.reader.ReadUnfinished(line, now)
	case completeLine:
		sign = w.reader.ReadProgress(line, now)
		w.keepLine(stream, line, now)
	}
	isRepeatedText := sign.Strength == joblog.Text && !w.isNewText(line.Text)
	if sign.Strength >= w.progress.Strength && !isRepeatedText {
		w.progress = sign
	}
}

// keepLine keeps a complete line, and the errors in it. A later piece of a long line is not searched for errors, since
// that piece may begin with a part of a secret.
func (w *Watcher) keepLine(stream *splitter, line joblog.Line, now time.Time) {
	w.lastLines = append(w.lastLines[max(len(w.lastLines)-maxKeptLines+1, 0):], stream.keptPart(line.Text))
	if len(stream.beforePending) == 0 {
		w.lineCount++
		w.reader.ReadErrors(line, w.lineCount, now)
	}
}

// isNewText reports whether a line differs from every earlier line in more than its numbers, and remembers the line.
func (w *Watcher) isNewText(line string) bool {
	hash := joblog.HashOfWords(line)
	if _, seen := w.seenLines[hash]; seen {
		return false
	}
	if len(w.seenLines) >= maxSeenLines {
		clear(w.seenLines)
	}
	w.seenLines[hash] = struct{}{}
	return true
}
