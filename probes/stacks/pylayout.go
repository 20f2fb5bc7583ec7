package stacks

import (
	"fmt"
	"strings"
)

// pythonLayout holds the offsets of fields in CPython's structures, on 64-bit Linux. The offsets are the same in all
// patch releases of one minor version.
type pythonLayout struct {
	// minor is 12 for Python 3.12.
	minor int
	// freeThreaded means that the interpreter was built without the GIL.
	freeThreaded bool

	runtime     runtimeOffsets
	interpreter interpreterOffsets
	thread      threadOffsets
	frame       frameOffsets
	code        codeOffsets
	object      objectOffsets
	str         strOffsets
}

// runtimeOffsets describes _PyRuntimeState, where all reading begins.
type runtimeOffsets struct {
	firstInterpreter uint64 // the head of the list of interpreters, which has the newest first
}

// interpreterOffsets describes PyInterpreterState.
type interpreterOffsets struct {
	next        uint64
	firstThread uint64 // the head of the list of thread states, which has the newest first
	sysDict     uint64 // the variables of the module sys
}

// threadOffsets describes PyThreadState.
type threadOffsets struct {
	next          uint64
	pthread       uint64 // the C library's pthread_t
	tid           uint64 // the kernel's thread id; 0 before 3.11, which has no such field
	frame         uint64 // the innermost frame; in 3.11 and 3.12 a _PyCFrame
	frameInCFrame uint64 // the innermost frame, within that _PyCFrame
}

// frameOffsets describes _PyInterpreterFrame, and before 3.11 PyFrameObject.
type frameOffsets struct {
	previous    uint64 // the calling frame
	code        uint64
	instruction uint64
	owner       uint64 // in 3.11 the flag is_entry
	copyIndex   uint64 // which of the code object's copies of the bytecode the frame executes
	locals      uint64 // the values of the local variables
}

// codeOffsets describes PyCodeObject.
type codeOffsets struct {
	file       uint64
	name       uint64
	firstLine  uint64
	lineTable  uint64
	bytecode   uint64
	copies     uint64 // the array of per-thread copies of the bytecode, in a free-threaded 3.14
	localNames uint64 // the tuple of the names of the local variables
}

// objectOffsets describes PyVarObject, PyBytesObject and PyTupleObject.
type objectOffsets struct {
	size       uint64 // the length of a bytes, a str or a tuple, and so the end of every object's header
	bytesData  uint64
	tupleItems uint64
}

// strOffsets describes PyUnicodeObject.
type strOffsets struct {
	state       uint64 // the bit fields that say how the characters are stored
	asciiData   uint64 // the characters of a compact ASCII string
	compactData uint64 // the characters of another compact string, or else the pointer to the characters
}

// fixedLayouts covers the versions that do not describe themselves.
var fixedLayouts = map[int]pythonLayout{
	9: {
		runtime:     runtimeOffsets{firstInterpreter: 32},
		interpreter: interpreterOffsets{firstThread: 8, sysDict: 872},
		thread:      threadOffsets{next: 8, pthread: 176, frame: 24},
		frame:       frameOffsets{previous: 24, code: 32, instruction: 104, locals: 360},
		code:        codeOffsets{file: 104, name: 112, firstLine: 40, lineTable: 120, localNames: 72},
		object:      objectOffsets{size: 16, bytesData: 32, tupleItems: 24},
		str:         strOffsets{state: 32, asciiData: 48, compactData: 72},
	},
	10: {
		runtime:     runtimeOffsets{firstInterpreter: 32},
		interpreter: interpreterOffsets{firstThread: 8, sysDict: 872},
		thread:      threadOffsets{next: 8, pthread: 176, frame: 24},
		frame:       frameOffsets{previous: 24, code: 32, instruction: 96, locals: 352},
		code:        codeOffsets{file: 104, name: 112, firstLine: 40, lineTable: 120, localNames: 72},
		object:      objectOffsets{size: 16, bytesData: 32, tupleItems: 24},
		str:         strOffsets{state: 32, asciiData: 48, compactData: 72},
	},
	11: {
		runtime:     runtimeOffsets{firstInterpreter: 40},
		interpreter: interpreterOffsets{firstThread: 16, sysDict: 904},
		thread:      threadOffsets{next: 8, pthread: 152, tid: 160, frame: 56, frameInCFrame: 8},
		frame:       frameOffsets{previous: 48, code: 32, instruction: 56, owner: 68, locals: 72},
		code: codeOffsets{
			file: 112, name: 120, firstLine: 72, lineTable: 136, bytecode: 184, localNames: 96,
		},
		object: objectOffsets{size: 16, bytesData: 32, tupleItems: 24},
		str:    strOffsets{state: 32, asciiData: 48, compactData: 72},
	},
	12: {
		runtime:     runtimeOffsets{firstInterpreter: 40},
		interpreter: interpreterOffsets{firstThread: 72, sysDict: 352},
		thread:      threadOffsets{next: 8, pthread: 136, tid: 144, frame: 56},
		frame:       frameOffsets{previous: 8, code: 0, instruction: 56, owner: 70, locals: 72},
		code: codeOffsets{
			file: 112, name: 120, firstLine: 68, lineTable: 136, bytecode: 192, localNames: 96,
		},
		object: objectOffsets{size: 16, bytesData: 32, tupleItems: 24},
		str:    strOffsets{state: 32, asciiData: 40, compactData: 56},
	},
}

// debugOffsetsLayouts covers the versions whose runtime begins with a _Py_DebugOffsets. Each number is the position in
// that structure at which the real offset is stored.
var debugOffsetsLayouts = map[int]pythonLayout{
	13: {
		runtime:     runtimeOffsets{firstInterpreter: 40},
		interpreter: interpreterOffsets{next: 64, firstThread: 72, sysDict: 96},
		thread:      threadOffsets{next: 168, pthread: 192, tid: 200, frame: 184},
		frame:       frameOffsets{previous: 232, code: 240, instruction: 248, owner: 264, locals: 256},
		code: codeOffsets{
			file: 280, name: 288, firstLine: 312, lineTable: 304, bytecode: 344, localNames: 328,
		},
		object: objectOffsets{size: 520, bytesData: 528, tupleItems: 408},
		str:    strOffsets{state: 544, asciiData: 560},
	},
	14: {
		runtime:     runtimeOffsets{firstInterpreter: 40},
		interpreter: interpreterOffsets{next: 64, firstThread: 72, sysDict: 104},
		thread:      threadOffsets{next: 192, pthread: 216, tid: 224, frame: 208},
		frame: frameOffsets{
			previous: 256, code: 264, instruction: 272, owner: 288, copyIndex: 304, locals: 280,
		},
		code: codeOffsets{
			file: 320, name: 328, firstLine: 352, lineTable: 344, bytecode: 384, copies: 392, localNames: 368,
		},
		object: objectOffsets{size: 600, bytesData: 608, tupleItems: 456},
		str:    strOffsets{state: 624, asciiData: 640},
	},
}

// findLayout returns the layout of the runtime at an address. Even with an error, the layout has its minor version.
func findLayout(memory *remoteMemory, runtime uint64, minor int) (pythonLayout, error) {
	const (
		debugOffsetsCookie   = "xdebugpy"
		freeThreadedPosition = 16
		// compactHeaderGrowth is how much larger PyCompactUnicodeObject is than PyASCIIObject.
		compactHeaderGrowth = 16
	)
	if layout, known := fixedLayouts[minor]; known {
		layout.minor = minor
		return layout, nil
	}
	layout, known := debugOffsetsLayouts[minor]
	if !known || !strings.HasPrefix(memory.cString(runtime, len(debugOffsetsCookie)), debugOffsetsCookie) {
		const message = "cannot read the stacks of Python 3.%d; stepwatch supports 3.9 to 3.14"
		return pythonLayout{minor: minor}, fmt.Errorf(message, minor)
	}
	for _, offset := range layout.describedOffsets() {
		if *offset != 0 {
			*offset = memory.u64(runtime + *offset)
		}
	}
	layout.minor = minor
	layout.freeThreaded = memory.u64(runtime+freeThreadedPosition) != 0
	layout.str.compactData = layout.str.asciiData + compactHeaderGrowth
	return layout, nil
}

// describedOffsets lists the offsets that a _Py_DebugOffsets can hold.
func (l *pythonLayout) describedOffsets() []*uint64 {
	return []*uint64{
		&l.runtime.firstInterpreter,
		&l.interpreter.next, &l.interpreter.firstThread, &l.interpreter.sysDict,
		&l.thread.next, &l.thread.pthread, &l.thread.tid, &l.thread.frame,
		&l.frame.previous, &l.frame.code, &l.frame.instruction, &l.frame.owner, &l.frame.copyIndex, &l.frame.locals,
		&l.code.file, &l.code.name, &l.code.firstLine, &l.code.lineTable, &l.code.bytecode, &l.code.copies,
		&l.code.localNames,
		&l.object.size, &l.object.bytesData, &l.object.tupleItems,
		&l.str.state, &l.str.asciiData,
	}
}
