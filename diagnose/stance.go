package diagnose

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"stepwatch/probes/stacks"
)

// stance is the reading of one thread.
type stance struct {
	kind      kind
	operation string
	open      bool // see signature
	// outer is the index of the first frame that does not move while the thread waits or spins.
	outer  int
	thread stacks.Thread
}

func stanceOf(thread stacks.Thread) stance { return readFrames(thread.Frames).of(thread) }

// of completes the reading of a stack with what else is known of its thread.
func (s stance) of(thread stacks.Thread) stance {
	s.kind, s.thread = min(s.kind, kindOfCall(thread)), thread
	return s
}

func readFrames(frames []stacks.Frame) stance {
	s := stance{kind: other, open: true, thread: stacks.Thread{Frames: frames}}
	for i, frame := range frames {
		sig := signatureOf(frame)
		if sig == nil || sig.kind > s.kind {
			continue
		}
		if sig.vague && s.kind == sig.kind && s.operation != "" {
			continue
		}
		if sig.kind < s.kind {
			s.kind, s.operation, s.open = sig.kind, "", true
		}
		if s.outer = i; sig.operation != "" {
			s.operation, s.open = sig.operationOf(frame), sig.open
		}
	}
	if s.kind >= inBackward {
		s.outer = max(slices.IndexFunc(frames, func(f stacks.Frame) bool { return !f.Native }), 0)
		if s.outer == 0 {
			s.outer = max(slices.IndexFunc(frames, isOwn), 0)
		}
	}
	return s
}

var fileCalls = []string{
	"open", "read", "write", "fsync", "stat", "statfs", "access", "readdir", "readlink", "truncate", "mkdir",
	"rename", "unlink", "chdir",
}

func kindOfCall(thread stacks.Thread) kind {
	call := thread.Call
	switch {
	case thread.Lock != nil:
		return locking
	case call != nil && call.Name == "read" && call.FD == 0 && !onDisk(call), readsTerminal(thread):
		return readingInput
	case call != nil && slices.Contains(fileCalls, call.Name) && onDisk(call):
		return onStorage
	case thread.State == "D" && storageWait.Matches(thread.Wchan):
		return onStorage
	}
	return other
}

// readsTerminal reports whether a thread waits for its controlling terminal, as getpass does, or waits with a
// timeout for a terminal on its standard input.
func readsTerminal(thread stacks.Thread) bool {
	call := thread.Call
	if call == nil || !slices.Contains([]string{"read", "poll", "select"}, call.Name) {
		return false
	}
	return call.Path == controllingTerminal || call.FD == 0 && strings.HasPrefix(call.Path, "/dev/pts/")
}

const controllingTerminal = "/dev/tty"

func onDisk(call *stacks.Call) bool {
	return path.IsAbs(call.Path) && !strings.HasPrefix(call.Path, "/dev/") && !strings.HasPrefix(call.Path, "/proc/")
}

func (s stance) stopped() bool { return s.thread.State == "T" || s.thread.State == "t" }

// waits reports whether any CPU time of the thread goes into waiting.
func (s stance) waits() bool {
	waits := false
	for _, frame := range s.thread.Frames {
		if frame.Native && compiling.Matches(frame.File) {
			return false
		}
		if sig := signatureOf(frame); sig != nil {
			waits = waits || slices.Contains([]kind{aborting, meeting, collective, onDevice, spinning}, sig.kind)
		}
	}
	return waits
}

// site identifies the place in the program, without addresses and without the frames that move.
func (s stance) site() string {
	frames := s.thread.Frames[min(s.outer, len(s.thread.Frames)):]
	python := slices.ContainsFunc(frames, func(f stacks.Frame) bool { return !f.Native })
	var site strings.Builder
	for _, frame := range frames {
		if !frame.Native || !python && frame.Function != "" {
			fmt.Fprintf(&site, "%s %s:%d\n", frame.Function, path.Base(frame.File), frame.Line)
		}
	}
	return site.String()
}

// place is the innermost frame of the user's code, or failing that of any Python code.
func (s stance) place() string {
	frames := s.thread.Frames[min(s.outer, len(s.thread.Frames)):]
	if s.kind == collective && len(frames) > 1 && signatureOf(frames[0]) != nil {
		frames = frames[1:] // the collective may itself be the user's
	}
	for _, wanted := range []func(stacks.Frame) bool{
		func(f stacks.Frame) bool { return !f.Native && isOwn(f) },
		func(f stacks.Frame) bool { return !f.Native },
		isOwn,
	} {
		if i := slices.IndexFunc(frames, wanted); i >= 0 {
			return frames[i].String()
		}
	}
	return ""
}

// doing says in a few words what the thread is blocked in.
func (s stance) doing() string {
	thread, call := s.thread, s.thread.Call
	var what string
	switch {
	case s.stopped():
		return "stopped by a signal"
	case slices.ContainsFunc(thread.Frames, func(f stacks.Frame) bool { return f.Native && takingGIL.Matches(f.Function) }):
		return "waiting for the GIL"
	case thread.Lock != nil:
		return "waiting for a lock on " + thread.Lock.Path
	case call != nil && (s.kind == onStorage || s.kind >= inBackward || s.kind == readingInput):
		if what = call.Name; call.Path != "" {
			what += " of " + call.Path
		}
	case s.kind < inBackward && s.outer < len(thread.Frames):
		what = thread.Frames[s.outer].Function
	case thread.State == "R":
		return "running"
	default:
		if i := slices.IndexFunc(thread.Frames, func(f stacks.Frame) bool { return f.Function != "" }); i >= 0 && thread.Frames[i].Native {
			what = thread.Frames[i].Function
		}
	}
	if what == "" {
		what = thread.Wchan
	}
	if thread.State == "D" {
		what += ", state D"
	}
	if s.kind == onStorage && call != nil && call.Mount != "" {
		what += fmt.Sprintf(" on %s (%s)", call.Mount, call.FS)
	}
	return strings.TrimPrefix(what, ", ")
}

func (s stance) String() string { return FormatLocation(s.place(), s.doing()) }

// FormatLocation joins a place and what is done there, either of which may be unknown.
func FormatLocation(place, doing string) string {
	switch {
	case place == "" && doing == "":
		return "no stack"
	case place == "" || doing == "":
		return place + doing
	}
	return place + " > " + doing
}
