package joblog

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"stepwatch/launcher"
)

// Config says what a Reader looks for, besides what it knows by itself.
type Config struct {
	// ProgressPattern is --progress-regex, or nil. It comes before ProgressRules.
	ProgressPattern *regexp.Regexp
	ProgressRules   []ProgressRule
	// IsKnownError reports whether an error rule matches a text. Such a line is kept even if it is no exception.
	// It must not be nil.
	IsKnownError func(text string) bool
	// MaxErrors bounds the errors that are kept. It must be positive.
	MaxErrors int
	// Started is when the job started. For a saved log it is zero, and so is the time of each line.
	Started time.Time
}

// Reader reads the output of one job, line by line. Its memory is bounded. It is not safe for concurrent use.
type Reader struct {
	progress   *progressTracker
	assembler  assembler
	losses     lossTracker
	counts     readCounts
	lastStep   *int64
	lastStepAt time.Time
	// rankOfSource has the global rank that the lines of a source have shown, or launcher.NoRank if they have shown
	// several, as the lines of one task of srun do if that task is a torchrun.
	rankOfSource map[uint64]int
	// ranks has all global ranks that have printed a line.
	ranks map[int]bool
}

// NewReader returns a reader that has read nothing.
func NewReader(config Config) *Reader {
	return &Reader{
		progress: newProgressTracker(config),
		assembler: assembler{
			isKnownError: config.IsKnownError,
			list:         errorList{limit: config.MaxErrors, errors: map[errorKey]Error{}},
			sources:      map[uint64]*sourceState{},
			launchers:    map[uint64]bool{},
			lastLevel:    map[uint64]level{},
		},
		rankOfSource: map[uint64]int{},
		ranks:        map[int]bool{},
	}
}

// ReadErrors searches a whole line for errors. Call it after ReadProgress. number is the line's number, which never
// falls from call to call, and at is the time that an error on this line gets.
func (r *Reader) ReadErrors(line Line, number int, at time.Time) {
	// A logger that writes JSON puts a whole traceback on one line.
	if start := strings.Index(line.Message, escapedTraceback); start >= 0 {
		for text := range strings.SplitSeq(unescapeUpToQuote(line.Message[start:]), "\n") {
			line.Message = text
			r.readErrors(line, number, at)
		}
		return
	}
	r.readErrors(line, number, at)
}

const escapedTraceback = `Traceback (most recent call last):\n`

// unescapeUpToQuote decodes the rest of a string in JSON, whose opening quote has been cut off.
func unescapeUpToQuote(text string) string {
	var decoded string
	if err := json.NewDecoder(strings.NewReader(`"` + text + `"`)).Decode(&decoded); err != nil {
		return text
	}
	return decoded
}

func (r *Reader) readErrors(line Line, number int, at time.Time) {
	r.counts.lines = number
	r.counts.serial++
	line = withoutProgressBar(line)
	if line.Source != 0 {
		line.Message = launcher.WithoutRayRepeatCount(line.Message)
	}
	text := strings.TrimLeft(line.Message, " \t")
	if text == "" {
		return
	}
	if len(text) == len(line.Message) {
		r.counts.unindentedLines++
	}
	r.resolveRank(&line)
	r.assembler.read(lineInContext{
		Line:   line,
		text:   strings.TrimRight(text, " \t"),
		indent: len(line.Message) - len(text),
		time:   at,
		counts: r.counts,
	})
}

// withoutProgressBar returns what another writer has put behind a progress bar, before that bar had ended its line.
func withoutProgressBar(line Line) Line {
	beforeClock, isBar := cutAtTqdmClock(line.Message)
	if !isBar {
		return line
	}
	_, after, _ := strings.Cut(line.Message[len(beforeClock):], "]")
	behind := ParseLine(after)
	if behind.Source == 0 {
		behind.Source = line.Source
		behind.sourceWithoutRank = line.sourceWithoutRank
	}
	behind.setRank(line.Rank, line.Numbering)
	return behind
}

// ReadProgress returns the progress that a whole line shows.
func (r *Reader) ReadProgress(line Line, at time.Time) ProgressSign {
	return r.readProgress(line, true, at)
}

// ReadUnfinished is ReadProgress for a line that will be read again when more of it has come. A progress bar does not
// end its line until the bar is drawn again.
func (r *Reader) ReadUnfinished(line Line, at time.Time) ProgressSign {
	return r.readProgress(line, false, at)
}

func (r *Reader) readProgress(line Line, hasEnded bool, at time.Time) ProgressSign {
	if line.Text == "" {
		return ProgressSign{}
	}
	sign := r.progress.read(line, hasEnded, at)
	// A bar beside real steps counts something else, such as the files of a checkpoint.
	isStep := sign.Strength == Step || sign.Strength == Bar && r.progress.bestPriority <= countsAnything
	hasNumber := !r.progress.lastHadNoNumber
	if isStep && (!hasNumber || r.lastStep == nil || *r.lastStep != sign.Step) {
		if hasNumber {
			r.lastStep = new(sign.Step)
		}
		r.lastStepAt = at
		r.counts.steps++
		r.counts.stepBytes += len(line.Whole)
		if line.isLogged || strings.Contains(line.Text, "%|") {
			r.counts.flushedSteps++
		}
	}
	if hasEnded {
		r.losses.read(line.Text, r.counts.steps, at)
	}
	return sign
}

// NaNLoss returns the longest series of reports that are not finite, among the losses that have not recovered.
func (r *Reader) NaNLoss() (series NaNSeries, found bool) { return r.losses.longestSeries() }

// ReadByUserRules is a cheaper ReadProgress, which tries only the user's own patterns.
func (r *Reader) ReadByUserRules(line Line) ProgressSign {
	sign, _ := r.progress.readByRules(line, true)
	return sign
}

// resolveRank learns the global rank of each source. It gives that rank to a line that has only the local one.
func (r *Reader) resolveRank(line *Line) {
	source := line.sourceWithoutRank
	known, isKnown := r.rankOfSource[source]
	if line.Numbering == launcher.LocalRank && isKnown && known != launcher.NoRank {
		line.Rank = known
		line.Numbering = launcher.StatedRank // Only PyTorch's own prefix may count as GlobalRank.
	}
	if line.Numbering != launcher.GlobalRank {
		return
	}
	if len(r.ranks) < maxRemembered {
		r.ranks[line.Rank] = true
	}
	if isKnown && known != line.Rank {
		r.rankOfSource[source] = launcher.NoRank
	} else if !isKnown && source != 0 && len(r.rankOfSource) < maxRemembered {
		r.rankOfSource[source] = line.Rank
	}
}

// allErrors returns the errors so far, in the order of their lines. It removes the rank from the errors of a task that
// has turned out to be a launcher.
func (r *Reader) allErrors() []Error {
	all := r.assembler.errors()
	for i, e := range all {
		rank, hasShownRank := r.rankOfSource[e.taskSource]
		if e.taskSource != 0 && (hasShownRank && rank != e.Rank || r.assembler.launchers[e.taskSource]) {
			all[i].Rank = launcher.NoRank
		}
	}
	return all
}

// Origin returns how many steps were done before the first line whose counter counts the steps of the whole training.
func (r *Reader) Origin() (origin int64, known bool) {
	if r.progress.origin == nil {
		return 0, false
	}
	return *r.progress.origin, true
}

// LastStep returns the number of the last step.
func (r *Reader) LastStep() (step int64, known bool) {
	if r.lastStep == nil {
		return 0, false
	}
	return *r.lastStep, true
}

// Ranks returns the global ranks that have printed anything, in ascending order.
func (r *Reader) Ranks() []int { return slices.Sorted(maps.Keys(r.ranks)) }
