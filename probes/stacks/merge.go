package stacks

import (
	"path"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// finalizers are the interpreter's functions that show that the program is exiting.
var finalizers = []string{"Py_FinalizeEx", "Py_Finalize", "_Py_Finalize", "Py_Exit"}

// callForwarder matches the interpreter's functions that only pass a call on.
var callForwarder = lazy.Compile(
	`(?i)vectorcall|^_?PyObject_\w*Call|^c?function_call|^call_function|^do_call|^_PyEval_|^slot_tp_call`)

// isEvalLoop reports whether a native frame is the interpreter's evaluation loop, which executes Python frames.
func isEvalLoop(frame Frame) bool {
	return frame.Function == "_PyEval_EvalFrameDefault" || strings.HasPrefix(frame.Function, "_TAIL_CALL_")
}

// mergeStacks puts each group of Python frames in the place of the native call of the evaluation loop that executes
// the group. Further out than the innermost group, it leaves out the frames of the interpreter and of the C library.
func mergeStacks(native []nativeFrame, python pythonStack, interpreter *module) (merged []Frame) {
	if len(python) == 0 {
		for _, entry := range native {
			merged = append(merged, entry.frame)
		}
		return merged
	}
	evalLoops := 0
	for _, entry := range native {
		if isEvalLoop(entry.frame) {
			evalLoops++
		}
	}
	// The counts differ if the thread has moved between the two readings, or if symbols were stripped.
	if evalLoops != len(python) {
		python = pythonStack{slices.Concat(python...)}
	}
	reachedPython := false
	for _, entry := range native {
		frame := entry.frame
		inInterpreter := entry.module == interpreter
		switch {
		case len(python) > 0 && (isEvalLoop(frame) || evalLoops == 0 && inInterpreter):
			merged = append(merged, python[0]...)
			python = python[1:]
			reachedPython = true
		case inInterpreter && callForwarder.Matches(frame.Function):
			// The frame tells nothing, wherever it is.
		case !reachedPython, slices.Contains(finalizers, frame.Function):
			merged = append(merged, frame)
		case !inInterpreter && !strings.HasPrefix(path.Base(frame.File), "libc.so") && frame.Function != "_start":
			merged = append(merged, frame)
		}
	}
	return append(merged, slices.Concat(python...)...)
}
