package stacks

import (
	"errors"
	"fmt"
	"path"
	"strings"
)

// layout holds the offsets of the fields of CPython's structures that lead to its stacks, on 64-bit
// Linux. Those of an interpreter are the same in all its patch releases.
type layout struct {
	minor        int
	freeThreaded bool

	interpreters                uint64 // in the runtime
	nextInterpreter, threads    uint64 // in an interpreter
	nextThread, pthread, tid    uint64 // in a thread state; tid is 0 before 3.11
	frame                       uint64 // in a thread state; in 3.11 and 3.12 it leads to a _PyCFrame,
	frameInCFrame               uint64 // and this from there to the frame
	previous, code, instruction uint64 // in a frame
	owner                       uint64 // in a frame; in 3.11 the flag is_entry
	copyIndex, copies           uint64 // in a frame and in a code object: per-thread bytecode

	file, name, firstLine, lines, bytecode uint64 // in a code object
	size, bytes                            uint64 // in a bytes object; size is a string's length too
	stringState, asciiData, compactData    uint64 // in a string

	// These lead to the few objects that explain a stack.
	sysDict    uint64 // in an interpreter: the variables of the module sys
	locals     uint64 // in a frame: the values of the local variables
	localNames uint64 // in a code object: the tuple of their names
	tupleItems uint64 // in a tuple
}

// layouts covers the versions that do not describe themselves.
var layouts = map[int]layout{
	9: {
		interpreters: 32, threads: 8, nextThread: 8, pthread: 176, frame: 24,
		previous: 24, code: 32, instruction: 104, file: 104, name: 112, firstLine: 40, lines: 120,
		size: 16, bytes: 32, stringState: 32, asciiData: 48, compactData: 72,
		sysDict: 872, locals: 360, localNames: 72, tupleItems: 24,
	},
	10: {
		interpreters: 32, threads: 8, nextThread: 8, pthread: 176, frame: 24,
		previous: 24, code: 32, instruction: 96, file: 104, name: 112, firstLine: 40, lines: 120,
		size: 16, bytes: 32, stringState: 32, asciiData: 48, compactData: 72,
		sysDict: 872, locals: 352, localNames: 72, tupleItems: 24,
	},
	11: {
		interpreters: 40, threads: 16, nextThread: 8, pthread: 152, tid: 160, frame: 56, frameInCFrame: 8,
		previous: 48, code: 32, instruction: 56, owner: 68,
		file: 112, name: 120, firstLine: 72, lines: 136, bytecode: 184,
		size: 16, bytes: 32, stringState: 32, asciiData: 48, compactData: 72,
		sysDict: 904, locals: 72, localNames: 96, tupleItems: 24,
	},
	12: {
		interpreters: 40, threads: 72, nextThread: 8, pthread: 136, tid: 144, frame: 56,
		previous: 8, code: 0, instruction: 56, owner: 70,
		file: 112, name: 120, firstLine: 68, lines: 136, bytecode: 192,
		size: 16, bytes: 32, stringState: 32, asciiData: 40, compactData: 56,
		sysDict: 352, locals: 72, localNames: 96, tupleItems: 24,
	},
}

// debugOffsets covers the versions whose runtime starts with a _Py_DebugOffsets. Each number is the
// place in that structure where the real offset stands.
var debugOffsets = map[int]layout{
	13: {
		interpreters: 40, nextInterpreter: 64, threads: 72, nextThread: 168, frame: 184, pthread: 192, tid: 200,
		previous: 232, code: 240, instruction: 248, owner: 264,
		file: 280, name: 288, lines: 304, firstLine: 312, bytecode: 344,
		size: 520, bytes: 528, stringState: 544, asciiData: 560,
		sysDict: 96, locals: 256, localNames: 328, tupleItems: 408,
	},
	14: {
		interpreters: 40, nextInterpreter: 64, threads: 72, nextThread: 192, frame: 208, pthread: 216, tid: 224,
		previous: 256, code: 264, instruction: 272, owner: 288, copyIndex: 304, copies: 392,
		file: 320, name: 328, lines: 344, firstLine: 352, bytecode: 384,
		size: 600, bytes: 608, stringState: 624, asciiData: 640,
		sysDict: 104, locals: 280, localNames: 368, tupleItems: 456,
	},
}

// interpreter is a CPython runtime in another process.
type interpreter struct {
	layout
	runtime, codeType uint64
	module            *module
}

var errNoPython = errors.New("not a Python process")

// findInterpreter looks in the executable and in any libpython.
func findInterpreter(s *space) (*interpreter, error) {
	for _, code := range s.mappings {
		if !code.executable || code.path != s.exe && !strings.HasPrefix(path.Base(code.path), "libpython") {
			continue
		}
		where := s.locate(code.start)
		if where.module == nil {
			continue
		}
		symbols := where.module.exported("_PyRuntime", "PyCode_Type", "Py_Version", "Py_NewRef", "PyFrame_GetCode")
		if symbols["_PyRuntime"] == 0 {
			continue
		}
		bias := code.start - where.address
		py := &interpreter{runtime: bias + symbols["_PyRuntime"], codeType: bias + symbols["PyCode_Type"], module: where.module}
		minor := 8
		switch { // before 3.11 the newest function tells the version
		case symbols["Py_Version"] != 0:
			minor = int(s.memory.u8(bias + symbols["Py_Version"] + 2))
		case symbols["Py_NewRef"] != 0:
			minor = 10
		case symbols["PyFrame_GetCode"] != 0:
			minor = 9
		}
		var err error
		py.layout, err = findLayout(s.memory, py.runtime, minor)
		return py, err
	}
	return nil, errNoPython
}

func findLayout(m *memory, runtime uint64, minor int) (layout, error) {
	l, known := layouts[minor]
	if !known {
		if l, known = debugOffsets[minor]; !known || !strings.HasPrefix(m.cString(runtime, 8), "xdebugpy") {
			return layout{minor: minor}, fmt.Errorf("cannot read Python 3.%d from outside, only 3.9 to 3.14", minor)
		}
		for _, field := range []*uint64{
			&l.interpreters, &l.nextInterpreter, &l.threads, &l.nextThread, &l.frame, &l.pthread, &l.tid,
			&l.previous, &l.code, &l.instruction, &l.owner, &l.copyIndex, &l.copies,
			&l.file, &l.name, &l.lines, &l.firstLine, &l.bytecode, &l.size, &l.bytes, &l.stringState, &l.asciiData,
			&l.sysDict, &l.locals, &l.localNames, &l.tupleItems,
		} {
			if *field != 0 {
				*field = m.u64(runtime + *field)
			}
		}
		l.freeThreaded, l.compactData = m.u64(runtime+16) != 0, l.asciiData+16
	}
	l.minor = minor
	return l, nil
}
