package stackdump

import (
	"slices"

	"stepwatch/probes/stacks"
)

// Dump is one process, as one or two tools have shown it.
type Dump struct {
	// Process has the rank that a heading or a prefix has named, or launcher.NoRank. It has no threads if the tool
	// could not read the process.
	stacks.Process
	// FromTraceback means that the process has printed its own stack as it ended, as in a traceback.
	FromTraceback bool

	// title is the process's command line, if the tool has shown it.
	title string
	// threadAddress is the address by which faulthandler has named the main thread.
	threadAddress string
	// isFragment means that the dump is only some frames, with no line about their thread.
	isFragment bool
	// hasNativeAndPython means that the dump joins the native stacks of one tool with the Python stacks of another.
	hasNativeAndPython bool
}

// HasStack reports whether the process could be read.
func (d Dump) HasStack() bool { return len(d.Threads) > 0 }

// dumpList keeps the latest dumps of a text.
type dumpList struct {
	dumps []*Dump
	// sizes has the size of each dump in frames, and total is their sum.
	sizes []int
	total int
}

func (l *dumpList) add(dump *Dump) {
	const framesPerDump = 8 // A dump takes about as much memory by itself.
	size := framesPerDump
	for _, thread := range dump.Threads {
		size += 1 + len(thread.Frames)
	}
	l.dumps = append(l.dumps, dump)
	l.sizes = append(l.sizes, size)
	l.total += size
	for l.total > maxFramesKept && len(l.dumps) > 1 {
		l.total -= l.sizes[0]
		l.dumps[0] = nil
		l.dumps = l.dumps[1:]
		l.sizes = l.sizes[1:]
	}
}

func (d Dump) hasPythonFrames() bool {
	return slices.ContainsFunc(d.Threads, func(thread stacks.Thread) bool {
		return slices.ContainsFunc(thread.Frames, stacks.Frame.IsPython)
	})
}

// OfProcesses returns the dumps of the ranks in a snapshot that stepwatch has made.
func OfProcesses(processes []stacks.Process) []Dump {
	var dumps []Dump
	for _, process := range processes {
		if process.Rank >= 0 {
			dumps = append(dumps, Dump{Process: process})
		}
	}
	return dumps
}
