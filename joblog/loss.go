package joblog

// This file notices a training loss that stays NaN.

import (
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/lazy"
)

const (
	// A loss stays NaN if it is so in manyNaNReports reports in a row, or in fewNaNReports that span longNaNTime. With
	// mixed precision, a few such steps are normal.
	manyNaNReports = 10
	fewNaNReports  = 3
	longNaNTime    = time.Minute
	// sameWriteGap is the time within which lines may have come from one write of a buffer.
	sameWriteGap = 5 * time.Millisecond
	// maxLossNames bounds the losses that are followed.
	maxLossNames = 16
)

var (
	// namedLoss matches a loss with its value, as in "loss: 0.3", "'train/loss': 'nan'" or "Loss tensor(nan)". Its
	// groups are the word before the name, the name, the value, and any suffix which shows that "nan" is a label and
	// not a value.
	namedLoss = lazy.Compile(`(?i)(?:\b([a-z]+) )?\b([\w/.-]*loss(?:[_/][a-z]+)?|cost|objf|nll|ce|xent|ctc)` +
		`['"]?(?: is)?[\s:=|]+['"]?(?:(?:tensor|array|np\.float\d+)\()?` +
		`([-+]?(?:nan\b|inf\b|infinity\b|\.?\d[\d.]*))(:| count)?`)
	// nonTrainingLoss matches the names of a loss of an evaluation, of a best value so far, and of the scale of mixed
	// precision.
	nonTrainingLoss = lazy.Compile(`(?i)(?:^|[^a-z])` +
		`(?:eval|evaluation|val|vloss|valid|validation|test|dev|best|min|max|prev|scale|epoch$)(?:[^a-z]|$)`)
	// nonTrainingLine matches the start of a line whose losses are not those of the training, unless their names say
	// so.
	nonTrainingLine = lazy.Compile(`(?i)(?:^|[\s\[])` +
		`(?:eval|evaluation|evaluating|val|valid|validation|validating|test|testing|dev|devtrain|best)[\s:,\]]`)
	// mainLoss matches the names of the loss that is optimised, as opposed to its parts.
	mainLoss = lazy.Compile(`(?i)^(?:(?:train|training|total)[_/])?loss(?:_step)?$`)
	// Hugging Face's Trainer leaves losses that are NaN out of its mean, and so prints 0 beside such a gradient.
	nanGradientNorm = lazy.Compile(`'grad_norm': '?nan`)
	stepInLine      = lazy.Compile(`(?i)\b(?:global_)?(?:step|iter|iteration)['"]?[\s:=#\[]*(\d+)`)
)

// NaNSeries describes reports of one loss that have not been finite, with no finite report in between.
type NaNSeries struct {
	// Persists means that the series is too long to be an overflow that the training gets over.
	Persists bool
	// Step is the step that the first report names, or nil.
	Step *int64
	// Began is when the first report came. It also tells one series from another.
	Began time.Time
	// FollowsFinite means that a finite report has come before the series.
	FollowsFinite bool
	// LastFinite is a time at which the loss was still finite, or zero if no such time is known.
	LastFinite time.Time

	reports int
}

// lossHistory is what is remembered of the loss that has one name.
type lossHistory struct {
	series NaNSeries
	// finiteAt is when the last finite report came, and earlierFiniteAt when the last one from an earlier flush of
	// the job's buffer came.
	finiteAt, earlierFiniteAt time.Time
	// stepsAtReport is the count of the job's steps at the last report that was not finite, and reportedStep is the
	// step that this report has named, if any.
	stepsAtReport int
	reportedStep  string
}

// lossTracker follows one training loss of each line, by its name.
type lossTracker struct {
	byName map[string]*lossHistory
}

// read takes a whole line. steps counts the steps that the job's lines have shown so far.
func (t *lossTracker) read(text string, steps int, at time.Time) {
	name, isFinite := findTrainingLoss(text)
	history := t.byName[name]
	if name == "" || history == nil && len(t.byName) == maxLossNames {
		return
	}
	if history == nil {
		history = &lossHistory{}
		if t.byName == nil {
			t.byName = map[string]*lossHistory{}
		}
		t.byName[strings.Clone(name)] = history
	}
	if isFinite {
		history.noteFinite(at)
	} else {
		history.noteNaN(text, steps, at)
	}
}

// findTrainingLoss returns the name of a line's main training loss, or else of its first, or "".
func findTrainingLoss(text string) (name string, isFinite bool) {
	if !mayHaveLoss(text) {
		return "", false
	}
	matches := namedLoss().FindAllStringSubmatch(text, -1)
	if len(matches) == 0 {
		return "", false
	}
	start, _, _ := strings.Cut(text, matches[0][0])
	isNonTrainingLine := nonTrainingLine.Matches(start)
	var valueText string
	for _, match := range matches {
		fullName := match[1] + " " + match[2]
		isNonTraining := isNonTrainingLine && !strings.Contains(strings.ToLower(fullName), "train")
		if isNonTraining || match[4] != "" || nonTrainingLoss.Matches(fullName) {
			continue
		}
		if name == "" || mainLoss.Matches(match[2]) && !mainLoss.Matches(name) {
			name = match[2]
			valueText = match[3]
		}
	}
	value, err := strconv.ParseFloat(strings.TrimLeft(valueText, "+-"), 64)
	isNaN := math.IsNaN(value) || err == nil && math.IsInf(value, 0)
	isHiddenNaN := value == 0 && nanGradientNorm.Matches(text)
	return name, !isNaN && !isHiddenNaN
}

// mayHaveLoss is a quick test, by which most lines skip the regular expression.
func mayHaveLoss(text string) bool {
	for _, part := range []string{"oss", "OSS", "cost", "objf", "nll", "NLL", " ce", " CE", "xent", "ctc"} {
		if strings.Contains(text, part) {
			return true
		}
	}
	return false
}

func (h *lossHistory) noteFinite(at time.Time) {
	if at.Sub(h.finiteAt) > sameWriteGap {
		h.earlierFiniteAt = h.finiteAt
	}
	h.finiteAt = at
	h.series = NaNSeries{}
}

func (h *lossHistory) noteNaN(text string, steps int, at time.Time) {
	series := &h.series
	var namedStep string
	if match := stepInLine().FindStringSubmatch(text); match != nil {
		namedStep = strings.Clone(match[1])
	}
	isSameStep := steps > 0 && steps == h.stepsAtReport
	if namedStep != "" {
		isSameStep = namedStep == h.reportedStep
	}
	if series.reports == 0 {
		series.Began = at
		series.FollowsFinite = !h.finiteAt.IsZero()
		series.LastFinite = h.finiteAt
		// Lines that come out of a buffer together were printed at unknown times since the write before.
		if at.Sub(h.finiteAt) <= sameWriteGap {
			series.LastFinite = h.earlierFiniteAt
		}
		if step, err := strconv.ParseInt(namedStep, 10, 64); err == nil {
			series.Step = &step
		}
	} else if isSameStep {
		return // Each rank may print the same step, and a progress bar is drawn more than once.
	}
	h.stepsAtReport = steps
	h.reportedStep = namedStep
	series.reports++
	isLong := series.reports >= fewNaNReports && at.Sub(series.Began) >= longNaNTime
	series.Persists = series.reports >= manyNaNReports || isLong
}

func (t *lossTracker) longestSeries() (longest NaNSeries, found bool) {
	for _, name := range slices.Sorted(maps.Keys(t.byName)) {
		if series := t.byName[name].series; series.reports > longest.reports {
			longest = series
		}
	}
	return longest, longest.reports > 0
}
