// Package proc is the only code that spawns, reaps, walks or signals processes.
//
// A job runs under a keeper, a second copy of this program that is the subreaper of one attempt and
// of nothing else. "The processes of the attempt" are therefore exactly the keeper's descendants,
// however they detach themselves, and the keeper is left to end them if the supervisor is killed.
package proc

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// clockTick is the unit of the times in /proc/PID/stat.
const clockTick = 10 * time.Millisecond

// Process is one row of the kernel's process table. PID and Start together identify it.
type Process struct {
	PID, Parent, Group int
	Start              uint64 // clock ticks since boot
	Name               string
	State              string // as in ps: R, S, D, T, t or Z
	Threads            int
	CPU                time.Duration
	Status             syscall.WaitStatus // of a zombie

	ignored, caught uint64
}

// Dead reports whether only the exit status is left. A zombie leader can still have live threads.
func (p Process) Dead() bool { return p.State == "Z" && p.Threads <= 1 }

// Catches reports whether p has a handler for sig.
func (p Process) Catches(sig syscall.Signal) bool { return p.caught&bit(sig) != 0 }

// Ignores reports whether sig is discarded when it is sent to p.
func (p Process) Ignores(sig syscall.Signal) bool { return p.ignored&bit(sig) != 0 }

func bit(sig syscall.Signal) uint64 { return 1 << (sig - 1) }

// Find reads one process. It does not touch the process's memory, so a stuck process cannot block it.
func Find(pid int) (Process, error) {
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if err != nil {
		return Process{}, fmt.Errorf("cannot find process %d: %w", pid, err)
	}
	return parseStat(pid, stat)
}

func parseStat(pid int, stat []byte) (Process, error) {
	// The name may hold spaces and parentheses; the fields after it cannot.
	open, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	fields := strings.Fields(string(stat[end+1:]))
	if open < 0 || end < open || len(fields) < 32 {
		return Process{}, fmt.Errorf("cannot parse the state of process %d", pid)
	}
	field := func(n int) uint64 { // numbered as in proc(5)
		if n-3 >= len(fields) {
			return 0
		}
		value, _ := strconv.ParseUint(fields[n-3], 10, 64)
		return value
	}
	return Process{
		PID: pid, Name: string(stat[open+1 : end]), State: fields[0],
		Parent: int(field(4)), Group: int(field(5)), Threads: int(field(20)), Start: field(22),
		CPU:     time.Duration(field(14)+field(15)) * clockTick,
		ignored: field(33), caught: field(34), Status: syscall.WaitStatus(field(52)),
	}, nil
}

// table lists the machine's processes by parent.
type table map[int][]Process

func readTable() table {
	t := table{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, err := Find(pid); err == nil {
				t[p.Parent] = append(t[p.Parent], p)
			}
		}
	}
	return t
}

// family returns roots and all their descendants, parents first.
func (t table) family(roots []Process) []Process {
	var all []Process
	seen := map[int]bool{}
	for queue := append([]Process(nil), roots...); len(queue) > 0; queue = queue[1:] {
		p := queue[0]
		if seen[p.PID] {
			continue
		}
		seen[p.PID] = true
		all = append(all, p)
		for _, child := range t[p.PID] {
			// The table is not read atomically. A child older than its parent belongs to an
			// earlier owner of that pid.
			if child.Start >= p.Start {
				queue = append(queue, child)
			}
		}
	}
	return all
}

// Family returns the given processes and all their descendants, parents first.
func Family(roots ...Process) []Process { return readTable().family(roots) }

// Signal sends sig to p, and never to a later owner of its pid. A process that is gone is no error.
func (p Process) Signal(sig syscall.Signal) {
	// A pidfd pins the identity between the check and the signal. It needs Linux 5.3.
	fd, err := unix.PidfdOpen(p.PID, 0)
	if err == nil {
		defer unix.Close(fd)
	}
	if now, err := Find(p.PID); err != nil || now.Start != p.Start {
		return
	}
	if err == nil {
		if err = unix.PidfdSendSignal(fd, sig, nil, 0); err == nil || errors.Is(err, unix.ESRCH) {
			return
		}
	}
	_ = unix.Kill(p.PID, sig)
}

// Ancestors returns the pids above a process, nearest first.
func Ancestors(pid int) (pids []int) {
	for p, err := Find(pid); err == nil && p.Parent > 1 && !slices.Contains(pids, p.Parent); p, err = Find(p.Parent) {
		pids = append(pids, p.Parent)
	}
	return pids
}

// Machine names the running kernel and our pid namespace. Where it is equal, so is the meaning of a pid.
func Machine() string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	return string(bytes.TrimSpace(boot)) + " " + namespace
}

// Environ returns the environment that a process was started with. It reads the process's memory
// and can block, so callers need a deadline.
func Environ(pid int) []string {
	data, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/environ")
	return strings.FieldsFunc(string(data), func(r rune) bool { return r == 0 })
}

// ExitCode turns a wait status into the number that a shell would show.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
