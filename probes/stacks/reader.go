package stacks

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"

	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/sockets"
)

// Reader turns captures into snapshots. It is safe for concurrent use, and its zero value is ready.
type Reader struct {
	modules moduleCache
	// sockets is listed once, so a Reader serves one look at a job.
	sockets     sockets.Table
	listSockets sync.Once
}

func (r *Reader) socketTable() sockets.Table {
	r.listSockets.Do(func() { r.sockets = sockets.List() })
	return r.sockets
}

// Close closes the programs and libraries that were read.
func (r *Reader) Close() { r.modules.close() }

// Read makes a snapshot from a capture, the memory of the process and the files that the process has mapped. memory
// is nil if it could not be opened. A part that fails is left out, and the other parts are still read. Read can block
// on a stuck process or file system.
func (r *Reader) Read(capture Capture, memory io.ReaderAt) Process {
	process := procfs.Process(capture.PID)
	snapshot := Process{PID: capture.PID, Rank: launcher.NoRank}
	snapshot.RSS = procfs.RSS(capture.PID)
	readUsage(&snapshot, process)
	snapshot.Descriptors.Sockets = connectedSockets(snapshot.Descriptors.Held, r.socketTable)
	maps := process.Maps()
	snapshot.CUDA = maps.HasCUDADriver()
	hasOwnPIDs := process.Status().InnerID != 0
	for _, captured := range capture.Threads {
		snapshot.Threads = append(snapshot.Threads, readThreadState(capture.PID, captured, hasOwnPIDs))
	}
	snapshot.State = snapshot.MainThread().State
	snapshot.Wchan = snapshot.MainThread().Wchan
	if memory == nil {
		if capture.Denied {
			snapshot.Problem = whyDenied(procfs.PtraceScope())
		}
		return snapshot
	}

	space := newAddressSpace(process, maps, memory, &r.modules)
	readSyscalls(&snapshot, capture)
	// Python comes first, so that its stacks are read as soon after the capture as possible.
	pythonStacks, interpreterModule := readPython(&snapshot, space)
	for i, native := range unwindThreads(space, capture.Threads) {
		thread := &snapshot.Threads[i]
		thread.Frames = mergeStacks(native, pythonStacks[thread.ID], interpreterModule)
	}
	return snapshot
}

// readPython returns the Python stacks by thread id, and the module that holds the interpreter. It adds the version,
// the variables and any problem to the snapshot.
func readPython(snapshot *Process, space *addressSpace) (map[int]pythonStack, *module) {
	python, err := findInterpreter(space)
	if errors.Is(err, errNoPython) {
		return nil, nil
	}
	snapshot.Python = fmt.Sprintf("3.%d", python.layout.minor)
	if err != nil {
		snapshot.Problem = err.Error()
		return nil, nil
	}
	tids := make([]int, len(snapshot.Threads))
	for i, thread := range snapshot.Threads {
		tids[i] = cmp.Or(thread.InnerID, thread.ID)
	}
	reader := newPythonStackReader(python, space.memory.source)
	stacksByInnerID, complete := reader.readStacks(tids)
	stacks := map[int]pythonStack{}
	for id, stack := range stacksByInnerID {
		stacks[snapshot.OuterID(id)] = stack
	}
	if !complete {
		snapshot.Problem = "a Python stack kept changing while it was read"
	}
	objects := objectReader{layout: &python.layout, memory: newRemoteMemory(space.memory.source)}
	snapshot.Uncaught = objects.uncaughtException(python.runtimeAddress)
	snapshot.Handling = confirmedText(&python.layout, space.memory.source, func(objects objectReader) string {
		return objects.handledException(reader.threadStates[cmp.Or(snapshot.MainThread().InnerID, snapshot.PID)])
	})
	objects.explainWaits(snapshot, stacks)
	return stacks, python.module
}

// whyDenied explains why the kernel refuses to let us read a process, and names the remedy.
func whyDenied(ptraceScope int) string {
	const forbidden = "the kernel forbids reading it: "
	switch ptraceScope {
	case 1:
		return forbidden + "kernel.yama.ptrace_scope is 1, so it must be started under stepwatch, and be dumpable"
	case 2, 3:
		return forbidden + fmt.Sprintf("kernel.yama.ptrace_scope is %d; an administrator can set it to 1", ptraceScope)
	}
	return forbidden + "it belongs to another user, is not dumpable, or a container denies ptrace"
}
