package flightrecorder

import (
	"errors"
	"fmt"
)

// This file checks a pickle before the library decodes it. The library trusts the lengths in a pickle, builds objects
// of the classes that it knows, and has no limit on nesting. A dump needs none of that.

const (
	// maxNesting is twice the depth of a real dump.
	maxNesting = 10
	// maxValues bounds the containers of one pickle, and the values that wait for their container.
	maxValues = 2 << 20
)

// stackEffect is what an instruction does to the stack of the pickle machine.
type stackEffect int

const (
	notPlainData stackEffect = iota
	noEffect
	pushesScalar
	pushesMark
	// makesContainer replaces some values with a new container of them. fillsContainer moves them into the one below.
	makesContainer
	fillsContainer
	stops
)

// sinceMark stands for all the values above the last mark.
const sinceMark = -1

// instruction describes one opcode of the pickle protocols 2 to 5.
type instruction struct {
	effect stackEffect
	// argumentBytes follow the opcode. If isLength is set, they are the number of further bytes.
	argumentBytes int
	isLength      bool
	// values is how many values go into a container.
	values int
}

// instructions has the opcodes for numbers, strings, lists, tuples and dictionaries. Their names are in the comments.
var instructions = [256]instruction{
	0x80: {effect: noEffect, argumentBytes: 1}, // PROTO
	0x95: {effect: noEffect, argumentBytes: 8}, // FRAME
	0x94: {effect: noEffect},                   // MEMOIZE
	'q':  {effect: noEffect, argumentBytes: 1}, // BINPUT
	'r':  {effect: noEffect, argumentBytes: 4}, // LONG_BINPUT
	'.':  {effect: stops},                      // STOP
	'(':  {effect: pushesMark},                 // MARK

	'h':  {effect: pushesScalar, argumentBytes: 1},                 // BINGET
	'j':  {effect: pushesScalar, argumentBytes: 4},                 // LONG_BINGET
	'N':  {effect: pushesScalar},                                   // NONE
	0x88: {effect: pushesScalar},                                   // NEWTRUE
	0x89: {effect: pushesScalar},                                   // NEWFALSE
	'K':  {effect: pushesScalar, argumentBytes: 1},                 // BININT1
	'M':  {effect: pushesScalar, argumentBytes: 2},                 // BININT2
	'J':  {effect: pushesScalar, argumentBytes: 4},                 // BININT
	'G':  {effect: pushesScalar, argumentBytes: 8},                 // BINFLOAT
	0x8a: {effect: pushesScalar, argumentBytes: 1, isLength: true}, // LONG1
	0x8c: {effect: pushesScalar, argumentBytes: 1, isLength: true}, // SHORT_BINUNICODE
	'X':  {effect: pushesScalar, argumentBytes: 4, isLength: true}, // BINUNICODE
	'C':  {effect: pushesScalar, argumentBytes: 1, isLength: true}, // SHORT_BINBYTES
	'B':  {effect: pushesScalar, argumentBytes: 4, isLength: true}, // BINBYTES

	']':  {effect: makesContainer},                    // EMPTY_LIST
	'}':  {effect: makesContainer},                    // EMPTY_DICT
	')':  {effect: makesContainer},                    // EMPTY_TUPLE
	0x85: {effect: makesContainer, values: 1},         // TUPLE1
	0x86: {effect: makesContainer, values: 2},         // TUPLE2
	0x87: {effect: makesContainer, values: 3},         // TUPLE3
	't':  {effect: makesContainer, values: sinceMark}, // TUPLE
	'a':  {effect: fillsContainer, values: 1},         // APPEND
	's':  {effect: fillsContainer, values: 2},         // SETITEM
	'e':  {effect: fillsContainer, values: sinceMark}, // APPENDS
	'u':  {effect: fillsContainer, values: sinceMark}, // SETITEMS
}

const frameOpcode = 0x95

var (
	errCutShort = errors.New("it is a pickle that is damaged or cut short")
	errTooDeep  = fmt.Errorf("it is not a flight recorder dump: it is nested more than %d levels deep", maxNesting)
	errTooMany  = fmt.Errorf("it is a pickle with more than %d containers, or that many items in one", maxValues)
)

// nestingStack is the stack of the pickle machine, with only the depth of each value.
type nestingStack struct {
	depths     []int8
	marks      []int
	containers int
}

// checkPlainData returns an error unless a pickle is whole, and builds only plain data within the limits.
func checkPlainData(data []byte) error {
	var stack nestingStack
	for len(data) > 0 {
		opcode := data[0]
		next := &instructions[opcode]
		if next.effect == notPlainData {
			return errNotPlainData(opcode)
		}
		data = data[1:]
		// Nearly all of a dump is references and small numbers.
		if next.effect == pushesScalar && !next.isLength && len(data) > next.argumentBytes {
			data = data[next.argumentBytes:]
			stack.depths = append(stack.depths, 0)
			continue
		}
		if len(data) < next.argumentBytes {
			return errCutShort
		}
		var length uint64
		if next.isLength || opcode == frameOpcode {
			length = littleEndian(data[:next.argumentBytes])
		}
		data = data[next.argumentBytes:]
		if length > uint64(len(data)) {
			return errCutShort
		}
		if next.isLength {
			data = data[length:]
		}
		if len(stack.depths) > maxValues {
			return errTooMany
		}
		if next.effect == stops {
			return nil
		}
		if err := stack.apply(next); err != nil {
			return err
		}
	}
	return errCutShort
}

func littleEndian(bytes []byte) (number uint64) {
	for i, part := range bytes {
		number |= uint64(part) << (8 * i)
	}
	return number
}

// instructionLength measures the first instruction of a pickle that has passed checkPlainData.
func instructionLength(data []byte) int {
	next := &instructions[data[0]]
	length := 1 + next.argumentBytes
	if next.isLength {
		length += int(littleEndian(data[1:length]))
	}
	return length
}

func errNotPlainData(opcode byte) error {
	const (
		global      = 'c'
		stackGlobal = 0x93
	)
	if opcode != global && opcode != stackGlobal {
		return fmt.Errorf("it is a pickle that is damaged, or holds more than plain data (opcode %#x)", opcode)
	}
	return errors.New("it is not a flight recorder dump: it names a class or a function; nothing was run")
}

func (s *nestingStack) apply(next *instruction) error {
	switch next.effect {
	case pushesScalar:
		s.depths = append(s.depths, 0)
	case pushesMark:
		s.marks = append(s.marks, len(s.depths))
	case makesContainer, fillsContainer:
		return s.moveIntoContainer(next)
	default:
	}
	if len(s.marks) > maxNesting {
		return errTooDeep
	}
	return nil
}

func (s *nestingStack) moveIntoContainer(next *instruction) error {
	start := len(s.depths) - next.values
	if next.values == sinceMark && len(s.marks) > 0 {
		start = s.marks[len(s.marks)-1]
		s.marks = s.marks[:len(s.marks)-1]
	}
	if start < 0 || start > len(s.depths) || start == 0 && next.effect == fillsContainer {
		return errCutShort
	}
	var depth int8 = 1
	for _, inner := range s.depths[start:] {
		depth = max(depth, inner+1)
	}
	s.depths = s.depths[:start]
	if next.effect == makesContainer {
		s.containers++
		s.depths = append(s.depths, depth)
	} else {
		s.depths[start-1] = max(s.depths[start-1], depth)
	}
	switch {
	case depth > maxNesting:
		return errTooDeep
	case s.containers > maxValues:
		return errTooMany
	}
	return nil
}
