package transport

import (
	"errors"
	"io/fs"
	"os"
	"sync"

	"stepwatch/internal/proc"
	"stepwatch/supervisor/node"
)

// Process identifies a stepwatch to another stepwatch on the same machine.
type Process struct {
	Machine string `json:"machine"`
	PID     int    `json:"pid"`
	// StartTime tells the process from a later one with the same PID.
	StartTime uint64 `json:"birth"`
}

var ownProcess = sync.OnceValue(func() Process {
	machine, startTime := node.Identity()
	return Process{Machine: machine, PID: os.Getpid(), StartTime: startTime}
})

// isVisible reports whether the process can be found in this machine's /proc.
func (p Process) isVisible() bool {
	if p.Machine != ownProcess().Machine {
		return false
	}
	found, err := proc.Find(p.PID)
	return err == nil && found.Start == p.StartTime
}

// hasExited is meaningful only for a process that has been visible.
func (p Process) hasExited() bool {
	found, err := proc.Find(p.PID)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	return found.Dead() || found.Start != p.StartTime
}
