package procfs

import (
	"os"
	"strconv"
	"strings"
	"time"
)

// Wchan returns the kernel function in which a thread sleeps. It is empty if the thread runs, or if the kernel hides
// the name.
func (d Dir) Wchan() string { return parseWchan(readText(d.path("wchan"))) }

func parseWchan(text string) string {
	name := strings.TrimSpace(text)
	if name == "0" {
		return ""
	}
	return name
}

// Schedstat holds the scheduler's running totals for a thread. Unlike the times in Stat, they are exact.
type Schedstat struct {
	OnCPU         time.Duration
	WaitingForCPU time.Duration
}

// Schedstat reads the schedstat file, which not every kernel has.
func (d Dir) Schedstat() Schedstat { return parseSchedstat(readText(d.path("schedstat"))) }

func parseSchedstat(text string) Schedstat {
	var fields [2]string
	splitFields(text, fields[:])
	return Schedstat{OnCPU: time.Duration(decimal(fields[0])), WaitingForCPU: time.Duration(decimal(fields[1]))}
}

// Status holds the part of a status file that stepwatch uses.
type Status struct {
	// VoluntarySwitches counts the times that the thread has blocked.
	VoluntarySwitches uint64
	// InvoluntarySwitches counts the times that the thread has yielded its CPU or lost it.
	InvoluntarySwitches uint64
	// InnerID is the id by which the thread knows itself, if it is in a pid namespace below ours. Otherwise it is 0.
	InnerID int
}

// Status reads the status file.
func (d Dir) Status() Status { return parseStatus(readText(d.path("status"))) }

func parseStatus(text string) Status {
	var innerID int
	if ids := strings.Fields(valueOf(text, "NSpid")); len(ids) > 1 {
		innerID = int(decimal(ids[len(ids)-1]))
	}
	return Status{
		InnerID:             innerID,
		VoluntarySwitches:   decimal(valueOf(text, "voluntary_ctxt_switches")),
		InvoluntarySwitches: decimal(valueOf(text, "nonvoluntary_ctxt_switches")),
	}
}

// Syscall says where a thread is blocked. Two readings can be compared with ==.
type Syscall struct {
	// Running means that the thread is not blocked. All other fields are then zero.
	Running bool
	// InCall means that the thread is blocked in the system call that Number and Args describe. A thread can also be
	// blocked outside any call, as in a page fault.
	InCall bool
	Number uint64
	Args   [6]uint64
	// SP and PC are the thread's stack pointer and program counter in user space.
	SP uint64
	PC uint64
}

// Syscall reads the syscall file, which does not disturb the thread. It needs the permission to trace the thread, and
// it can block.
func (d Dir) Syscall() (Syscall, error) {
	data, err := os.ReadFile(d.path("syscall"))
	if err != nil {
		return Syscall{}, err
	}
	return parseSyscall(string(data)), nil
}

// parseSyscall reads "running", "-1 SP PC" or "NUMBER ARG1 ... ARG6 SP PC".
func parseSyscall(text string) Syscall {
	var fields [9]string
	count := splitFields(text, fields[:])
	if count < 3 {
		return Syscall{Running: true}
	}
	var values [len(fields)]uint64
	for i, field := range fields[:count] {
		values[i], _ = strconv.ParseUint(field, 0, 64)
	}
	state := Syscall{SP: values[count-2], PC: values[count-1]}
	if count == len(fields) {
		state.InCall = true
		state.Number = values[0]
		copy(state.Args[:], values[1:])
	}
	return state
}
