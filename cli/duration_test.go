package cli

import (
	"testing"
	"time"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0":          0,
		"90":         90 * time.Second,
		"90s":        90 * time.Second,
		"0.5":        500 * time.Millisecond,
		"2m\r":       2 * time.Minute,
		"1.5h":       90 * time.Minute,
		"1h30m":      90 * time.Minute,
		"01:30:00":   90 * time.Minute,
		"90:00":      90 * time.Minute,
		"2-00:00:01": 48*time.Hour + time.Second,
		"99999h":     maxDuration,
	} {
		if got, err := parseDuration(text); got != want || err != nil {
			t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", "-1", "-1s", "5 min", "1,5", "1e3", "NaN", "1:99", "1:2:3:4", "99999999999999999999",
	} {
		if got, err := parseDuration(text); err == nil {
			t.Errorf("%q gives %v, want an error", text, got)
		}
	}
}
