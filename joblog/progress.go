package joblog

import (
	"regexp"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/patternset"
)

// Strength says how much a sign of progress proves.
type Strength int

// The strengths are listed from the weakest to the strongest.
const (
	// Nothing means that there was no sign of progress.
	Nothing Strength = iota
	// Text is output that holds no counter. It is a sign of progress only if it has not been seen before.
	Text
	// OtherCounter is a counter that moves, but counts something other than training steps.
	OtherCounter
	// Bar is a progress bar, or a counter beside a rate. Either may count steps or anything else.
	Bar
	// Step is a training step.
	Step
)

// ProgressSign is a sign of progress in some output.
type ProgressSign struct {
	Strength Strength
	Step     int64 // Step is the counter's value, if that value is a number.
}

// ProgressRule is a user's pattern for lines of output.
type ProgressRule struct {
	// Pattern has the counter in the group named "step", or in its first group, or else in the whole match.
	Pattern *regexp.Regexp
	// Strength is Step or OtherCounter, or Nothing for lines that must never count.
	Strength Strength
}

// counterPriority orders the counters that may give a step's number. Once one of them has moved, the lower ones that
// are known only by their shape count as OtherCounter, so that the numbers of a job's steps are all of one kind.
type counterPriority int

const (
	countsEpochs counterPriority = iota
	countsAnything
	countsBatches
	countsSteps
	ofKnownFormat
)

const (
	// maxRemembered bounds the counters that are remembered. At the bound all are forgotten.
	maxRemembered = 1 << 16
	// maxStep keeps an absurd number from overflowing.
	maxStep = 1 << 53
	// maxStepInterval is how far apart the lines of an unknown trainer may come and still be taken for single steps. A
	// step starts --busy-timeout, which would end a healthy job that prints once an epoch, or through a slow buffer.
	maxStepInterval = 30 * time.Minute
	// burstLength is the time within which lines count as one burst, as those from one buffer do.
	burstLength = time.Second
	// maxLinesBelowCounter is how far below a line such as "Epoch 3/100" its loss may stand.
	maxLinesBelowCounter = 16
)

// counterKey tells the counters of one rank, or of one process, from all others.
type counterKey struct {
	source uint64
	// counterName names a counter of a known format or of a rule, and shapeHash one that is known by its shape.
	counterName string
	shapeHash   uint64
}

// progressTracker tells the lines whose counter has moved from those that only repeat it.
type progressTracker struct {
	rules   []ProgressRule
	ruleSet *patternset.Set

	// started is when the job started, and now is when the current line came. Both are zero for a saved log.
	started time.Time
	now     time.Time

	values map[counterKey]string
	shapes map[counterKey]*shapeHistory
	// counterLine is the last line that had a counter and no figures. A loss within the next linesBelowCounter lines is
	// taken to belong to it.
	counterLine       shape
	counterLineSource uint64
	linesBelowCounter int
	// bestPriority is that of the highest counter that has given a step.
	bestPriority counterPriority
	// lastHadNoNumber means that the counter of the last line was no number, so that its sign has none.
	lastHadNoNumber bool
	// origin is the result of Reader.Origin, or nil while that result is unknown.
	origin *int64
}

func newProgressTracker(config Config) *progressTracker {
	t := &progressTracker{
		started: config.Started,
		values:  map[counterKey]string{},
		shapes:  map[counterKey]*shapeHistory{},
	}
	if config.ProgressPattern != nil {
		t.rules = []ProgressRule{{Pattern: config.ProgressPattern, Strength: Step}}
		t.bestPriority = ofKnownFormat
	}
	t.rules = append(t.rules, config.ProgressRules...)
	var expressions []string
	for _, rule := range t.rules {
		expressions = append(expressions, rule.Pattern.String())
	}
	t.ruleSet = patternset.New(expressions...)
	return t
}

// read returns the progress that a line shows. A line that has not ended will be read again when more of it has come.
func (t *progressTracker) read(line Line, hasEnded bool, at time.Time) ProgressSign {
	t.now = at
	t.lastHadNoNumber = false
	if sign, matched := t.readByRules(line, hasEnded); matched {
		return sign
	}
	if reading, found := readKnownFormat(line); found {
		return t.recordCounter(reading, line.Source)
	}
	return t.readShape(line)
}

// readByRules applies the user's rules. A pattern may be written for a line with its prefixes, or without them.
func (t *progressTracker) readByRules(line Line, hasEnded bool) (sign ProgressSign, matched bool) {
	if len(t.rules) == 0 {
		return ProgressSign{}, false
	}
	text := line.Text
	first, matched := t.ruleSet.First(text)
	for _, other := range []string{line.Whole, line.Message} {
		if len(other) == len(line.Text) || matched && first == 0 {
			continue
		}
		if position, found := t.ruleSet.First(other); found && (!matched || position < first) {
			text = other
			first = position
			matched = true
		}
	}
	if !matched || t.rules[first].Strength == Nothing {
		return ProgressSign{}, matched
	}

	rule := t.rules[first]
	group := rule.Pattern.SubexpIndex("step")
	if group < 0 {
		group = min(1, rule.Pattern.NumSubexp())
	}
	value := rule.Pattern.FindStringSubmatch(text)[group]
	reading := counterReading{
		counter:             "rule " + strconv.Itoa(first),
		value:               value,
		strength:            rule.Strength,
		countsWholeTraining: rule.Strength == Step,
		mayBeCut:            !hasEnded && strings.HasSuffix(text, value),
		// A whole match without a digit has no counter that could stand still.
		alwaysCounts: group == 0 && !strings.ContainsAny(value, "0123456789"),
	}
	if reading.alwaysCounts && !hasEnded {
		return ProgressSign{}, true
	}
	return t.recordCounter(reading, line.Source), true
}

// recordCounter returns progress if a counter has another value than before.
func (t *progressTracker) recordCounter(reading counterReading, source uint64) ProgressSign {
	key := counterKey{source: source, counterName: reading.counter}
	lastValue, known := t.values[key]
	if known && lastValue == reading.value && !reading.alwaysCounts {
		return ProgressSign{}
	}
	if len(t.values) >= maxRemembered {
		clear(t.values)
	}
	t.values[key] = strings.Clone(reading.value)
	step, err := reading.number()
	t.lastHadNoNumber = err != nil
	if reading.countsWholeTraining && err == nil && t.origin == nil && !reading.mayBeCut {
		t.origin = new(step - 1)
	}
	switch reading.strength {
	case Step:
		t.bestPriority = ofKnownFormat
	case Bar:
		t.bestPriority = max(t.bestPriority, countsAnything)
	default:
	}
	return ProgressSign{Strength: reading.strength, Step: step}
}
