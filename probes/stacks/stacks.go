// Package stacks reads from the outside what a process is doing: the Python and native stacks of all its threads, and
// what each thread is blocked on.
//
// Reading a live process has two halves. Neither sends a signal, or leaves the process stopped.
//
//   - CaptureThreads (capture.go) copies each thread's registers and the top of its stack. It runs in stepwatch
//     itself, because the kernel may allow this only to an ancestor of the process.
//   - Reader.Read (reader.go) turns that Capture into frames. It parses ELF files and the memory of the process, which
//     may be corrupt or may hang, so it belongs in a child. Native frames come from unwind.go, and Python frames from
//     pystacks.go. FindPeers (peers.go) then says which processes are at the other ends of pipes and sockets.
package stacks

import (
	"fmt"
	"path"
	"syscall"
	"time"
)

// Process is a snapshot of one process. The fields that are tagged "-" are not part of incident.json.
type Process struct {
	// Host is set only in a job of several nodes.
	Host   string `json:"host,omitempty"`
	PID    int    `json:"pid"`
	Parent int    `json:"parent,omitempty"`
	Name   string `json:"name,omitempty"`
	Rank   int    `json:"rank"`
	// State and Wchan are those of the main thread.
	State string `json:"state,omitempty"`
	Wchan string `json:"wchan,omitempty"`
	// Python is the interpreter's version, such as "3.12".
	Python string `json:"python,omitempty"`
	// CUDA means that the process has loaded the CUDA driver.
	CUDA bool `json:"cuda,omitempty"`
	// RSS is the resident memory in bytes.
	RSS uint64 `json:"rss,omitempty"`
	// Problem says why the stacks are missing or incomplete.
	Problem string `json:"problem,omitempty"`
	// Threads has the main thread first.
	Threads []Thread `json:"threads"`
	// ExitStatus is the wait status of a process that has ended and that its parent has not reaped.
	ExitStatus syscall.WaitStatus `json:"exit_status,omitempty"`

	Usage Usage `json:"-"`
	// Descriptors is set only between Reader.Read and FindPeers.
	Descriptors Descriptors `json:"-"`
	// ReaderError says why the child that reads stacks has crashed or could not start. A process that is too stuck to
	// be read, or that we may not read, has only a Problem.
	ReaderError string `json:"-"`
	// Uncaught is the exception that has ended a Python script, as "Type: message".
	Uncaught string `json:"-"`
	// Handling is the exception after which the main thread is cleaning up, as in a finally block.
	Handling string `json:"-"`
	// Rendezvous is set while the process waits in PyTorch's init_process_group.
	Rendezvous *Rendezvous `json:"-"`
}

// MainThread returns the main thread, or the zero Thread if the snapshot has no threads.
func (p Process) MainThread() Thread {
	if len(p.Threads) == 0 {
		return Thread{}
	}
	return p.Threads[0]
}

// OuterID returns the id by which we know the thread that the process itself calls id. The two differ in a container
// with its own pids. It returns 0 if there is no such thread in that container.
func (p Process) OuterID(id int) int {
	if p.MainThread().InnerID == 0 {
		return id
	}
	for _, thread := range p.Threads {
		if thread.InnerID == id {
			return thread.ID
		}
	}
	return 0
}

// Thread is one thread of a process.
type Thread struct {
	ID   int    `json:"id"`
	Name string `json:"name,omitempty"`
	// State is a letter as in ps, such as R, S or D.
	State string `json:"state,omitempty"`
	// Wchan is the kernel function in which the thread sleeps.
	Wchan string `json:"wchan,omitempty"`
	Call  *Call  `json:"call,omitempty"`
	Lock  *Lock  `json:"lock,omitempty"`
	// Joins is the id of the thread for which this thread waits in Python's Thread.join, or 0.
	Joins int `json:"joins,omitempty"`
	// Frames has the innermost call first.
	Frames []Frame `json:"frames"`

	// InnerID is the id by which the thread knows itself, if it is in a container with its own pids. Otherwise it is 0.
	InnerID int `json:"-"`
	// Runnable is the time that the thread has spent on a CPU or waiting for one.
	Runnable time.Duration `json:"-"`
	// Transferred counts the bytes that the thread has moved with read, write and similar calls.
	Transferred uint64 `json:"-"`
	// Samples holds the register values of a running thread at several moments.
	Samples [][]uint64 `json:"-"`
}

// Frame is one call on a stack.
type Frame struct {
	Function string `json:"function"`
	// File is the source file. For native code whose source file is unknown, File is the library.
	File string `json:"file"`
	Line int    `json:"line"`
	// Native is false for a Python frame.
	Native bool `json:"native,omitempty"`
	// Offset is the address of the instruction within its library.
	Offset uint64 `json:"offset,omitempty"`
	// Guessed means that the frame was found by scanning the stack, and not by unwind rules.
	Guessed bool `json:"guessed,omitempty"`

	// Locals is a hash of a native frame's variables, or of how far the loops of a Python frame have come. The hash
	// stays the same while the frame waits for one call.
	Locals uint64 `json:"-"`
	// Variables is a hash of all the variables of a Python frame that may hold a training loop, or is 0. Unlike Locals,
	// it also changes in a loop that only counts.
	Variables uint64 `json:"-"`

	// address is where a Python frame lies in the memory of its process.
	address uint64
}

// IsPython reports whether the frame is a call of a Python function.
func (f Frame) IsPython() bool { return !f.Native }

// String returns a text such as "forward (model.py:12)".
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
	Name string `json:"name"`
	// FD is the call's file descriptor, or -1 if the call has none.
	FD int `json:"fd"`
	// Path is the call's file as /proc shows it, so it can also be a name such as "pipe:[81]".
	Path string `json:"path,omitempty"`
	// Mount is the mount point that holds Path.
	Mount string `json:"mount,omitempty"`
	// FS is the type of the file system at Mount.
	FS string `json:"fs,omitempty"`
	// Timeout is the call's timeout, or the time left until its deadline, up to LongWait. It is 0 if that is unknown.
	Timeout time.Duration `json:"timeout,omitempty"`
	// Private means that the call waits on a futex that only another thread of the same process can wake.
	Private bool `json:"private,omitempty"`
	// Child is the pid for which the call waits, or 0 if it waits for any child or for none.
	Child int `json:"child,omitempty"`
	// PeerPIDs are the processes of the job that hold a pipe for which the call waits, or the other end of such a
	// socket. They may include the thread's own process.
	PeerPIDs []int `json:"peer_pids,omitempty"`
	// HasUnknownPeer means that the call also waits for a descriptor that is no TCP connection, and whose other end is
	// not in the job. That may be a pidfd, an eventfd, or the Unix socket of a service.
	HasUnknownPeer bool `json:"has_unknown_peer,omitempty"`
	// Connections are the TCP connections for which the call waits, the one that last had data first.
	Connections []Connection `json:"connections,omitempty"`
}

// LongWait is the Timeout of a call that has no timeout, or a longer one than a polling loop would use.
const LongWait = time.Minute

// Lock is a file lock that a thread waits for.
type Lock struct {
	Path  string `json:"path"`
	Inode uint64 `json:"inode,omitempty"`
	// Holder is the pid of the process that holds the lock, if the kernel knows one.
	Holder int `json:"holder,omitempty"`
	// Marker means that the lock is the mere existence of the file, so the lock outlives its holder.
	Marker bool `json:"marker,omitempty"`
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
	// Connections are the TCP connections that have lately carried data.
	Connections []Connection `json:"connections,omitempty"`
}

// Rendezvous is the rank and the world size with which a process tries to join its job.
type Rendezvous struct {
	Rank  int `json:"rank"`
	World int `json:"world"`
}
