package stacks

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// Reader turns tapped processes into snapshots. It is safe for concurrent use, and its zero value is ready.
type Reader struct{ library library }

// Close closes the libraries that were read.
func (r *Reader) Close() { r.library.close() }

// Read completes a snapshot from the process's memory, which is nil if it could not be opened, and its
// files. Whatever fails costs its own part only. Read can block on a stuck process or file system.
func (r *Reader) Read(tapped Capture, mem io.ReaderAt) Process {
	p := Process{PID: tapped.PID, Rank: launcher.NoRank}
	p.RSS, p.Usage = readUsage(p.PID)
	maps, _ := os.ReadFile(procPath(p.PID, "maps"))
	p.CUDA = strings.Contains(string(maps), "/libcuda.so")
	for _, raw := range tapped.Threads {
		p.Threads = append(p.Threads, readThread(p.PID, raw))
	}
	p.State, p.Wchan = p.Main().State, p.Main().Wchan
	if mem == nil {
		if tapped.Denied {
			p.Problem = whyDenied()
		}
		return p
	}

	s := &space{
		pid: p.PID, memory: newMemory(mem), mappings: parseMappings(string(maps)),
		library: &r.library, loaded: map[uint64]*module{},
	}
	s.exe, _ = os.Readlink(procPath(p.PID, "exe"))
	readCalls(&p, tapped, s.memory)

	// Python comes first, so that it is as close in time to the tap as can be.
	var python map[int]pythonStack
	py, err := findInterpreter(s)
	if py != nil {
		p.Python = fmt.Sprintf("3.%d", py.minor)
	}
	if err == nil {
		tids := make([]int, len(p.Threads))
		for i, thread := range p.Threads {
			tids[i] = thread.ID
		}
		reader := py.newReader(mem)
		var whole bool
		python, whole = reader.stacks(tids)
		if !whole {
			p.Problem = "a Python stack kept changing while it was read"
		}
		reader.readVariables(&p, python)
	} else if !errors.Is(err, errNoPython) {
		p.Problem = err.Error()
	}

	native, modules := unwindAll(s, tapped.Threads)
	for i := range p.Threads {
		p.Threads[i].Frames = native[i]
		if stack := python[p.Threads[i].ID]; len(stack) > 0 {
			p.Threads[i].Frames = weave(native[i], stack, func(n int) bool { return modules[i][n] == py.module })
		}
	}
	return p
}

// unwindAll returns the named native frames of each thread, and the module of each frame.
func unwindAll(s *space, threads []CapturedThread) (frames [][]Frame, modules [][]*module) {
	frames, modules = make([][]Frame, len(threads)), make([][]*module, len(threads))
	addresses := map[*module][]uint64{}
	for i := range threads {
		frames[i], modules[i] = (&unwinder{space: s, thread: &threads[i]}).walk()
		for n, m := range modules[i] {
			addresses[m] = append(addresses[m], frames[i][n].Offset)
		}
	}
	names := map[*module]map[uint64]string{}
	for m, wanted := range addresses {
		if m != nil {
			slices.Sort(wanted)
			names[m] = m.functions(slices.Compact(wanted))
		}
	}
	for i := range frames {
		for n, m := range modules[i] {
			frames[i][n].Function = names[m][frames[i][n].Offset]
		}
	}
	return frames, modules
}

// finalizers are the interpreter's own functions that say something about the program.
var finalizers = []string{"Py_FinalizeEx", "Py_Finalize", "_Py_Finalize", "Py_Exit"}

// plumbing matches those that only pass a call on.
var plumbing = lazy.Compile(`(?i)vectorcall|^_?PyObject_\w*Call|^c?function_call|^call_function|^do_call|^_PyEval_|^slot_tp_call`)

// weave puts each run of Python frames in the place of the native call that evaluates it. Outside the
// innermost run, the interpreter's own frames are all left out.
func weave(native []Frame, python pythonStack, inInterpreter func(int) bool) (woven []Frame) {
	evaluates := func(f Frame) bool {
		return f.Function == "_PyEval_EvalFrameDefault" || strings.HasPrefix(f.Function, "_TAIL_CALL_")
	}
	calls := 0
	for _, frame := range native {
		if evaluates(frame) {
			calls++
		}
	}
	// The counts differ if the thread moved between the two readings, or symbols were stripped.
	if calls != len(python) {
		python = pythonStack{slices.Concat(python...)}
	}
	started := false
	for n, frame := range native {
		switch {
		case len(python) > 0 && (evaluates(frame) || calls == 0 && inInterpreter(n)):
			woven, python, started = append(woven, python[0]...), python[1:], true
		case inInterpreter(n) && plumbing.Matches(frame.Function):
		case !started, slices.Contains(finalizers, frame.Function):
			woven = append(woven, frame)
		case !inInterpreter(n) && !strings.HasPrefix(path.Base(frame.File), "libc.so") && frame.Function != "_start":
			woven = append(woven, frame)
		}
	}
	return append(woven, slices.Concat(python...)...)
}

// whyDenied explains a refusal to read a process, and names the remedy.
func whyDenied() string {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	switch level := strings.TrimSpace(string(scope)); level {
	case "1":
		return "the kernel forbids reading it: kernel.yama.ptrace_scope is 1, so it must be started under stepwatch, and be dumpable"
	case "2", "3":
		return "the kernel forbids reading it: kernel.yama.ptrace_scope is " + level + "; an administrator can set it to 1"
	}
	return "the kernel forbids reading it: it belongs to another user, is not dumpable, or a container denies ptrace"
}
