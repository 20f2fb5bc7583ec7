package stacks

import (
	"bytes"
	"fmt"
	"hash/fnv"
	"strings"

	"stepwatch/joblog"
)

// This file reads how far the loops of a Python frame have come. A loop that goes through its data with a pause
// after each item has the same stack as a loop that polls, and only the loop's position tells the two apart.

const (
	// maxLoopFrames bounds the frames of one thread whose loops are read.
	maxLoopFrames = 6
	// maxLoopSlots bounds the slots of a frame's stack of values that are searched for iterators.
	maxLoopSlots = 8
	// maxLoopVariables bounds the variables of one frame that are read.
	maxLoopVariables = 64
	// maxIteratorDepth bounds the iterators that wrap one another, and maxIterators those of one frame in all.
	maxIteratorDepth = 4
	maxIterators     = 16
)

// obSize is the field that holds the length of a list.
const obSize = 0

// addLoopPositions sets Locals in the innermost frames of the user's code, and in the frame
// in which the worker of a pool runs its task.
func (r objectReader) addLoopPositions(thread Thread, stack pythonStack) {
	// If the thread is blocked, a loop over a range is most likely counting its retries. If the thread is running, the
	// loop may be a training loop that waits for a GPU.
	withRanges := thread.Call == nil
	framesRead := 0
	for _, group := range stack {
		for i, frame := range group {
			if joblog.IsLibraryFile(frame.File) {
				group[i].Locals = r.poolTask(frame)
			} else if framesRead < maxLoopFrames {
				group[i].Locals = r.loopPosition(frame.address, withRanges)
				framesRead++
			}
		}
	}
}

// poolTask identifies the task that a worker of one of the standard library's pools is running in a frame. The result
// is 0 for any other frame.
func (r objectReader) poolTask(frame Frame) uint64 {
	var number uint64
	switch {
	case frame.Function == "run" && strings.HasSuffix(frame.File, "concurrent/futures/thread.py"):
		return r.local(frame.address, "self") // Tasks that were submitted together have different addresses.
	case frame.Function == "_process_worker" && strings.HasSuffix(frame.File, "concurrent/futures/process.py"):
		number = r.attribute(r.local(frame.address, "call_item"), "work_id")
	case frame.Function == "worker" && strings.HasSuffix(frame.File, "multiprocessing/pool.py"):
		number = r.local(frame.address, "i")
	}
	value, _ := r.smallInt(number)
	return uint64(value)
}

// loopPosition returns a hash of how far a frame has come, or 0 if the frame shows nothing of that.
func (r objectReader) loopPosition(frame uint64, withRanges bool) uint64 {
	reader := positionReader{objectReader: r, withRanges: withRanges}
	reader.readFrame(frame, 0)
	if reader.position.Len() == 0 {
		return 0
	}
	hash := fnv.New64a()
	_, _ = reader.position.WriteTo(hash)
	return hash.Sum64()
}

// positionReader collects the positions of iterators, the lengths of lists, and the strings that may name the current
// item. Other numbers are left out, because a loop that polls counts its tries and reads the clock.
type positionReader struct {
	objectReader
	withRanges bool
	position   bytes.Buffer
	// objectsRead bounds the work, since iterators can be nested and can branch.
	objectsRead int
}

func (r *positionReader) add(values ...any) { fmt.Fprintln(&r.position, values...) }

// readFrame reads a running frame, or at a depth above 0 the frame of a generator.
func (r *positionReader) readFrame(frame uint64, depth int) {
	variables := r.variableCount(frame)
	slot := func(index uint64) uint64 { return r.frameSlot(frame, index) }

	// The frame's stack of values follows its variables. The iterators of the open loops lie at its bottom, together
	// with what the open "with" blocks keep. Above those are the operands of the current call, and then stale values.
	// Only a comprehension has its iterator further up, right above the container that it fills.
	isInLoop := false
	isAtBottom := true
	var classBelow string
	for index := variables; index < variables+maxLoopSlots; index++ {
		class := r.className(r.classOf(slot(index)))
		isInComprehension := classBelow == "list" || classBelow == "set" || classBelow == "dict"
		if isIteratorClass(class) && (isAtBottom || isInComprehension) {
			isInLoop = true
			r.readIterator(slot(index), depth)
		} else if class != "cell" && !strings.HasSuffix(class, "method") {
			isAtBottom = false
		}
		classBelow = class
	}

	for index := range min(variables, maxLoopVariables) {
		if r.className(r.classOf(slot(index))) == "list" { // A list of results grows with each item.
			r.add(r.field(slot(index), obSize))
		}
		text := r.str(slot(index))
		// Outside a for loop, a string with spaces or colons is more likely a line for the log, or the time of day.
		if text != "" && (isInLoop || !strings.ContainsAny(strings.Replace(text, "://", "", 1), " :")) {
			r.add(text)
		}
	}
}

func isIteratorClass(name string) bool {
	switch name {
	case "generator", "enumerate", "zip", "map", "filter", "chain", "islice":
		return true
	}
	return strings.HasSuffix(strings.ToLower(name), "iterator")
}

// readIterator reads the position of an iterator over one of Python's own containers, and looks through the iterators
// that only wrap others.
func (r *positionReader) readIterator(iterator uint64, depth int) {
	const (
		enSit    = 8
		filterIt = 8
		zipTuple = 8
		mapIters = 0
		itIndex  = 0
		diPos    = 16
	)
	r.objectsRead++
	if depth > maxIteratorDepth || r.objectsRead > maxIterators {
		return
	}
	var wrapped []uint64
	switch class := r.className(r.classOf(iterator)); {
	case class == "enumerate":
		wrapped = []uint64{r.field(iterator, enSit)}
	case class == "filter":
		wrapped = []uint64{r.field(iterator, filterIt)}
	case class == "zip":
		wrapped = r.tuple(r.field(iterator, zipTuple))
	case class == "map":
		wrapped = r.tuple(r.field(iterator, mapIters))
	case class == "generator":
		r.readFrame(r.frameOfGenerator(iterator), depth+1)
	case class == "list_iterator":
		// An inner loop goes through the same indices again and again, but through other items.
		r.add(r.field(iterator, itIndex), r.str(r.currentListItem(iterator)))
	case class == "tuple_iterator", class == "range_iterator" && r.withRanges:
		r.add(r.field(iterator, itIndex))
	case class == "set_iterator", strings.HasPrefix(class, "dict_"):
		r.add(r.field(iterator, diPos))
	}
	for _, inner := range wrapped {
		r.readIterator(inner, depth+1)
	}
}

// currentListItem returns the item that an iterator over a list has last yielded.
func (r objectReader) currentListItem(iterator uint64) uint64 {
	const (
		itIndex = 0
		itSeq   = 8
		obItem  = 8
	)
	index := r.field(iterator, itIndex)
	list := r.field(iterator, itSeq)
	if index == 0 || index > r.field(list, obSize) {
		return 0
	}
	return r.memory.u64(r.field(list, obItem) + wordSize*(index-1))
}

// frameOfGenerator returns the address of a generator's frame. From 3.11 on, that frame is a part of the generator.
func (r objectReader) frameOfGenerator(generator uint64) uint64 {
	switch {
	case r.layout.minor <= 10:
		return r.field(generator, 0)
	case r.layout.minor == 11:
		return generator + r.layout.object.size + 64
	}
	return generator + r.layout.object.size + 56
}
