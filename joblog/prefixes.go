package joblog

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/launcher"
)

// This file knows the prefixes of loggers, and of the launchers that name a process without giving its rank. They are
// recognised by their shapes, in any order and number. Each read method takes a text that is not
// empty. It returns the length of one shape at the start of that text, or 0, and notes in the Line what that shape
// tells.

// maxPrefixLength bounds one prefix, such as a pair of brackets.
const maxPrefixLength = 200

// cutOtherPrefix reports whether the message begins with such a prefix, and removes the prefix and one space after it.
func (l *Line) cutOtherPrefix() bool {
	text := strings.TrimLeft(l.Message, " \t")
	if text == "" {
		return false
	}
	var length int
	switch first := text[0]; {
	case first == '[':
		length = l.readBrackets(text)
	case first == '(':
		length = l.readWorker(text)
	case isDigit(first):
		length = l.readTimestamp(text)
	case isUpper(first):
		length = l.readCapitalised(text)
	case first == '|' || first == '-' || first == ':':
		length = l.readSeparator(text)
	}
	if length == 0 {
		length = l.readName(text)
	}
	if length == 0 {
		return false
	}
	l.Message = strings.TrimPrefix(text[length:], " ")
	return true
}

// readBrackets is for "[2026-01-02 10:00:00,123]", "[INFO]", "[train.py:12, rank=6]" and "[pod/trainer-0/main]".
func (l *Line) readBrackets(text string) int {
	end := strings.IndexByte(firstBytes(text, maxPrefixLength), ']')
	if end < 0 {
		return 0
	}
	inside := text[1:end]
	if strings.HasPrefix(inside, "PG ") { // The process group is a part of the watchdog's message.
		return 0
	}
	if launcher.IsRayTrainHeading(text) { // The assembler needs this line, which would otherwise be empty.
		l.setRank(statedRank(inside), launcher.StatedRank)
		return 0
	}
	if strings.HasPrefix(inside, "pod/") {
		l.addToSource(inside)
	}
	if named := glogLevel(inside); named != noLevel {
		l.setLevel(named)
	}
	if strings.Count(inside, ":") >= 2 {
		l.isLogged = true
	}
	for rest := inside; rest != ""; {
		word := rest[:lengthWhile(rest, isLetter)]
		if named := levelNamed(word); named != noLevel {
			l.setLevel(named)
		}
		rest = rest[max(len(word), 1):]
	}
	l.setRank(statedRank(inside), launcher.StatedRank)
	if strings.HasPrefix(text[end+1:], ":") {
		end++
	}
	return end + 1
}

// statedRank returns the number in the first "rank 3", "Rank: 3" or "rank=3" of a text, or launcher.NoRank.
func statedRank(text string) int {
	const word = "rank"
	for start := 0; start+len(word) < len(text); start++ {
		if text[start]|0x20 != word[0] || !strings.EqualFold(text[start:start+len(word)], word) {
			continue
		}
		isPartOfName := start > 0 && (isLetter(text[start-1]) || text[start-1] == '_')
		if isPartOfName && !strings.HasSuffix(text[:start], "global_") {
			continue
		}
		number := strings.TrimLeft(text[start+len(word):], " :=_-")
		if rank, err := strconv.ParseUint(number[:lengthWhile(number, isDigit)], 10, 23); err == nil {
			return int(rank)
		}
	}
	return launcher.NoRank
}

// readWorker is for Ray's "(RayTrainWorker pid=4711, ip=10.0.0.5)" and vLLM's "(VllmWorker rank=1 pid=4711)".
func (l *Line) readWorker(text string) int {
	pid := strings.Index(firstBytes(text, maxPrefixLength), "pid=")
	if pid < 0 {
		return 0
	}
	end := strings.IndexByte(firstBytes(text[pid:], maxPrefixLength), ')')
	if end < 0 {
		return 0
	}
	worker := text[:pid+end+1]
	l.addToSource(worker)
	l.setRank(statedRank(worker), launcher.StatedRank)
	return len(worker)
}

// readTimestamp is for "2026-01-02T10:00:00.123Z", and for a date or a time of day alone.
func (l *Line) readTimestamp(text string) int {
	isTimestampByte := func(char byte) bool { return isDigit(char) || strings.IndexByte("-/:.,TZ+", char) >= 0 }
	length := lengthWhile(text, isTimestampByte)
	stamp := text[:length]
	isDate := strings.Count(stamp, "-") >= 2 || strings.Count(stamp, "/") >= 2
	isTime := strings.Count(strings.TrimSuffix(stamp, ":"), ":") >= 2
	// A date without a year looks like a fraction, unless a time of day follows it.
	const shortDate = "01-02 10:00:"
	isShortDate := length == len("01-02") && len(text) >= len(shortDate) && text[8] == ':' && text[11] == ':'
	if !isDate && !isTime && !isShortDate || length < len(text) && isLetter(text[length]) {
		return 0
	}
	l.isLogged = true
	return length
}

var months = strings.Fields("Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec")

// readCapitalised is for a level, for glog's prefix, for "Rank 3:", and for syslog's "Jan  2 10:00:00".
func (l *Line) readCapitalised(text string) int {
	word := text[:lengthWhile(text, isLetter)]
	rest := text[len(word):]
	if named := levelNamed(word); named != noLevel && (rest == "" || strings.IndexByte(": \t|", rest[0]) >= 0) {
		l.setLevel(named)
		return len(word) + loggerNameLength(rest)
	}
	if named := glogLevel(text); named != noLevel {
		// glog ends its prefix with the place in the source, as in "api.py:988] ".
		end := strings.IndexByte(firstBytes(text, maxPrefixLength), ']')
		if end > 0 && isDigit(text[end-1]) && !strings.Contains(text[:end], "[") {
			l.setLevel(named)
			return end + 1
		}
	}
	if slices.Contains(months, word) {
		clock := strings.TrimLeft(rest, " ")
		clock = strings.TrimPrefix(clock[lengthWhile(clock, isDigit):], " ")
		if clock != "" && l.readTimestamp(clock) > 0 {
			return len(text) - len(clock)
		}
	}
	return 0
}

// loggerNameLength measures the ":root:" that follows the level in the default format of Python's logging, or the
// colon alone that follows other levels.
func loggerNameLength(text string) int {
	name, found := strings.CutPrefix(text, ":")
	if !found {
		return 0
	}
	length := lengthWhile(name, isNameByte)
	if length == 0 || !strings.HasPrefix(name[length:], ":") {
		return len(":")
	}
	return length + len("::")
}

// readSeparator is for the marks between the fields of a logger, and for the margin of an exception group.
func (l *Line) readSeparator(text string) int {
	standsAlone := len(text) == 1 || text[1] == ' '
	if standsAlone && (l.isLogged || text[0] == '|') {
		return 1
	}
	return 0
}

// readName is for the names of containers, hosts and loggers, which are known only by what follows them.
func (l *Line) readName(text string) int {
	name := text[:lengthWhile(firstBytes(text, maxPrefixLength), isNameByte)]
	rest := text[len(name):]
	if name == "" {
		return 0
	}
	if strings.EqualFold(name, "rank") || strings.HasPrefix(name, "rank") && isDigit(name[len(name)-1]) {
		return l.readStatedRank(text)
	}
	if length := ncclProcessLength(rest); length > 0 {
		l.isLogged = true
		return len(name) + length
	}
	if l.isLogged {
		if length := l.readLoggerField(text); length > 0 {
			return length
		}
	}

	isNumbered := strings.ContainsAny(name, "0123456789") && strings.ContainsAny(name, "abcdefghijklmnopqrstuvwxyz.")
	afterPadding := strings.TrimLeft(rest, " ")
	_, replica, _ := strings.Cut(name, "/")
	endsInBar := len(afterPadding) < len(rest) && (afterPadding == "|" || strings.HasPrefix(afterPadding, "| "))
	var length int
	switch {
	case endsInBar && !strings.HasSuffix(strings.TrimRight(afterPadding[1:], " "), " |"): // That would be a table.
		length = len(text) - len(afterPadding) + 1 // docker compose: "trainer-1  | "
	case isNumbered && (rest == ":" || strings.HasPrefix(rest, ": ")) && name == strings.ToLower(name):
		length = len(name) + 1 // pdsh: "node01: "
	case replica != "" && lengthWhile(replica, isDigit) == len(replica) && isLetter(name[0]) && isNumbered:
		length = len(name) // TorchX: "trainer/0"
	default:
		return 0
	}
	l.addToSource(name)
	return length
}

// readStatedRank is for "Rank 3:" and "rank3:" before a message.
func (l *Line) readStatedRank(text string) int {
	number := strings.TrimPrefix(text[len("rank"):], " ")
	digits := lengthWhile(number, isDigit)
	if digits == 0 || !strings.HasPrefix(number[digits:], ": ") {
		return 0
	}
	l.setRank(statedRank(text), launcher.StatedRank)
	return len(text) - len(number) + digits + 1
}

// ncclProcessLength measures the ":4711:4711" that NCCL prints after the name of the host.
func ncclProcessLength(text string) int {
	length := lengthWhile(text, func(char byte) bool { return isDigit(char) || char == ':' })
	if strings.Count(text[:length], ":") != 2 || text[0] != ':' || !strings.HasPrefix(text[length:], " [") {
		return 0
	}
	return length
}

// readLoggerField is for one word that a logger has put before a separator, such as its name or a place in the code.
func (l *Line) readLoggerField(text string) int {
	field, rest, _ := strings.Cut(firstBytes(text, maxPrefixLength), " ")
	rest = strings.TrimLeft(rest, " ")
	next := rest[:lengthWhile(rest, isLetter)]
	if !strings.HasPrefix(rest, "- ") && !strings.HasPrefix(rest, "| ") && levelNamed(next) == noLevel {
		return 0
	}
	if strings.HasSuffix(field, ":") || field == "NCCL" {
		return 0
	}
	l.setRank(statedRank(field), launcher.StatedRank)
	return len(field)
}

func isNameByte(char byte) bool {
	return isLetter(char) || isDigit(char) || char == '_' || char == '.' || char == '-' || char == '/'
}

// setLevel keeps the innermost level, since a wrapper may log all lines of its child at a level of its own.
func (l *Line) setLevel(named level) {
	l.level = named
	l.isLogged = true
}

func levelNamed(word string) level {
	switch word {
	case "TRACE", "DEBUG", "INFO":
		return levelInfo
	case "WARN", "WARNING":
		return levelWarning
	case "ERROR", "CRITICAL", "FATAL":
		return levelError
	}
	return noLevel
}

// glogLevel reads the letter with which glog and PyTorch's C++ code begin a line, as in "W0628 " or "E ".
func glogLevel(text string) level {
	if len(text) < 2 || !strings.HasPrefix(text[1+lengthWhile(text[1:], isDigit):], " ") {
		return noLevel
	}
	switch text[0] {
	case 'I':
		return levelInfo
	case 'W':
		return levelWarning
	case 'E', 'F':
		return levelError
	}
	return noLevel
}
