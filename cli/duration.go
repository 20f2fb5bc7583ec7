package cli

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/lazy"
)

const (
	day = 24 * time.Hour
	// maxDuration caps what a user can give, so that sums of durations cannot overflow.
	maxDuration = 10 * 365 * day
)

var errDuration = errors.New(`use a duration such as 90s, 10min, "2 hours", 1d or 01:30:00`)

// unitNames has the words that people write for each unit.
var unitNames = map[time.Duration][]string{
	time.Millisecond: {"ms", "msec", "millisecond", "milliseconds"},
	time.Second:      {"s", "sec", "secs", "second", "seconds"},
	time.Minute:      {"m", "min", "mins", "minute", "minutes"},
	time.Hour:        {"h", "hr", "hrs", "hour", "hours"},
	day:              {"d", "day", "days"},
	7 * day:          {"w", "week", "weeks"},
}

// numericDurations are the forms without a unit, with the unit of each group. All but the first are Slurm's.
var numericDurations = []struct {
	pattern lazy.Pattern
	units   []time.Duration
}{
	{lazy.Compile(`^(\d{1,10}|\d{0,10}\.\d+)$`), []time.Duration{time.Second}},
	{lazy.Compile(`^(\d{1,6}):([0-5]\d)$`), []time.Duration{time.Minute, time.Second}},
	{lazy.Compile(`^(\d{1,5}):([0-5]\d):([0-5]\d)$`), []time.Duration{time.Hour, time.Minute, time.Second}},
	{
		lazy.Compile(`^(\d{1,4})-(\d{1,5})(?::([0-5]\d)(?::([0-5]\d))?)?$`),
		[]time.Duration{day, time.Hour, time.Minute, time.Second},
	},
}

// numberWithUnit matches one part of "1h30min", or of "1 hour, 30 minutes", with the separator after that part.
var numberWithUnit = lazy.Compile(`^(\d*\.?\d+) ?([a-z]+)(?:,? and |, | )?`)

// parseDuration reads a duration as Go, Slurm or a person writes it. A plain number counts seconds.
func parseDuration(text string) (time.Duration, error) {
	text = strings.ToLower(strings.Join(strings.Fields(text), " "))
	if duration, err := time.ParseDuration(text); err == nil && duration >= 0 {
		return min(duration, maxDuration), nil
	}
	for _, form := range numericDurations {
		groups := form.pattern().FindStringSubmatch(text)
		if groups == nil {
			continue
		}
		var total time.Duration
		for i, unit := range form.units {
			total = addUnits(total, groups[i+1], unit)
		}
		return total, nil
	}
	return parseDurationWithUnits(text)
}

func parseDurationWithUnits(text string) (time.Duration, error) {
	var total time.Duration
	for {
		groups := numberWithUnit().FindStringSubmatch(text)
		if groups == nil || unitCalled(groups[2]) == 0 {
			return 0, errDuration
		}
		total = addUnits(total, groups[1], unitCalled(groups[2]))
		text = text[len(groups[0]):]
		if text == "" {
			return total, nil
		}
	}
}

// unitCalled returns 0 if the word names no unit.
func unitCalled(word string) time.Duration {
	for unit, names := range unitNames {
		if slices.Contains(names, word) {
			return unit
		}
	}
	return 0
}

// addUnits adds a number of units to a duration, up to maxDuration. An empty number counts as 0.
func addUnits(total time.Duration, number string, unit time.Duration) time.Duration {
	count, _ := strconv.ParseFloat(number, 64)
	nanoseconds := min(count*float64(unit), float64(maxDuration))
	return min(total+time.Duration(nanoseconds).Round(time.Microsecond), maxDuration)
}
