package stacks

// This file hashes the variables of a Python frame. The hash of a training loop's frame changes with each step, and
// stays the same for as long as one step hangs.

import (
	"fmt"
	"hash/fnv"
	"path"
	"slices"
	"strings"

	"stepwatch/joblog"
)

// maxHashedFrames bounds the frames of one thread whose variables are hashed.
const maxHashedFrames = 16

// addVariables sets Variables in the outermost frames of the user's code and of a library's trainer.
func (r objectReader) addVariables(stack pythonStack) {
	framesRead := 0
	for _, group := range slices.Backward(stack) {
		for i, frame := range slices.Backward(group) {
			mayTrain := !joblog.IsLibraryFile(frame.File) || strings.Contains(path.Base(frame.File), "train")
			if mayTrain && framesRead < maxHashedFrames {
				group[i].Variables = r.hashVariables(frame)
				framesRead++
			}
		}
	}
}

// hashVariables hashes which objects a frame's variables refer to, and the values of the integers among them. The
// addresses alone would not do, because a new object often takes the place of the one before last.
func (r objectReader) hashVariables(frame Frame) uint64 {
	objectsOf := r.localObjects
	if frame.Function == "<module>" {
		objectsOf = r.newestGlobalObjects
	}
	hash := fnv.New64a()
	for _, object := range objectsOf(frame.address) {
		number, _ := r.smallInt(object)
		fmt.Fprintln(hash, object, number)
	}
	return hash.Sum64()
}

func (r objectReader) localObjects(frame uint64) (objects []uint64) {
	for index := range r.variableCount(frame) {
		objects = append(objects, r.frameSlot(frame, index))
	}
	return objects
}

// newestGlobalObjects returns the values of the globals that were defined last. Those of a running loop are among them.
func (r objectReader) newestGlobalObjects(frame uint64) (objects []uint64) {
	const maKeys = 16
	// The frame's pointer to its globals has a fixed distance from its pointer to the code.
	codeField := frame + r.layout.frame.code
	globalsField := codeField + 3*wordSize
	switch {
	case r.layout.minor <= 10:
		globalsField = codeField + 2*wordSize
	case r.layout.minor == 11:
		globalsField = codeField - 3*wordSize
	}
	globals := r.memory.u64(globalsField)
	if !r.isInstance(globals, "dict") {
		return nil
	}
	firstKey, entrySize, count := r.dictEntries(r.field(globals, maKeys))
	for index := count - min(count, maxLoopVariables); index < count; index++ {
		objects = append(objects, r.memory.u64(firstKey+index*entrySize+wordSize))
	}
	return objects
}
