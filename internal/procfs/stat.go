package procfs

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"time"
)

// ClockTick is the unit of the times in a stat file. It is the same on all architectures that stepwatch runs on.
const ClockTick = 10 * time.Millisecond

// ErrMalformed means that a file was read, but does not have the expected format.
var ErrMalformed = errors.New("unexpected format")

// Stat is the content of the stat file of a process or a thread.
type Stat struct {
	Name    string
	State   string // as in ps: R, S, D, T, t or Z
	Parent  int
	Group   int // the process group
	Threads int
	Start   uint64 // in clock ticks since boot

	// UserTime and SystemTime are sampled by the kernel's tick, so they miss a thread that runs only briefly.
	UserTime   time.Duration
	SystemTime time.Duration
	// ChildCPU is the user and system time of the children that the process has reaped.
	ChildCPU time.Duration

	// IgnoredSignals and CaughtSignals have bit N-1 set for signal N.
	IgnoredSignals uint64
	CaughtSignals  uint64
	// ExitStatus is the wait status of a zombie.
	ExitStatus syscall.WaitStatus
}

// CPU returns the sum of the user time and the system time.
func (s Stat) CPU() time.Duration { return s.UserTime + s.SystemTime }

// Stat reads the stat file. Reading it does not touch the process's memory, so a stuck process cannot block it.
func (d Dir) Stat() (Stat, error) {
	data, err := os.ReadFile(d.path("stat"))
	if err != nil {
		return Stat{}, err
	}
	return parseStat(string(data))
}

// The fields of a stat file, numbered as in proc(5).
const (
	statState           = 3
	statParent          = 4
	statGroup           = 5
	statUserTime        = 14
	statSystemTime      = 15
	statChildUserTime   = 16
	statChildSystemTime = 17
	statThreads         = 20
	statStart           = 22
	statIgnoredSignals  = 33
	statCaughtSignals   = 34 // the last field that every kernel has
	statExitStatus      = 52
)

func parseStat(text string) (Stat, error) {
	// The name may hold spaces and parentheses. The fields after the name cannot.
	nameStart := strings.IndexByte(text, '(')
	nameEnd := strings.LastIndexByte(text, ')')
	if nameStart < 0 || nameEnd < nameStart {
		return Stat{}, ErrMalformed
	}
	var fields [statExitStatus + 1]string
	splitFields(text[nameEnd+1:], fields[statState:])
	if fields[statCaughtSignals] == "" {
		return Stat{}, ErrMalformed
	}
	ticks := func(field int) time.Duration { return time.Duration(decimal(fields[field])) * ClockTick }
	return Stat{
		Name:           text[nameStart+1 : nameEnd],
		State:          fields[statState],
		Parent:         int(decimal(fields[statParent])),
		Group:          int(decimal(fields[statGroup])),
		Threads:        int(decimal(fields[statThreads])),
		Start:          decimal(fields[statStart]),
		UserTime:       ticks(statUserTime),
		SystemTime:     ticks(statSystemTime),
		ChildCPU:       ticks(statChildUserTime) + ticks(statChildSystemTime),
		IgnoredSignals: decimal(fields[statIgnoredSignals]),
		CaughtSignals:  decimal(fields[statCaughtSignals]),
		ExitStatus:     syscall.WaitStatus(decimal(fields[statExitStatus])),
	}, nil
}
