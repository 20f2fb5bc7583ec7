package stacks

import (
	"encoding/binary"
	"io"
	"slices"
	"strings"
)

const (
	maxThreads = 16384
	// maxPythonFrames bounds the frames that are read from one process, in all tries together. Corrupt
	// memory can hold a cycle of threads, each with a cycle of frames.
	maxPythonFrames = 1 << 18
	maxString       = 4096
	maxLineTable    = 1 << 20
	// pythonTries is how often a stack is read again when the interpreter changed it under us.
	pythonTries = 12
)

// pythonStack is a thread's Python frames, innermost first, in one run for each native call of the
// interpreter's evaluation loop.
type pythonStack [][]Frame

// pythonReader reads the stacks of a running interpreter. It takes no lock, so it works while the
// GIL is held and on a stopped process, but must check all that it reads.
type pythonReader struct {
	*interpreter
	source io.ReaderAt
	m      *memory
	codes  map[uint64]codeObject
	frames int
	// states has the address of each thread's state by thread id, once the stacks have been read.
	states map[int]uint64
}

func (py *interpreter) newReader(source io.ReaderAt) *pythonReader {
	return &pythonReader{interpreter: py, source: source, states: map[int]uint64{}}
}

type codeObject struct {
	name, file string
	firstLine  int
	lines      []byte
}

// stacks returns the Python stacks by thread id. tids lists the threads that exist, main first.
func (r *pythonReader) stacks(tids []int) (stacks map[int]pythonStack, whole bool) {
	var states []uint64
	whole = r.retry(func() { states = r.threadStates() })
	stacks = map[int]pythonStack{}
	for i, state := range states {
		if r.frames >= maxPythonFrames {
			return stacks, false
		}
		var tid int
		var stack pythonStack
		if !r.retry(func() { tid, stack = r.threadID(state, tids), r.stack(state) }) {
			whole = false
			continue
		}
		if tid == 0 && i == len(states)-1 { // the ids differ in a pid namespace, but the oldest is main
			tid = tids[0]
		}
		if tid != 0 && len(stack) > 0 {
			stacks[tid] = append(stacks[tid], stack...)
			r.states[tid] = state
		}
	}
	return stacks, whole
}

func (r *pythonReader) retry(read func()) bool {
	for range pythonTries {
		if r.m == nil || r.m.bad {
			r.m, r.codes = newMemory(r.source), map[uint64]codeObject{}
		}
		if read(); !r.m.bad {
			return true
		}
	}
	return false
}

func (r *pythonReader) threadStates() (states []uint64) {
	interp, seen := r.m.u64(r.runtime+r.interpreters), map[uint64]bool{0: true}
	for n := 0; interp != 0 && n < maxThreads; n++ {
		for state := r.m.u64(interp + r.threads); !seen[state] && len(states) < maxThreads; state = r.m.u64(state + r.nextThread) {
			states, seen[state] = append(states, state), true
		}
		interp = r.m.u64(interp + r.nextInterpreter)
	}
	return states
}

// threadID returns the kernel's id for a thread state, or 0. Old interpreters do not store it, and
// some keep the parent's after a fork, so the C library's copy is the second source.
func (r *pythonReader) threadID(state uint64, tids []int) int {
	if tid := int(r.m.u64(state + r.tid)); r.tid != 0 && slices.Contains(tids, tid) {
		return tid
	}
	if tid := int(newMemory(r.source).u32(r.m.u64(state+r.pthread) + pthreadTID)); slices.Contains(tids, tid) {
		return tid
	}
	return 0
}

func (r *pythonReader) stack(state uint64) (stack pythonStack) {
	const ownedByC = 3 // this and higher owners mark the shim at the entry into the evaluation loop
	frame := r.m.u64(state + r.frame)
	if frame != 0 && (r.minor == 11 || r.minor == 12) {
		frame = r.m.u64(frame + r.frameInCFrame)
	}
	var run []Frame
	seen := map[uint64]bool{}
	for n := 0; frame != 0 && n < maxFrames && !r.m.bad; n, frame = n+1, r.m.u64(frame+r.previous) {
		if r.frames++; r.frames > maxPythonFrames {
			break
		}
		// Frames are reused, so pages that were read at different moments can link them in a circle.
		r.m.bad, seen[frame] = seen[frame], true
		shim := r.minor >= 12 && r.m.u8(frame+r.owner) >= ownedByC
		if !shim {
			run = append(run, r.readFrame(frame))
		}
		if entry := shim || r.minor <= 10 || r.minor == 11 && r.m.u8(frame+r.owner) != 0; entry && len(run) > 0 {
			stack, run = append(stack, run), nil
		}
	}
	if len(run) > 0 {
		stack = append(stack, run)
	}
	return stack
}

func (r *pythonReader) readFrame(frame uint64) Frame {
	address := r.m.u64(frame+r.code) &^ 3 // from 3.14 on the low bits are tags
	code := r.readCode(address)
	var line int
	switch instruction := frame + r.instruction; r.minor {
	case 9:
		line = lineIn39(code.lines, int(int32(r.m.u32(instruction))))
	case 10:
		line = lineIn310(code.lines, 2*int(int32(r.m.u32(instruction))))
	default:
		start := address + r.bytecode
		if r.freeThreaded && r.copies != 0 {
			start = r.m.u64(r.m.u64(address+r.copies) + 8 + 8*uint64(r.m.u32(frame+r.copyIndex)))
		}
		line = lineIn311(code.lines, int(int64(r.m.u64(instruction)-start)))
	}
	return Frame{Function: code.name, File: code.file, Line: code.firstLine + line, address: frame}
}

func (r *pythonReader) readCode(address uint64) codeObject {
	code, known := r.codes[address]
	if known {
		return code
	}
	if r.m.u64(address+r.size-8) != r.codeType { // an object's type is the word before its size
		r.m.bad = true
		return code
	}
	code = codeObject{
		name: r.readString(r.m.u64(address + r.name)), file: r.readString(r.m.u64(address + r.file)),
		firstLine: int(int32(r.m.u32(address + r.firstLine))),
	}
	lines := r.m.u64(address + r.lines)
	code.lines = make([]byte, min(r.m.u64(lines+r.size), maxLineTable))
	r.m.read(lines+r.bytes, code.lines)
	r.codes[address] = code
	return code
}

func (r *pythonReader) readString(address uint64) string {
	state := r.m.u32(address+r.stringState) >> 2
	if r.freeThreaded && r.minor >= 14 { // the first field takes a whole byte there
		state >>= 6
	}
	width, compact, ascii := uint64(state&7), state&8 != 0, state&16 != 0
	if width != 1 && width != 2 && width != 4 {
		r.m.bad = true
		return ""
	}
	start := address + r.compactData
	switch {
	case !compact: // a subclass of str
		start = r.m.u64(start)
	case ascii:
		start = address + r.asciiData
	}
	data := make([]byte, width*min(r.m.u64(address+r.size), maxString))
	r.m.read(start, data)
	var text strings.Builder
	for unit := range slices.Chunk(data, int(width)) {
		var point [4]byte
		copy(point[:], unit)
		text.WriteRune(rune(binary.LittleEndian.Uint32(point[:])))
	}
	return text.String()
}
