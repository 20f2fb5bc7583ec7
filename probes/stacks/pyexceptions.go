package stacks

import (
	"fmt"
	"io"
	"strconv"
	"strings"
)

// This file reads the exception that has ended a script, and the exception that a thread is handling.

// uncaughtException describes sys.last_value, where the interpreter keeps the exception that has ended the script.
func (r objectReader) uncaughtException(runtime uint64) string {
	// The main interpreter is the oldest, and so the last in the list.
	interpreterState := r.memory.u64(runtime + r.layout.runtime.firstInterpreter)
	for range maxThreads {
		next := r.memory.u64(interpreterState + r.layout.interpreter.next)
		if next == 0 {
			break
		}
		interpreterState = next
	}
	sysDict := r.memory.u64(interpreterState + r.layout.interpreter.sysDict)
	return r.describeException(r.dictItem(sysDict, "last_value"))
}

// confirmedText returns the text that read finds, if a second reading of the memory gives the same. The job runs on
// while it is read, so it may free an object and put other data in its place.
func confirmedText(layout *pythonLayout, source io.ReaderAt, read func(objectReader) string) string {
	text := read(objectReader{layout: layout, memory: newRemoteMemory(source)})
	if text == "" || text != read(objectReader{layout: layout, memory: newRemoteMemory(source)}) {
		return ""
	}
	return text
}

// excInfoOffsets leads from a thread state to a list of _PyErr_StackItem. The list has one item for the thread, and
// one for each running generator.
type excInfoOffsets struct {
	firstItem    uint64 // in the thread state
	value        uint64 // in an item
	previousItem uint64 // in an item
}

func excInfoOffsetsOf(minor int) excInfoOffsets {
	switch {
	case minor <= 10:
		return excInfoOffsets{firstItem: 144, value: 8, previousItem: 24}
	case minor == 12:
		return excInfoOffsets{firstItem: 104, value: 0, previousItem: 8}
	}
	return excInfoOffsets{firstItem: 120, value: 0, previousItem: 8}
}

// handledException describes the error that a thread is handling. SystemExit and KeyboardInterrupt do not count as
// errors.
func (r objectReader) handledException(threadState uint64) string {
	if threadState == 0 {
		return ""
	}
	offsets := excInfoOffsetsOf(r.layout.minor)
	item := r.memory.u64(threadState + offsets.firstItem)
	for count := 0; item != 0 && count < maxItems; count++ {
		if value := r.memory.u64(item + offsets.value); r.isInstance(value, "Exception") {
			return r.describeException(value)
		}
		item = r.memory.u64(item + offsets.previousItem)
	}
	return ""
}

// describeException describes an exception on one line, as "Type: message". It runs none of the program's code,
// so the message is built from the exception's arguments even if its class has its own __str__.
func (r objectReader) describeException(object uint64) string {
	const args = 8
	if !r.isInstance(object, "BaseException") {
		return ""
	}
	var parts []string
	for _, argument := range r.tuple(r.field(object, args)) {
		if number, ok := r.smallInt(argument); ok {
			parts = append(parts, strconv.Itoa(number))
		} else if text := r.str(argument); text != "" {
			parts = append(parts, text)
		}
	}
	message := strings.Join(parts, ", ")
	switch {
	case len(parts) == 1 && r.isInstance(object, "KeyError"):
		message = "'" + message + "'"
	case len(parts) == 2 && r.isInstance(object, "OSError"):
		message = fmt.Sprintf("[Errno %s] %s%s", parts[0], parts[1], r.osErrorFile(object))
	}
	line := fmt.Sprintf("%.*s", maxExceptionLength, r.className(r.classOf(object))+": "+message)
	return strings.Join(strings.Fields(line), " ")
}

// osErrorFile returns the end of an OSError's message, which names the error's file if there is one.
func (r objectReader) osErrorFile(object uint64) string {
	filename := uint64(64)
	if r.layout.minor >= 11 { // Exceptions have one more field, for their notes.
		filename += 8
	}
	if name := r.str(r.field(object, filename)); name != "" {
		return ": '" + name + "'"
	}
	return ""
}
