package evidence

import (
	"encoding/json"
	"hash/maphash"
	"reflect"
	"slices"

	"stepwatch/diagnose"
	"stepwatch/probes/stacks"
)

// This file keeps looks small in memory. From one look to the next, most processes of a quiet job do not change,
// and most threads of the other processes do not either. So each look points to what earlier looks already hold.

// Look is a diagnose.Look in the compact form in which a Recorder keeps it.
type Look struct {
	// Fresh means that the look began a new series, so the nodes compared their samples with nothing.
	Fresh bool
	// withoutProcesses is the look with the Processes of each node taken out, and processes has those, by node.
	withoutProcesses diagnose.Look
	processes        [][]*process
	// addedBytes estimates the memory that the look does not share with the look before it.
	addedBytes int
}

// process is a stacks.Process whose Threads have been taken out.
type process struct {
	withoutThreads stacks.Process
	threads        []*thread
}

// thread is a stacks.Thread whose Frames have been taken out.
type thread struct {
	withoutFrames stacks.Thread
	stack         *stack
	// locals has the Locals of each frame, or is nil if those are all 0. They are kept apart from the stack, because
	// ranks at the same line differ in nothing else.
	locals []uint64
}

type stack []stacks.Frame

// Expand returns the look as the nodes reported it.
func (l *Look) Expand() diagnose.Look {
	look := l.withoutProcesses
	look.Nodes = slices.Clone(look.Nodes)
	for i, processes := range l.processes {
		for _, p := range processes {
			look.Nodes[i].Sample.Processes = append(look.Nodes[i].Sample.Processes, p.expand())
		}
	}
	return look
}

func (p *process) expand() stacks.Process {
	expanded := p.withoutThreads
	for _, t := range p.threads {
		expanded.Threads = append(expanded.Threads, t.expand())
	}
	return expanded
}

func (t *thread) expand() stacks.Thread {
	expanded := t.withoutFrames
	expanded.Frames = slices.Clone(*t.stack)
	for i, locals := range t.locals {
		expanded.Frames[i].Locals = locals
	}
	return expanded
}

// Compactor makes the looks of one attempt compact. That takes a while in a large job, so it is done off the event
// loop. A Compactor takes one look at a time.
type Compactor struct {
	seed maphash.Seed
	// previous holds the parts of the last look, and current those of the look that is being compacted.
	previous, current parts
	addedBytes        int
}

// parts lets a look's processes be found by their identity, and its stacks by their hash.
type parts struct {
	processes map[processID]*process
	stacks    map[uint64]*stack
	// byFrames has the compact form of each list of frames. In a large job, most threads share one such list.
	byFrames map[framesID]compactFrames
}

// framesID is the identity of a slice of frames.
type framesID struct {
	first  *stacks.Frame
	length int
}

// compactFrames is the part of a thread that comes from its frames.
type compactFrames struct {
	stack  *stack
	locals []uint64
}

type processID struct {
	node string
	pid  int
}

// These are estimates of the memory that each part takes.
const (
	processBytes    = 320
	threadBytes     = 280
	frameBytes      = 80
	openFileBytes   = 32
	connectionBytes = 112
	wordBytes       = 8
)

// NewCompactor returns a compactor that has seen no look.
func NewCompactor() *Compactor { return &Compactor{seed: maphash.MakeSeed()} }

// Compact returns the compact form of a look, and leaves the look as it is.
func (c *Compactor) Compact(look diagnose.Look, fresh bool) *Look {
	c.previous = c.current
	if fresh { // A new recording may begin here, and its size must count all that it holds.
		c.previous = parts{}
	}
	c.current = parts{
		processes: map[processID]*process{},
		stacks:    map[uint64]*stack{},
		byFrames:  map[framesID]compactFrames{},
	}
	c.addedBytes = 0

	look.Nodes = slices.Clone(look.Nodes)
	compact := &Look{Fresh: fresh, withoutProcesses: look, processes: make([][]*process, len(look.Nodes))}
	for i := range look.Nodes {
		node := &look.Nodes[i]
		for _, p := range node.Sample.Processes {
			compact.processes[i] = append(compact.processes[i], c.compactProcess(node.Name, p))
		}
		c.addedBytes += wordBytes * len(node.Sample.Processes)
		node.Sample.Processes = nil
	}
	compact.addedBytes = c.addedBytes + sizeAsJSON(look)
	c.previous = parts{}
	c.current.byFrames = nil // Its keys would keep the frames of this look in memory.
	return compact
}

func (c *Compactor) compactProcess(node string, p stacks.Process) *process {
	id := processID{node, p.PID}
	before := c.previous.processes[id]
	if before == nil {
		before = &process{}
	}
	compact := &process{withoutThreads: p}
	compact.withoutThreads.Threads = nil
	for i, t := range p.Threads {
		compactThread := c.compactThread(t)
		if i < len(before.threads) && reflect.DeepEqual(compactThread, before.threads[i]) {
			compactThread = before.threads[i]
		} else {
			c.addedBytes += compactThread.size()
		}
		compact.threads = append(compact.threads, compactThread)
	}
	if reflect.DeepEqual(compact, before) {
		compact = before
	} else {
		c.addedBytes += compact.size()
	}
	c.current.processes[id] = compact
	return compact
}

func (c *Compactor) compactThread(t stacks.Thread) *thread {
	id := framesID{length: len(t.Frames)}
	if id.length > 0 {
		id.first = &t.Frames[0]
	}
	frames, known := c.current.byFrames[id]
	if !known {
		frames = c.splitFrames(t.Frames)
		c.current.byFrames[id] = frames
	}
	t.Frames = nil
	return &thread{withoutFrames: t, stack: frames.stack, locals: frames.locals}
}

// splitFrames separates the Locals of some frames from the stack, which other threads can then share.
func (c *Compactor) splitFrames(original []stacks.Frame) compactFrames {
	frames := make(stack, len(original))
	var locals []uint64
	for i, frame := range original {
		if frame.Locals != 0 {
			if locals == nil {
				locals = make([]uint64, len(original))
			}
			locals[i] = frame.Locals
		}
		frames[i] = withoutLocals(frame)
	}
	return compactFrames{stack: c.shareStack(frames), locals: locals}
}

// withoutLocals returns only those fields of a frame that are equal in all processes at the same line.
func withoutLocals(f stacks.Frame) stacks.Frame {
	return stacks.Frame{
		Function: f.Function, File: f.File, Line: f.Line, Native: f.Native, Offset: f.Offset, Guessed: f.Guessed,
	}
}

// shareStack returns an equal stack of this look or the last one, if there is such a stack.
func (c *Compactor) shareStack(frames stack) *stack {
	var hash maphash.Hash
	hash.SetSeed(c.seed)
	for _, frame := range frames {
		maphash.WriteComparable(&hash, frame)
	}
	key := hash.Sum64()
	for _, known := range []*stack{c.current.stacks[key], c.previous.stacks[key]} {
		if known != nil && slices.Equal(*known, frames) {
			c.current.stacks[key] = known
			return known
		}
	}
	for _, frame := range frames {
		c.addedBytes += frameBytes + len(frame.Function) + len(frame.File)
	}
	c.current.stacks[key] = &frames
	return &frames
}

func (p *process) size() int {
	size := processBytes + wordBytes*len(p.threads) + len(p.withoutThreads.Uncaught) + len(p.withoutThreads.Handling)
	for _, file := range p.withoutThreads.Usage.Files {
		size += openFileBytes + len(file.Path)
	}
	return size + connectionBytes*len(p.withoutThreads.Usage.Connections)
}

func (t *thread) size() int {
	size := threadBytes + wordBytes*len(t.locals)
	for _, registers := range t.withoutFrames.Samples {
		size += wordBytes * len(registers)
	}
	if call := t.withoutFrames.Call; call != nil {
		size += wordBytes*len(call.PeerPIDs) + connectionBytes*len(call.Connections)
	}
	return size
}

// sizeAsJSON estimates the memory that a value takes.
func sizeAsJSON(value any) int {
	data, _ := json.Marshal(value)
	return len(data)
}
