package proc

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/procfs"
)

// Process is one row of the kernel's process table. The kernel reuses pids, so only PID and Start together identify a
// process.
type Process struct {
	PID     int
	Parent  int    // Parent is the parent's pid.
	Group   int    // Group is the id of the process group.
	Start   uint64 // Start is the start time, in clock ticks since boot.
	Name    string
	State   string // State is a letter as in ps: R, S, D, T, t or Z.
	Threads int
	CPU     time.Duration
	Status  syscall.WaitStatus // Status is the wait status of a zombie.

	ignored signalSet
	caught  signalSet
}

// Find reads one process. It does not touch the process's memory, so a stuck process cannot block it.
func Find(pid int) (Process, error) {
	stat, err := procfs.Process(pid).Stat()
	if err != nil {
		return Process{}, fmt.Errorf("cannot find process %d: %w", pid, err)
	}
	return Process{
		PID:     pid,
		Parent:  stat.Parent,
		Group:   stat.Group,
		Start:   stat.Start,
		Name:    stat.Name,
		State:   stat.State,
		Threads: stat.Threads,
		CPU:     stat.CPU(),
		Status:  stat.ExitStatus,
		ignored: signalSet(stat.IgnoredSignals),
		caught:  signalSet(stat.CaughtSignals),
	}, nil
}

// findChild reads a child that was just started. The result has the pid even if the child cannot be read.
func findChild(pid int) Process {
	child, _ := Find(pid)
	child.PID = pid
	return child
}

// Dead reports whether only the exit status is left. A process whose main thread is a zombie can still have other
// threads that run.
func (p Process) Dead() bool { return p.State == "Z" && p.Threads <= 1 }

// Catches reports whether p has a handler for sig.
func (p Process) Catches(sig syscall.Signal) bool { return p.caught.has(sig) }

// Ignores reports whether the kernel discards sig when it is sent to p.
func (p Process) Ignores(sig syscall.Signal) bool { return p.ignored.has(sig) }

// diesOf reports whether p takes the default action for sig. For every signal that we forward, that action is to die.
func (p Process) diesOf(sig syscall.Signal) bool { return !p.Catches(sig) && !p.Ignores(sig) }

// Signal sends sig to p, and never to a later owner of p's pid. It does nothing if p is gone.
func (p Process) Signal(sig syscall.Signal) {
	// A pidfd keeps naming the same process between the check and the signal. It needs Linux 5.3.
	pidfd, err := unix.PidfdOpen(p.PID, 0)
	hasPidfd := err == nil
	if hasPidfd {
		defer unix.Close(pidfd)
	}
	current, err := Find(p.PID)
	if err != nil || current.Start != p.Start {
		return
	}
	if hasPidfd {
		err = unix.PidfdSendSignal(pidfd, sig, nil, 0)
		if err == nil || errors.Is(err, unix.ESRCH) {
			return
		}
	}
	_ = unix.Kill(p.PID, sig)
}

// Ancestors returns the pids above a process, nearest first. PID 1 is left out.
func Ancestors(pid int) []int {
	var ancestors []int
	for {
		p, err := Find(pid)
		if err != nil || p.Parent <= 1 || slices.Contains(ancestors, p.Parent) {
			return ancestors
		}
		ancestors = append(ancestors, p.Parent)
		pid = p.Parent
	}
}

// MachineID names the running kernel and our pid namespace. A pid means the same process to all callers that get the
// same name.
func MachineID() string { return procfs.BootID() + " " + procfs.Self.PIDNamespace() }

// Environ returns the environment that a process was started with. It reads the process's memory and can block, so
// callers need a deadline.
func Environ(pid int) []string { return procfs.Process(pid).Environ() }

// ExitCode turns a wait status into the number that a shell would show.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return exitCodeOfSignal(status.Signal())
	}
	return status.ExitStatus()
}

// exitCodeOfSignal returns the number that a shell shows for a command which has died of sig.
func exitCodeOfSignal(sig syscall.Signal) int { return 128 + int(sig) }
