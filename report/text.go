// Package report renders the records of a run for the user: as text for a terminal, as an HTML page, and as Prometheus
// metrics. The package decides nothing. Begin with Headline and Incident, which make the message about a stall. Run and
// HTML render one whole run, and Runs and OverviewHTML render many.
//
// All text that comes from the job passes through OneLine, so that it cannot send control sequences to a terminal.
package report

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"

	"stepwatch/internal/secret"
)

// textWriter builds a text line by line.
type textWriter struct {
	text strings.Builder
}

// line writes one line, with every character that is not printable escaped.
func (w *textWriter) line(format string, args ...any) {
	w.text.WriteString(strings.TrimRight(OneLine(fmt.Sprintf(format, args...)), " "))
	w.text.WriteByte('\n')
}

// row writes an indented line that has a label and a text.
func (w *textWriter) row(label, format string, args ...any) {
	w.line("  %-8s %s", label, fmt.Sprintf(format, args...))
}

// verbatim writes text that is already safe to print.
func (w *textWriter) verbatim(text string) { w.text.WriteString(text) }

func (w *textWriter) String() string { return w.text.String() }

// Plain makes a message fit to print: one line, without secrets. Records are redacted as they are made, so the
// text that is rendered from a record needs only OneLine, which leaves paths and names as they are.
func Plain(message string) string { return OneLine(secret.Redact(message)) }

// OneLine turns a text into one line. A tab becomes a space, and any other character that is not printable is escaped
// as in Go source code.
func OneLine(text string) string {
	var line strings.Builder
	for _, r := range text {
		switch {
		case r == '\t':
			line.WriteByte(' ')
		case unicode.IsGraphic(r):
			line.WriteRune(r)
		default:
			line.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return line.String()
}

// Duration formats a duration in whole seconds, or in tenths of a second if it is shorter than ten seconds.
func Duration(d time.Duration) string {
	if d < 10*time.Second {
		return d.Round(100 * time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}

// formatBriefly is formatSeconds for a table. From an hour on, it leaves out the seconds.
func formatBriefly(seconds float64) string {
	duration := fromSeconds(seconds).Round(time.Second)
	if duration < time.Hour {
		return formatSeconds(seconds)
	}
	return fmt.Sprintf("%dh%02dm", duration/time.Hour, duration%time.Hour/time.Minute)
}

// Quote joins words into a command line from which a shell would read the same words back.
func Quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = word
		if word == "" || strings.ContainsFunc(word, needsQuotes) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}

func needsQuotes(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-+=.,:/@%", r)
}

func fromSeconds(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

func formatSeconds(seconds float64) string { return Duration(fromSeconds(seconds)) }

func formatDateTime(t time.Time) string { return t.Local().Format(time.DateTime) }

func formatDateMinute(t time.Time) string { return t.Local().Format("2006-01-02 15:04") }

func formatTimeOfDay(t time.Time) string { return t.Local().Format(time.TimeOnly) }

// formatRate gives a fast rate in steps per second, and a slow rate in seconds per step.
func formatRate(stepsPerSecond float64) string {
	switch {
	case stepsPerSecond <= 0:
		return "-"
	case stepsPerSecond < 0.5:
		return fmt.Sprintf("%.1f s/step", 1/stepsPerSecond)
	}
	return fmt.Sprintf("%.1f/s", stepsPerSecond)
}

// countOf returns a text such as "1 step" or "2 steps".
func countOf[N int | int64](count N, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}

// withHost puts the name of a host before a text. Only a job of many nodes names hosts, so the name may be empty.
func withHost(host, text string) string {
	if host == "" {
		return text
	}
	return host + ": " + text
}

// firstN returns the first n items, or all items if there are fewer.
func firstN[T any](items []T, n int) []T { return items[:min(len(items), n)] }
