package joblog

import (
	"hash/maphash"
	"slices"
	"strconv"
	"strings"
)

// This file finds the general shape of a step in a line of any trainer: a number by a word such as "step" or "epoch",
// beside a loss or a rate. shapehistory.go checks whether that number rises.

// maxCounters is how many counters of one line are followed.
const maxCounters = 4

// counter is a number with the kind of the word that names it.
type counter struct {
	kind  wordKind
	value float64
}

// shape holds the counters, the loss and the rate that were found in one line.
type shape struct {
	counters     [maxCounters]counter
	counterCount int
	// names is a hash of the line's first name and of its counters' names. It tells one kind of line from another.
	names uint64
	// figureCount counts the figures, which are the numbers that have a name and a decimal point.
	figureCount int

	hasLoss bool
	hasRate bool
	// hasStepRate means that the rate is one of steps, so that a counter without a name may be taken to count them.
	hasStepRate bool
	// isEvaluation means that a word such as "eval" comes before the counters.
	isEvaluation bool
	// isRetryLine means that a word such as "retry" comes before the counters or the loss. mentionsWaiting means that
	// such a word stands anywhere in the line.
	isRetryLine     bool
	mentionsWaiting bool
}

// strength says what the line proves if one of its counters rises. A rate may be that of any loop, as a bar may.
func (s shape) strength() Strength {
	// A line of many figures is taken for a trainer's, even if their names are unknown.
	const manyFigures = 4
	var strength Strength
	switch {
	case s.counterCount == 0 || s.isRetryLine:
		return Nothing
	case s.hasLoss:
		strength = Step
	case !s.mentionsWaiting && (s.hasStepRate || s.hasNamedCounter() && (s.hasRate || s.figureCount >= manyFigures)):
		strength = Bar
	default:
		return Nothing
	}
	if s.isEvaluation {
		return OtherCounter
	}
	return strength
}

func (s shape) hasNamedCounter() bool {
	return slices.ContainsFunc(s.counters[:s.counterCount], func(c counter) bool { return c.kind != fraction })
}

// hasOnlyCounter reports whether the line has a counter and no figures, as in "Epoch 3/100". Its figures may follow.
func (s shape) hasOnlyCounter() bool {
	return s.hasNamedCounter() && s.figureCount == 0 && !s.hasLoss && !s.mentionsWaiting
}

// shapeScanner goes through the names and the numbers of one line.
type shapeScanner struct {
	shape
	text string
	// name is the last name, until a number has followed it. nameEnd is the position after that name.
	name     string
	nameKind wordKind
	nameEnd  int
	// number is the last number, and numberEnd the position after it. numberBefore is set if that number stands just
	// before the last name, as in "100 steps", and has no name of its own.
	number        number
	numberEnd     int
	numberIsNamed bool
	numberBefore  bool
	// The figure of a loss may stand anywhere, as in "loss at step 40 was 3.15", or "3.15 avg loss".
	mentionsLoss bool
	hasDecimal   bool
}

// number is a number as it is written.
type number struct {
	text       string
	isFraction bool
}

func (n number) isDecimal() bool { return strings.Contains(n.text, ".") }
func (n number) isZero() bool    { return strings.Trim(n.text, "0.") == "" }

func (n number) value() float64 {
	value, _ := strconv.ParseFloat(strings.ReplaceAll(n.text, ",", ""), 64)
	return value
}

func shapeOf(text string) shape {
	s := shapeScanner{text: text}
	for position := 0; position < len(text); {
		switch char := text[position]; {
		case isLetter(char):
			position = s.readName(position)
		case isDigit(char):
			position = s.readNumber(position)
		case char == '[':
			position = s.readBracket(position)
		default:
			position++
		}
	}
	s.endNameWithoutNumber()
	s.hasLoss = s.hasLoss || s.mentionsLoss && s.hasDecimal
	return s.shape
}

// readBracket reads the "[12]" or "[1,  2000]" in which some trainers give their counters no name. It returns the
// position after that, or after the bracket alone if it holds anything else.
func (s *shapeScanner) readBracket(start int) (end int) {
	inside := s.text[start+1:]
	inside = inside[:lengthWhile(inside, func(char byte) bool { return isDigit(char) || char == ',' || char == ' ' })]
	end = start + 1 + len(inside)
	isIndex := start > 0 && isLetter(s.text[start-1])
	if !strings.HasPrefix(s.text[end:], "]") || s.nameKind != otherWord || isIndex || s.hasLoss {
		return start + 1
	}
	for digits := range strings.SplitSeq(inside, ",") {
		s.number = number{text: strings.TrimSpace(digits)}
		s.addCounter(fraction, "[")
	}
	return end
}

// readName reads the name at a position, and returns the position after it.
func (s *shapeScanner) readName(start int) (end int) {
	end = start + lengthWhile(s.text[start:], isLetter)
	for end+1 < len(s.text) && isWordSeparator(s.text[end]) && isLetter(s.text[end+1]) {
		end += 1 + lengthWhile(s.text[end+1:], isLetter)
	}
	name := s.text[start:end]
	if s.name != "" && (name == "is" || name == "of") && start == s.nameEnd+1 { // As in "loss is 2.3".
		s.nameEnd = end
		return end
	}
	if s.nameKind == lossWord && (name == "nan" || name == "inf" || name == "tensor" || name == "NaN") {
		s.hasLoss = true
	}
	s.endNameWithoutNumber()
	if s.nameEnd == 0 {
		s.addName(name)
	}
	s.name = name
	s.nameKind = kindOfName(name)
	s.nameEnd = end
	s.numberBefore = s.numberEnd > 0 && start-s.numberEnd <= 1

	switch {
	case strings.EqualFold(name, "loss") || strings.EqualFold(name, "score"):
		s.mentionsLoss = true
	case s.nameKind == waitingWord:
		s.readWaitingWord()
	case s.nameKind == evaluationWord && s.counterCount == 0:
		s.isEvaluation = true
	case s.numberBefore && s.text[start-1] == '/' && isTimeUnit(name): // The rate has no name, as in "261.42/s".
		s.nameKind = rateWord
	}
	return end
}

// readWaitingWord takes the last name, which is a word such as "retry". With a number of its own, the word may be only
// a figure of a step, as in "retries: 0", or its label, as in "[attempt 1]". Lines of different attempts are not
// compared.
func (s *shapeScanner) readWaitingWord() {
	after := strings.TrimLeft(s.text[s.nameEnd:], " :=")
	digits := after[:lengthWhile(after, isDigit)]
	if digits != "" && s.counterCount == 0 && strings.EqualFold(s.name, "attempt") {
		s.addName(digits)
		return
	}
	s.mentionsWaiting = true
	isFigure := digits != "" && s.counterCount > 0
	s.isRetryLine = s.isRetryLine || !isFigure && (!s.hasLoss || s.counterCount == 0)
}

// endNameWithoutNumber gives the last name the number before it, if no number has followed the name.
func (s *shapeScanner) endNameWithoutNumber() {
	isFreeInteger := !s.numberIsNamed && !s.number.isDecimal()
	fits := s.nameKind == rateWord || s.nameKind == lossWord && s.number.isDecimal() ||
		s.nameKind.isCounter() && isFreeInteger
	if s.name != "" && s.numberBefore && fits {
		s.pairNameWithNumber()
	}
	s.name = ""
	s.nameKind = otherWord
}

// readNumber reads the number at a position, and returns the position after it.
func (s *shapeScanner) readNumber(start int) (end int) {
	// The gap leaves room for padding, as in "step      40", or in a table.
	const maxGap = 32
	gap := s.text[s.nameEnd:start]
	isNamed := s.name != "" && len(gap) <= maxGap && strings.Trim(gap, " \t:=#'\"[]()|.>-") == ""
	if !isNamed || s.nameKind == rateWord && s.numberBefore && !strings.ContainsAny(gap, ":=") {
		isNamed = false
		s.endNameWithoutNumber()
	}

	s.number, end = numberAt(s.text, start)
	s.numberEnd = end
	isSeconds := start > 1 && s.text[start-1] == ':' && isDigit(s.text[start-2])
	s.hasDecimal = s.hasDecimal || s.number.isDecimal() && !isSeconds
	s.numberIsNamed = isNamed && s.nameKind != otherWord
	if isNamed {
		s.pairNameWithNumber()
	}
	if s.number.isFraction && !s.numberIsNamed {
		s.addCounter(fraction, "/")
	}
	s.name = ""
	s.nameKind = otherWord
	return end
}

// numberAt reads "40", "1,000", "3.15", "1e-4" or "50/6672". The text of a fraction is its first number.
func numberAt(text string, start int) (n number, end int) {
	end = start + lengthWhile(text[start:], isDigit)
	for strings.HasPrefix(text[end:], ",") && lengthWhile(text[end+1:], isDigit) == 3 {
		end += len(",000")
	}
	if strings.HasPrefix(text[end:], ".") && lengthWhile(text[end+1:], isDigit) > 0 {
		end += 1 + lengthWhile(text[end+1:], isDigit)
	}
	n.text = text[start:end]
	if hasAnyPrefix(text[end:], "e-", "e+") {
		return n, end + len("e-") + lengthWhile(text[end+len("e-"):], isDigit)
	}
	total, hasSlash := strings.CutPrefix(strings.TrimLeft(text[end:], " "), "/")
	total = strings.TrimLeft(total, " ")
	digits := lengthWhile(total, isDigit)
	if !hasSlash || digits == 0 {
		return n, end
	}
	isDate := strings.HasPrefix(total[digits:], "/")
	n.isFraction = !isDate && !n.isDecimal()
	return n, len(text) - len(total) + lengthWhile(total, func(char byte) bool { return isDigit(char) || char == '/' })
}

func (s *shapeScanner) pairNameWithNumber() {
	if s.number.isDecimal() {
		s.figureCount++
	}
	switch {
	case s.nameKind == lossWord:
		s.hasLoss = true
	case s.nameKind == rateWord:
		s.hasRate = s.hasRate || !s.number.isZero()
		s.hasStepRate = s.hasRate && (s.hasStepRate || strings.Contains(s.name, "step"))
	case s.nameKind == epochWord, s.nameKind.isCounter() && !s.number.isDecimal():
		s.addCounter(s.nameKind, s.name)
	}
}

// addCounter adds the last number as a counter. What follows a word such as "retry" may count the retries.
func (s *shapeScanner) addCounter(kind wordKind, name string) {
	if s.counterCount < maxCounters && !s.mentionsWaiting {
		s.counters[s.counterCount] = counter{kind: kind, value: s.number.value()}
		s.counterCount++
		s.addName(name)
	}
}

func (s *shapeScanner) addName(name string) { s.names = s.names*31 + maphash.String(hashSeed, name) }
