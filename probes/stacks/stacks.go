// Package stacks reads what a process is doing from the outside: the Python and native stacks of all
// its threads, and what each is blocked on. It also parses stacks that other tools have printed.
//
// Reading has two halves. Tap does the few things for which the kernel may demand that we be an
// ancestor of the process. Reader does the rest, which is all that parses foreign data, and belongs
// in a child. Neither ever signals a process or leaves it stopped.
package stacks

import (
	"fmt"
	"path"
	"time"
)

// Frame is one call on a stack.
type Frame struct {
	Function string `json:"function"`
	File     string `json:"file"` // the source file, or for native code without one its library
	Line     int    `json:"line"`
	Native   bool   `json:"native,omitempty"`
	Offset   uint64 `json:"offset,omitempty"`  // the address within the library
	Guessed  bool   `json:"guessed,omitempty"` // found by scanning the stack, not by unwind rules

	// Locals is a hash of a native frame's variables. It stays the same while the frame's call lasts.
	Locals uint64 `json:"-"`

	address uint64 // of a Python frame, in the memory of its process
}

func (f Frame) String() string {
	name := f.Function
	switch {
	case name == "" && f.Offset != 0:
		name = fmt.Sprintf("%#x", f.Offset)
	case name == "":
		name = "??"
	}
	switch {
	case f.Line > 0:
		return fmt.Sprintf("%s (%s:%d)", name, path.Base(f.File), f.Line)
	case f.File != "":
		return fmt.Sprintf("%s (%s)", name, path.Base(f.File))
	}
	return name
}

// Call is the system call in which a thread is blocked.
type Call struct {
	Name  string `json:"name"`
	FD    int    `json:"fd"`              // -1 if the call has none
	Path  string `json:"path,omitempty"`  // as /proc shows it, so also "pipe:[81]"
	Mount string `json:"mount,omitempty"` // the mount point that holds Path
	FS    string `json:"fs,omitempty"`    // and the type of its file system
}

// Lock is a file lock that a thread waits for.
type Lock struct {
	Path   string `json:"path"`
	Inode  uint64 `json:"inode,omitempty"`
	Holder int    `json:"holder,omitempty"` // a pid, if the kernel knows one
	// Marker means that the lock is the mere existence of the file, so it outlives its holder.
	Marker bool `json:"marker,omitempty"`
}

// Thread is one thread of a process.
type Thread struct {
	ID     int     `json:"id"`
	Name   string  `json:"name,omitempty"`
	State  string  `json:"state,omitempty"`
	Wchan  string  `json:"wchan,omitempty"`
	Call   *Call   `json:"call,omitempty"`
	Lock   *Lock   `json:"lock,omitempty"`
	Frames []Frame `json:"frames"` // innermost first

	// Runnable is the time that the thread has spent on a CPU or waiting for one.
	Runnable time.Duration `json:"-"`
	// Samples holds the register values of a running thread at several moments.
	Samples [][]uint64 `json:"-"`
}

// OpenFile is a descriptor for a file, with its offset.
type OpenFile struct {
	FD     int    `json:"fd"`
	Path   string `json:"path,omitempty"`
	Offset int64  `json:"offset,omitempty"`
}

// Usage holds a process's running totals.
type Usage struct {
	// Read counts the bytes that the process got from read calls.
	Read uint64 `json:"read,omitempty"`
	// Stored counts the bytes that the process sent to storage.
	Stored uint64 `json:"stored,omitempty"`
	// ChildCPU is the CPU time of the children that the process has reaped.
	ChildCPU time.Duration `json:"child_cpu,omitempty"`
	Files    []OpenFile    `json:"files,omitempty"`
}

// Process is a snapshot of one process.
type Process struct {
	Host   string `json:"host,omitempty"` // in a job of many nodes
	PID    int    `json:"pid"`
	Parent int    `json:"parent,omitempty"`
	Name   string `json:"name,omitempty"`
	Rank   int    `json:"rank"`
	State  string `json:"state,omitempty"`
	Wchan  string `json:"wchan,omitempty"`
	Python string `json:"python,omitempty"` // the interpreter's version
	CUDA   bool   `json:"cuda,omitempty"`   // the CUDA driver is loaded
	RSS    uint64 `json:"rss,omitempty"`
	// Problem says why the stacks are missing or incomplete.
	Problem string   `json:"problem,omitempty"`
	Threads []Thread `json:"threads"` // the main thread first

	Usage Usage `json:"-"`
	// ReaderError says why the child that reads stacks has crashed or could not start. A process that is too
	// stuck to be read, or that we may not read, has only a Problem.
	ReaderError string `json:"-"`
	// Uncaught is the exception that has ended a Python script, as "Type: message". Handling is the
	// exception that its main thread is cleaning up after, as in a finally block.
	Uncaught string `json:"-"`
	Handling string `json:"-"`
	// Rendezvous is set while the process waits in PyTorch's init_process_group.
	Rendezvous *Rendezvous `json:"-"`
}

// Rendezvous is the rank and the world size with which a process tries to join its job.
type Rendezvous struct {
	Rank  int `json:"rank"`
	World int `json:"world"`
}

// Main returns the main thread, or an empty one.
func (p Process) Main() Thread {
	if len(p.Threads) == 0 {
		return Thread{}
	}
	return p.Threads[0]
}
