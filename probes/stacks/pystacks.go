package stacks

import (
	"io"
	"slices"
)

// The memory of an interpreter may be corrupt, or may change while it is read, so everything has a bound.
const (
	maxThreads = 16384
	// maxPythonFrames bounds the frames that are read from one process, in all tries together. Corrupt memory can hold
	// a cycle of threads, each with a cycle of frames.
	maxPythonFrames  = 1 << 18
	maxLineTableSize = 1 << 20
	// maxTries is how often a stack is read if the interpreter keeps changing it meanwhile.
	maxTries = 12
)

// referenceTagBits are the low bits of a frame's references to objects, which are tags from 3.14 on.
const referenceTagBits = 3

// pythonStack is a thread's Python frames, innermost first. It has one group of frames for each native call of the
// interpreter's evaluation loop.
type pythonStack [][]Frame

// codeObject is what a frame needs of a PyCodeObject.
type codeObject struct {
	name      string
	file      string
	firstLine int
	lineTable []byte
}

// pythonStackReader reads the stacks of a running interpreter. It takes no lock, so it works while the GIL is held and
// on a stopped process, but it must check all that it reads. A check that fails sets memory.failed, and the read is
// then tried again.
type pythonStackReader struct {
	python *interpreter
	layout *pythonLayout
	memory *remoteMemory
	// codeObjects caches the code objects by their addresses.
	codeObjects map[uint64]codeObject
	framesRead  int
	// threadStates has the address of each PyThreadState by thread id, once the stacks have been read.
	threadStates map[int]uint64
}

func newPythonStackReader(python *interpreter, memory io.ReaderAt) *pythonStackReader {
	return &pythonStackReader{
		python:       python,
		layout:       &python.layout,
		memory:       newRemoteMemory(memory),
		codeObjects:  map[uint64]codeObject{},
		threadStates: map[int]uint64{},
	}
}

// readStacks returns the Python stacks by thread id. tids lists the threads that exist, the main thread first.
// All ids are those by which the process itself knows its threads.
func (r *pythonStackReader) readStacks(tids []int) (stacks map[int]pythonStack, complete bool) {
	var states []uint64
	complete = r.retry(func() { states = r.listThreadStates() })
	stacks = map[int]pythonStack{}
	for i, state := range states {
		if r.framesRead >= maxPythonFrames {
			return stacks, false
		}
		var tid int
		var stack pythonStack
		succeeded := r.retry(func() {
			tid = r.threadID(state, tids)
			stack = r.readStack(state)
		})
		if !succeeded {
			complete = false
			continue
		}
		// Where no id can be found, the oldest thread state is still known to be the main thread's.
		if tid == 0 && i == len(states)-1 {
			tid = tids[0]
		}
		if tid != 0 && len(stack) > 0 {
			stacks[tid] = append(stacks[tid], stack...)
			r.threadStates[tid] = state
		}
	}
	return stacks, complete
}

// retry calls read until it passes all checks, and reports whether it has. After a failure it drops all that is cached.
func (r *pythonStackReader) retry(read func()) bool {
	for range maxTries {
		if r.memory.failed {
			r.memory = newRemoteMemory(r.memory.source)
			clear(r.codeObjects)
		}
		read()
		if !r.memory.failed {
			return true
		}
	}
	return false
}

// listThreadStates returns the addresses of the thread states of all interpreters, the oldest last.
func (r *pythonStackReader) listThreadStates() (states []uint64) {
	seen := map[uint64]bool{}
	interpreterState := r.memory.u64(r.python.runtimeAddress + r.layout.runtime.firstInterpreter)
	for count := 0; interpreterState != 0 && count < maxThreads; count++ {
		state := r.memory.u64(interpreterState + r.layout.interpreter.firstThread)
		for state != 0 && !seen[state] && len(states) < maxThreads {
			states = append(states, state)
			seen[state] = true
			state = r.memory.u64(state + r.layout.thread.next)
		}
		interpreterState = r.memory.u64(interpreterState + r.layout.interpreter.next)
	}
	return states
}

// threadID returns the kernel's id for a thread state, or 0. Old interpreters do not store the id, and some keep the
// parent's id after a fork, so the C library's copy is the second source.
func (r *pythonStackReader) threadID(state uint64, tids []int) int {
	if r.layout.thread.tid != 0 {
		if tid := int(r.memory.u64(state + r.layout.thread.tid)); slices.Contains(tids, tid) {
			return tid
		}
	}
	pthread := r.memory.u64(state + r.layout.thread.pthread)
	// This read has its own remoteMemory, because its failure does not mean that the stack has changed.
	if tid := int(newRemoteMemory(r.memory.source).u32(pthread + pthreadTIDOffset)); slices.Contains(tids, tid) {
		return tid
	}
	return 0
}

func (r *pythonStackReader) readStack(state uint64) (stack pythonStack) {
	frame := r.memory.u64(state + r.layout.thread.frame)
	if frame != 0 && (r.layout.minor == 11 || r.layout.minor == 12) {
		frame = r.memory.u64(frame + r.layout.thread.frameInCFrame)
	}
	var group []Frame
	seen := map[uint64]bool{}
	for frame != 0 && len(seen) < MaxFrames && !r.memory.failed {
		r.framesRead++
		if r.framesRead > maxPythonFrames {
			break
		}
		// Frames are reused, so pages that were read at different moments can link the frames in a cycle.
		if seen[frame] {
			r.memory.failed = true
			break
		}
		seen[frame] = true
		if !r.isShim(frame) {
			group = append(group, r.readFrame(frame))
		}
		if r.isEntryFrame(frame) && len(group) > 0 {
			stack = append(stack, group)
			group = nil
		}
		frame = r.memory.u64(frame + r.layout.frame.previous)
	}
	if len(group) > 0 {
		stack = append(stack, group)
	}
	return stack
}

// isShim reports whether a frame only marks an entry into the evaluation loop, and runs none of the program's code.
func (r *pythonStackReader) isShim(frame uint64) bool {
	const ownedByCStack = 3 // Higher owners mark a shim too.
	return r.layout.minor >= 12 && r.memory.u8(frame+r.layout.frame.owner) >= ownedByCStack
}

// isEntryFrame reports whether a frame is the outermost of one native call of the evaluation loop.
func (r *pythonStackReader) isEntryFrame(frame uint64) bool {
	switch {
	case r.layout.minor <= 10: // Each Python call is a native call too.
		return true
	case r.layout.minor == 11:
		return r.memory.u8(frame+r.layout.frame.owner) != 0
	}
	return r.isShim(frame)
}

func (r *pythonStackReader) readFrame(frame uint64) Frame {
	codeAddress := r.memory.u64(frame+r.layout.frame.code) &^ referenceTagBits
	code := r.readCode(codeAddress)
	instructionField := frame + r.layout.frame.instruction
	var line int
	switch r.layout.minor {
	case 9: // The field counts bytes.
		line = lineIn39(code.lineTable, int(int32(r.memory.u32(instructionField))))
	case 10: // The field counts instructions.
		line = lineIn310(code.lineTable, instructionSize*int(int32(r.memory.u32(instructionField))))
	default: // The field points into the bytecode.
		offset := r.memory.u64(instructionField) - r.bytecodeStart(frame, codeAddress)
		line = lineIn311(code.lineTable, int(int64(offset)))
	}
	return Frame{Function: code.name, File: code.file, Line: code.firstLine + line, address: frame}
}

// bytecodeStart returns the address of the bytecode that a frame executes, from 3.11 on.
func (r *pythonStackReader) bytecodeStart(frame, codeAddress uint64) uint64 {
	if !r.layout.freeThreaded || r.layout.code.copies == 0 {
		return codeAddress + r.layout.code.bytecode
	}
	copies := r.memory.u64(codeAddress+r.layout.code.copies) + wordSize // The array begins with its length.
	index := uint64(r.memory.u32(frame + r.layout.frame.copyIndex))
	return r.memory.u64(copies + wordSize*index)
}

func (r *pythonStackReader) readCode(address uint64) codeObject {
	if code, known := r.codeObjects[address]; known {
		return code
	}
	objects := objectReader{layout: r.layout, memory: r.memory}
	if address == 0 || objects.classOf(address) != r.python.codeTypeAddress {
		r.memory.failed = true
		return codeObject{}
	}
	code := codeObject{
		name:      objects.decodeStr(r.memory.u64(address + r.layout.code.name)),
		file:      objects.decodeStr(r.memory.u64(address + r.layout.code.file)),
		firstLine: int(int32(r.memory.u32(address + r.layout.code.firstLine))),
	}
	lineTable := r.memory.u64(address + r.layout.code.lineTable)
	code.lineTable = make([]byte, min(r.memory.u64(lineTable+r.layout.object.size), maxLineTableSize))
	r.memory.read(lineTable+r.layout.object.bytesData, code.lineTable)
	r.codeObjects[address] = code
	return code
}
