package output

import (
	"bytes"
	"regexp"
	"strconv"

	"stepwatch/internal/lazy"
)

// Strength says how much a sign of progress proves.
type Strength int

// The strengths, from none up.
const (
	Nothing Strength = iota
	// Text is output that has not been seen before.
	Text
	// Activity is a counter that moves, but counts something other than training steps.
	Activity
	// Bar is a progress bar, which may count steps or anything else.
	Bar
	// Step is a training step.
	Step
)

// format is a known progress line. The last group of its pattern is the counter. The others, and the
// text before the match, tell it from other counters.
type format struct {
	hint     string // a part of every such line, which is cheaper to look for than the pattern
	pattern  lazy.Pattern
	strength Strength
	global   bool // it counts the steps of the whole training, and not those of an epoch
}

// formats is tried in order, and the first match wins.
var formats = []format{
	// tqdm, while it fetches or prepares.
	{"/", lazy.Compile(`^(?:Loading|Download|Fetching|Resolving|Generating|Extracting|Map|Filter|Tokeniz|Sanity)[^|]*\|[^|]*\| *([\d.]+)[kMGT]?/`), Activity, false},
	// Lightning.
	{"Epoch ", lazy.Compile(`^Epoch \d+: +\d+%\|[^|]*\| *(\d+)/\d+ \[`), Step, false},
	// tqdm, with and without a total.
	{" [", lazy.Compile(`(?:\d+%\|[^|]*\| *|^|: |\s)(\d+)(?:/\d+|it) \[[\d:]+[<,]`), Bar, false},
	// Megatron.
	{"iteration", lazy.Compile(`iteration +(\d+)/ *\d+ \|`), Step, true},
	// torchtitan.
	{"step:", lazy.Compile(`step: +(\d+) +loss:`), Step, true},
	// nanoGPT.
	{"iter ", lazy.Compile(`^iter (\d+): loss`), Step, true},
	// DeepSpeed.
	{"skipped=", lazy.Compile(`step=(\d+), skipped=\d`), Step, true},
	// Keras 3 and 2.
	{"/", lazy.Compile(`^ *(\d+)/(?:\d+|Unknown) (?:━|\[[=>.]+\])`), Step, false},
	// RETURNN, with PyTorch and with TensorFlow.
	{", step ", lazy.Compile(`(?:ep \d+ train|train epoch \d+), step (\d+),`), Step, false},
	{", step ", lazy.Compile(`(?:ep \d+ \S+ eval|epoch \d+), step (\d+),`), Activity, false},
}

func isDigit(b byte) bool { return b >= '0' && b <= '9' }

// reading is the value of one counter.
type reading struct {
	counter  string
	value    string
	strength Strength
	global   bool
}

// readFormats finds the counter in a known progress line.
func readFormats(line []byte) (reading, bool) {
	for i, f := range formats {
		if !bytes.Contains(line, []byte(f.hint)) {
			continue
		}
		if at := f.pattern().FindSubmatchIndex(line); at != nil {
			r := reading{counter: strconv.Itoa(i) + label(line[:at[2]]), value: string(line[at[2]:at[3]]), strength: f.strength, global: f.global}
			if r.value == "0" && bytes.Contains(line, []byte(" [")) { // a bar that has just been drawn
				r.strength = Activity
			}
			return r, true
		}
	}
	return reading{}, false
}

// label keeps the letters of a text, and so drops its times, percentages and bars.
func label(text []byte) string {
	return string(bytes.Map(func(r rune) rune {
		if r|0x20 >= 'a' && r|0x20 <= 'z' {
			return r
		}
		return -1
	}, text))
}

// readPattern applies --progress-regex. The counter is the group named "step", or the first group,
// or else the whole match. A match with no digit has no counter that could stand still, so each one counts.
func readPattern(pattern *regexp.Regexp, line []byte) (r reading, always, ok bool) {
	match := pattern.FindSubmatch(line)
	if match == nil {
		return reading{}, false, false
	}
	group := max(pattern.SubexpIndex("step"), min(1, len(match)-1))
	r = reading{counter: "pattern", value: string(match[group]), strength: Step, global: true}
	return r, group == 0 && !bytes.ContainsAny(match[0], "0123456789"), true
}
