package output

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
)

// Strength says how much a sign of progress proves.
type Strength int

// The strengths are listed from the weakest to the strongest.
const (
	// Nothing means that there was no sign of progress.
	Nothing Strength = iota
	// Text is output that has not been seen before.
	Text
	// OtherCounter is a counter that moves, but counts something other than training steps.
	OtherCounter
	// Bar is a progress bar, which may count steps or anything else.
	Bar
	// Step is a training step.
	Step
)

// progressFormat describes a progress line that a known framework prints.
type progressFormat struct {
	// hint is a part of every such line. Looking for the hint is cheaper than matching the pattern.
	hint string
	// pattern has one group, which is the counter's value. The text before that group tells the counter from others.
	pattern  lazy.Pattern
	strength Strength
	// countsWholeTraining means that the counter counts the steps of the whole training, and not those of an epoch.
	countsWholeTraining bool
}

// progressFormats is tried in order, and the first match wins.
var progressFormats = []progressFormat{
	{ // tqdm, while the job downloads or prepares data.
		hint: "/",
		pattern: lazy.Compile(
			`^(?:Loading|Download|Fetching|Resolving|Generating|Extracting|Map|Filter|Tokeniz|Sanity)` +
				`[^|]*\|[^|]*\| *([\d.]+)[kMGT]?/`),
		strength: OtherCounter,
	},
	{ // Lightning.
		hint:     "Epoch ",
		pattern:  lazy.Compile(`^Epoch \d+: +\d+%\|[^|]*\| *(\d+)/\d+ \[`),
		strength: Step,
	},
	{ // tqdm, with and without a total.
		hint:     " [",
		pattern:  lazy.Compile(`(?:\d+%\|[^|]*\| *|^|: |\s)(\d+)(?:/\d+|it) \[[\d:]+[<,]`),
		strength: Bar,
	},
	{ // Megatron.
		hint:                "iteration",
		pattern:             lazy.Compile(`iteration +(\d+)/ *\d+ \|`),
		strength:            Step,
		countsWholeTraining: true,
	},
	{ // torchtitan.
		hint:                "step:",
		pattern:             lazy.Compile(`step: +(\d+) +loss:`),
		strength:            Step,
		countsWholeTraining: true,
	},
	{ // nanoGPT.
		hint:                "iter ",
		pattern:             lazy.Compile(`^iter (\d+): loss`),
		strength:            Step,
		countsWholeTraining: true,
	},
	{ // DeepSpeed.
		hint:                "skipped=",
		pattern:             lazy.Compile(`step=(\d+), skipped=\d`),
		strength:            Step,
		countsWholeTraining: true,
	},
	{ // Keras 3 and 2.
		hint:     "/",
		pattern:  lazy.Compile(`^ *(\d+)/(?:\d+|Unknown) (?:━|\[[=>.]+\])`),
		strength: Step,
	},
	{ // RETURNN, with PyTorch and with TensorFlow.
		hint:     ", step ",
		pattern:  lazy.Compile(`(?:ep \d+ train|train epoch \d+), step (\d+),`),
		strength: Step,
	},
	{ // RETURNN, while it evaluates.
		hint:     ", step ",
		pattern:  lazy.Compile(`(?:ep \d+ \S+ eval|epoch \d+), step (\d+),`),
		strength: OtherCounter,
	},
}

// counterReading is the value of one counter in one line.
type counterReading struct {
	// counter names the counter, so that its value can be compared with its previous value.
	counter  string
	value    string
	strength Strength
	// countsWholeTraining is as in progressFormat.
	countsWholeTraining bool
	// alwaysCounts means that the line is progress even if the value is the same as before.
	alwaysCounts bool
}

// readKnownFormat finds the counter in a line that has one of the progressFormats.
func readKnownFormat(line []byte) (counterReading, bool) {
	for i, format := range progressFormats {
		if !bytes.Contains(line, []byte(format.hint)) {
			continue
		}
		match := format.pattern().FindSubmatchIndex(line)
		if match == nil {
			continue
		}
		valueStart := match[2]
		valueEnd := match[3]
		reading := counterReading{
			counter:             strconv.Itoa(i) + lettersOf(line[:valueStart]),
			value:               string(line[valueStart:valueEnd]),
			strength:            format.strength,
			countsWholeTraining: format.countsWholeTraining,
		}
		// A progress bar that is drawn at 0 has not completed a step yet.
		if reading.value == "0" && bytes.Contains(line, []byte(" [")) {
			reading.strength = OtherCounter
		}
		return reading, true
	}
	return counterReading{}, false
}

// lettersOf keeps the ASCII letters of a text, and so drops the times, percentages and bars that change between lines.
func lettersOf(text []byte) string {
	return string(bytes.Map(func(r rune) rune {
		if isASCIILetter(r) {
			return r
		}
		return -1
	}, text))
}

func isASCIILetter(r rune) bool { return r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' }

func isDigit(b byte) bool { return b >= '0' && b <= '9' }

// readUserPattern applies --progress-regex. The counter is the group named "step", or the first group, or else the
// whole match. A whole match without a digit has no counter that could stand still, so every such match counts.
func readUserPattern(pattern *regexp.Regexp, line []byte) (counterReading, bool) {
	match := pattern.FindSubmatch(line)
	if match == nil {
		return counterReading{}, false
	}
	group := pattern.SubexpIndex("step")
	if group < 0 {
		group = min(1, pattern.NumSubexp())
	}
	return counterReading{
		counter:             "pattern",
		value:               string(match[group]),
		strength:            Step,
		countsWholeTraining: true,
		alwaysCounts:        group == 0 && !bytes.ContainsAny(match[0], "0123456789"),
	}, true
}

// number returns the value as a number. Letters and separators around the digits are ignored, as in "batch 12".
func (r counterReading) number() (int64, error) {
	digits := strings.TrimFunc(r.value, func(c rune) bool { return isASCIILetter(c) || strings.ContainsRune(" :=", c) })
	return strconv.ParseInt(digits, 10, 64)
}
