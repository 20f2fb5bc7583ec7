package host

import (
	"stepwatch/internal/patternset"
)

// SavedLog reads a kernel's log that was saved by dmesg, journalctl or syslog. The zero value is ready.
type SavedLog struct {
	parser logParser
}

// savedEntryStart matches the first words of the messages that logParser knows. Anything may stand before them.
var savedEntryStart = patternset.New(`NVRM: `, `nvidia-nvswitch\d`, `DMAR: `, `IO_PAGE_FAULT`, `: Killed process \d`)

// Read returns the entry for the next line, or false if the line is of no interest.
func (l *SavedLog) Read(line string) (LogEntry, bool) {
	position, found := savedEntryStart.First(line)
	if !found {
		return LogEntry{}, false
	}
	if isOfNVIDIA := position <= 1; isOfNVIDIA {
		line = line[savedEntryStart.Pattern(position).FindStringIndex(line)[0]:]
	}
	return l.parser.parse(line)
}

// IsOfKernel reports whether a text has the words of one of the kernel's messages that SavedLog knows.
func IsOfKernel(text string) bool { return savedEntryStart.Matches(text) }
