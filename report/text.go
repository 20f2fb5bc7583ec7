// Package report renders records for people. All that comes from the job passes through OneLine, so that
// it stays text on a terminal.
package report

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"

	"stepwatch/internal/secret"
)

// page collects lines.
type page struct{ strings.Builder }

func (p *page) line(format string, args ...any) {
	p.WriteString(strings.TrimRight(OneLine(fmt.Sprintf(format, args...)), " "))
	p.WriteByte('\n')
}

// row writes an indented label and its text.
func (p *page) row(label, format string, args ...any) {
	p.line("  %-8s %s", label, fmt.Sprintf(format, args...))
}

// Plain makes a message fit to print: one line, without secrets. Records are redacted as they are made, so the
// text that is rendered from a record needs only OneLine, which leaves paths and names as they are.
func Plain(message string) string { return OneLine(secret.Redact(message)) }

// OneLine makes a text one line, with everything that is not printable spelled out.
func OneLine(text string) string {
	var plain strings.Builder
	for _, r := range text {
		switch {
		case r == '\t':
			plain.WriteByte(' ')
		case unicode.IsGraphic(r):
			plain.WriteRune(r)
		default:
			plain.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return plain.String()
}

// Duration rounds a duration to what a reader cares about.
func Duration(d time.Duration) string {
	if d < 10*time.Second {
		return d.Round(100 * time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}

// Quote writes words so that a shell would read them back.
func Quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = word
		if word == "" || strings.ContainsFunc(word, func(r rune) bool {
			return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-+=.,:/@%", r)
		}) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
