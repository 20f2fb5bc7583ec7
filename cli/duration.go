package cli

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	plainSeconds = regexp.MustCompile(`^\d*\.?\d+$`)
	// clockTime is a time as Slurm writes it: [[days-]hours:]minutes:seconds.
	clockTime = regexp.MustCompile(`^(?:(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d)|(\d{1,6})):([0-5]\d)$`)

	errDuration = errors.New("use a duration such as 90, 90s, 1.5h or 01:30:00")
)

// maxDuration caps what a user can give, so that sums of durations cannot overflow.
const maxDuration = 10 * 365 * 24 * time.Hour

func parseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if groups := clockTime.FindStringSubmatch(text); groups != nil {
		// The groups are days, hours, minutes after hours, minutes without hours, and seconds.
		var total time.Duration
		for i, unit := range []time.Duration{24 * time.Hour, time.Hour, time.Minute, time.Minute, time.Second} {
			n, _ := strconv.Atoi(groups[i+1])
			total += time.Duration(n) * unit
		}
		return min(total, maxDuration), nil
	}
	if plainSeconds.MatchString(text) {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return 0, errDuration
	}
	return min(d, maxDuration), nil
}
