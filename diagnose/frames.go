package diagnose

import (
	"path"
	"slices"
	"strings"

	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// This file says whose code a frame, a thread or a process runs.

func isPython(frame stacks.Frame) bool { return frame.IsPython() }

// isUserCode reports whether a frame is likely to be the user's own code, and not a library's.
func (r *Rules) isUserCode(frame stacks.Frame) bool {
	switch {
	case isPython(frame):
		return !joblog.IsLibraryFile(frame.File)
	case frame.Function == "" || frame.Function == "_start" || r.frameRuleFor(frame) != nil:
		return false
	case frame.File == "" || frame.Line > 0:
		// gdb names no file for the executable, and code with debug information has its source file named.
		return !r.patterns.systemSource.Matches(frame.File) && !r.patterns.systemFunction.Matches(frame.Function)
	}
	return !r.patterns.systemLibrary.Matches(path.Base(frame.File))
}

func (r *Rules) isUserPython(frame stacks.Frame) bool { return isPython(frame) && r.isUserCode(frame) }

// runsUserPython reports whether any frame of a thread is the user's own Python code.
func (r *Rules) runsUserPython(thread stacks.Thread) bool {
	return slices.ContainsFunc(withoutInheritedFrames(thread.Frames), r.isUserPython)
}

// withoutInheritedFrames cuts off the frames that a child of multiprocessing has only because its parent had them at
// the fork.
func withoutInheritedFrames(frames []stacks.Frame) []stacks.Frame {
	start := slices.IndexFunc(frames, func(frame stacks.Frame) bool {
		return frame.Function == "_bootstrap" && path.Base(frame.File) == "process.py"
	})
	if start < 0 {
		return frames
	}
	return frames[:start+1]
}

func (r *Rules) isCUDAQuery(frame stacks.Frame) bool {
	return r.patterns.cudaQuery.Matches(frame.Function)
}

func (r *Rules) isOfROCm(frame stacks.Frame) bool {
	return frame.Native && r.patterns.rocmFrame.Matches(frame.Function+" "+frame.File)
}

// IsResponderThread recognises the thread with which stepwatch's own hook answers questions, by its outermost Python
// frame.
func IsResponderThread(thread stacks.Thread) bool {
	for _, frame := range slices.Backward(thread.Frames) {
		if isPython(frame) {
			return frame.Function == "run" && path.Base(frame.File) == "_responder.py"
		}
	}
	return false
}

// entryFunction names the function with which Python has started a thread.
func entryFunction(thread stacks.Thread) string {
	for _, frame := range slices.Backward(thread.Frames) {
		if isPython(frame) && !isInThreadingModule(frame) {
			return frame.Function
		}
	}
	return ""
}

func isStartedByPython(thread stacks.Thread) bool {
	return slices.ContainsFunc(thread.Frames, isInThreadingModule)
}

func isInThreadingModule(frame stacks.Frame) bool { return path.Base(frame.File) == "threading.py" }

// isLauncher reports whether a process is one of the known programs that start ranks.
func (r *Rules) isLauncher(p stacks.Process) bool {
	isInLauncherCode := func(frame stacks.Frame) bool { return launcher.IsLauncherSource(frame.File) }
	return launcher.IsNeverARank(p.Name) || slices.ContainsFunc(p.MainThread().Frames, isInLauncherCode)
}

// runsJobCode reports whether a thread runs the user's own Python code, or a task that was given to a pool of threads.
func (r *Rules) runsJobCode(thread stacks.Thread) bool {
	runsTask := func(frame stacks.Frame) bool {
		return frame.Function == "run" && strings.HasSuffix(frame.File, "concurrent/futures/thread.py")
	}
	return r.runsUserPython(thread) || slices.ContainsFunc(thread.Frames, runsTask)
}

func isInManagersModule(frame stacks.Frame) bool { return path.Base(frame.File) == "managers.py" }

// isTimer recognises a threading.Timer that has yet to call its function.
func isTimer(thread stacks.Thread) bool {
	return isStartedByPython(thread) && entryFunction(thread) == ""
}
