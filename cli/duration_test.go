package cli

import (
	"testing"
	"time"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0":                   0,
		"90":                  90 * time.Second,
		"90s":                 90 * time.Second,
		"0.5":                 500 * time.Millisecond,
		"2m\r":                2 * time.Minute,
		"1.5h":                90 * time.Minute,
		"1h30m":               90 * time.Minute,
		"01:30:00":            90 * time.Minute,
		"90:00":               90 * time.Minute,
		"2-00:00:01":          48*time.Hour + time.Second,
		"10min":               10 * time.Minute,
		"10 Min":              10 * time.Minute,
		"2 hours":             2 * time.Hour,
		"2\u00a0hrs":          2 * time.Hour,
		"1d":                  24 * time.Hour,
		"1.5 days":            36 * time.Hour,
		"1d12h":               36 * time.Hour,
		"1 week":              7 * 24 * time.Hour,
		"1h 30min":            90 * time.Minute,
		"1 hour, 30 minutes":  90 * time.Minute,
		"1 hour and 5 secs":   time.Hour + 5*time.Second,
		"1-12":                36 * time.Hour,
		"1-00:30":             24*time.Hour + 30*time.Minute,
		"99999999999999 days": maxDuration,
		"99999h":              maxDuration,
	} {
		if got, err := parseDuration(text); got != want || err != nil {
			t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", "-1", "-1s", "min", "1h30", "1 month", "5 5", "1,5h", "-5 min", "never", "1,5", "1e3", "NaN", "1:99",
		"1:2:3:4", "99999999999999999999",
	} {
		if got, err := parseDuration(text); err == nil {
			t.Errorf("%q gives %v, want an error", text, got)
		}
	}
}
