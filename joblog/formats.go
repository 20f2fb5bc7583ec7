package joblog

import (
	"strconv"
	"strings"

	"stepwatch/internal/patternset"
)

// This file has the progress lines that tell more than their general shape does: that the very first of them is a step,
// that the counter counts the whole training, or that it counts something other than steps.

// progressFormat describes a progress line that a known framework prints.
type progressFormat struct {
	// expression has one group, which is the counter's value. The text before that group tells the counter from others.
	expression string
	strength   Strength
	// countsWholeTraining means that the counter counts the steps of the whole training, and not those of an epoch.
	countsWholeTraining bool
}

// progressFormats is tried in order, and the first match wins.
var progressFormats = []progressFormat{
	{`iteration +(\d+)/ *\d+ \|`, Step, true},     // Megatron
	{`step: +(\d+) +loss:`, Step, true},           // torchtitan
	{`^iter (\d+): loss`, Step, true},             // nanoGPT
	{`step=(\d+), skipped=\d`, Step, true},        // DeepSpeed
	{`ep \d+ train, step (\d+),`, Step, false},    // RETURNN with PyTorch
	{`train epoch \d+, step (\d+),`, Step, false}, // RETURNN with TensorFlow
	{`ep \d+ \S+ eval, step (\d+),`, OtherCounter, false},
	{`^(?:dev|eval|devtrain)\b.* epoch \d+, step (\d+),`, OtherCounter, false},
}

var formatSet = func() *patternset.Set {
	var expressions []string
	for _, format := range progressFormats {
		expressions = append(expressions, format.expression)
	}
	return patternset.New(expressions...)
}()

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
	// mayBeCut means that the value stands at the end of a line that has not ended, so more digits may follow.
	mayBeCut bool
}

// number returns the value as a number. Letters and separators around the digits are ignored, as in "batch 12".
func (r counterReading) number() (int64, error) {
	isPadding := func(c rune) bool { return c < 0x80 && isLetter(byte(c)) || strings.ContainsRune(" :=", c) }
	return strconv.ParseInt(strings.TrimFunc(r.value, isPadding), 10, 64)
}

// readKnownFormat finds the counter in a progress bar, or in a line that has one of the progressFormats.
func readKnownFormat(line Line) (counterReading, bool) {
	if reading, found := readTqdmBar(line.Text); found {
		return reading, true
	}
	if reading, found := readKerasBar(line.Message); found {
		return reading, true
	}
	i, found := formatSet.First(line.Message)
	if !found {
		return counterReading{}, false
	}
	match := formatSet.Pattern(i).FindStringSubmatchIndex(line.Message)
	return counterReading{
		counter:             strconv.Itoa(i) + lettersOf(line.Message[:match[2]]),
		value:               line.Message[match[2]:match[3]],
		strength:            progressFormats[i].strength,
		countsWholeTraining: progressFormats[i].countsWholeTraining,
	}, true
}

// preparationWords begin the descriptions of the bars that a job shows while it downloads or prepares data.
var preparationWords = []string{
	"Loading", "Download", "Fetching", "Resolving", "Generating", "Extracting", "Map", "Filter", "Tokeniz", "Sanity",
}

// readTqdmBar reads "45%|███ | 45/100 [00:02<00:02, 21.1it/s]", and "17it [00:03, 5.21it/s]", which has no total.
func readTqdmBar(text string) (counterReading, bool) {
	beforeClock, found := cutAtTqdmClock(text)
	if !found {
		return counterReading{}, false
	}
	start := strings.LastIndexAny(beforeClock, " |") + 1
	description := beforeClock[:start]
	value, _, hasTotal := strings.Cut(beforeClock[start:], "/")
	if !hasTotal {
		value, found = strings.CutSuffix(value, "it")
	}
	if !found || value == "" || !isDigit(value[0]) {
		return counterReading{}, false
	}

	reading := counterReading{counter: "tqdm" + lettersOf(description), value: value, strength: Bar}
	title := strings.TrimLeft(ParseLine(description).Message, " ")
	prepares := hasAnyPrefix(title, preparationWords...)
	isWholeNumber := lengthWhile(value, isDigit) == len(value)
	switch {
	case prepares || value == "0": // A bar that is drawn at 0 has not completed a step yet.
		reading.strength = OtherCounter
	case !isWholeNumber: // The bar counts bytes, as in "1.2G/5.0G".
		return counterReading{}, false
	case isLightningTitle(title):
		reading.strength = Step
	}
	return reading, true
}

// cutAtTqdmClock returns the text before the first " [00:02<" or " [00:02,".
func cutAtTqdmClock(text string) (before string, found bool) {
	for offset := 0; ; {
		start := strings.Index(text[offset:], " [")
		if start < 0 {
			return "", false
		}
		clock := text[offset+start+len(" ["):]
		length := lengthWhile(clock, func(char byte) bool { return isDigit(char) || char == ':' })
		if strings.Contains(clock[:length], ":") && hasAnyPrefix(clock[length:], "<", ",") {
			return text[:offset+start], true
		}
		offset += start + len(" [")
	}
}

// isLightningTitle recognises "Epoch 3:  45%|".
func isLightningTitle(title string) bool {
	number, found := strings.CutPrefix(title, "Epoch ")
	digits := lengthWhile(number, isDigit)
	return found && digits > 0 && strings.HasPrefix(number[digits:], ": ") && strings.Contains(title, "%|")
}

// readKerasBar reads "45/100 ━━━━ 12s" and "45/100 [==>...]".
func readKerasBar(text string) (counterReading, bool) {
	text = strings.TrimLeft(text, " ")
	value := text[:lengthWhile(text, isDigit)]
	if value == "" || !strings.HasPrefix(text[len(value):], "/") {
		return counterReading{}, false
	}
	_, bar, _ := strings.Cut(text, " ")
	if !hasAnyPrefix(bar, "━", "[==", "[=>", "[>.", "[..") {
		return counterReading{}, false
	}
	reading := counterReading{counter: "keras", value: value, strength: Step}
	if value == "0" {
		reading.strength = OtherCounter
	}
	return reading, true
}
