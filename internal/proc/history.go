package proc

import (
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The pause between two scans of a job's processes doubles from firstScanPause up to longestScanPause.
	firstScanPause   = 50 * time.Millisecond
	longestScanPause = 30 * time.Second
	// forgetAfter is how long a process is remembered after it was last seen.
	forgetAfter = 4 * longestScanPause
	// maxPidfds bounds the descriptors that are held for the sake of exit statuses.
	maxPidfds = 32
)

// processHistory remembers a job's processes for a while after they are gone. A process that signals the job's group
// usually dies of its own signal before we can find that process in /proc.
type processHistory struct {
	mu    sync.Mutex
	byPID map[int]*rememberedProcess
	// pidfds maps the pids of the commands that a wrapper script runs to their pidfds. It is nil after close.
	pidfds map[int]int
}

type rememberedProcess struct {
	start uint64
	// parent is the parent that the process had when it was first seen.
	parent   int
	lastSeen time.Time
	// reapedByKeeper means that the keeper has reaped the process, so the process has outlived its parent.
	reapedByKeeper bool
}

func newProcessHistory() *processHistory {
	return &processHistory{byPID: map[int]*rememberedProcess{}, pidfds: map[int]int{}}
}

// recordScan takes the result of a scan that began at scanStart. Parents must come before their children.
func (h *processHistory) recordScan(processes []Process, scanStart time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	mayBeScript := map[int]bool{}
	for _, p := range processes {
		mayBeScript[p.PID] = p.Threads == 1 // A shell has only one thread.
		remembered := h.byPID[p.PID]
		if remembered == nil || remembered.start != p.Start {
			h.forget(p.PID)
			remembered = &rememberedProcess{start: p.Start, parent: p.Parent}
			h.byPID[p.PID] = remembered
			if mayBeScript[p.Parent] {
				h.openPidfd(p.PID)
			}
		}
		if scanStart.After(remembered.lastSeen) {
			remembered.lastSeen = scanStart
		}
	}
	for pid, remembered := range h.byPID {
		if scanStart.Sub(remembered.lastSeen) > forgetAfter {
			h.forget(pid)
		}
	}
}

// openPidfd keeps a pidfd for exitStatus. The caller holds the lock.
func (h *processHistory) openPidfd(pid int) {
	if h.pidfds == nil || len(h.pidfds) >= maxPidfds {
		return
	}
	if fd, err := unix.PidfdOpen(pid, 0); err == nil {
		h.pidfds[pid] = fd
	}
}

// forget drops all that is known of a pid. The caller holds the lock.
func (h *processHistory) forget(pid int) {
	if fd, isOpen := h.pidfds[pid]; isOpen {
		unix.Close(fd)
	}
	delete(h.pidfds, pid)
	delete(h.byPID, pid)
}

func (h *processHistory) recordReapedByKeeper(pid int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byPID[pid] == nil {
		h.byPID[pid] = &rememberedProcess{}
	}
	h.byPID[pid].lastSeen = time.Now()
	h.byPID[pid].reapedByKeeper = true
}

func (h *processHistory) find(pid int) (rememberedProcess, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if remembered := h.byPID[pid]; remembered != nil {
		return *remembered, true
	}
	return rememberedProcess{}, false
}

// youngestChild returns the pid of the child that a process was seen to start last, or 0. Of the children that started
// in the same clock tick, the one with the highest pid counts as the last.
func (h *processHistory) youngestChild(parent int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	var youngestPID int
	var youngestStart uint64
	for pid, child := range h.byPID {
		isYounger := child.start > youngestStart || child.start == youngestStart && pid > youngestPID
		if child.parent == parent && isYounger {
			youngestPID = pid
			youngestStart = child.start
		}
	}
	return youngestPID
}

// exitStatus returns the wait status of a process that another process has reaped. From Linux 6.15 on, a pidfd gives
// that status to processes other than the parent.
func (h *processHistory) exitStatus(pid int) (status syscall.WaitStatus, known bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	fd, isOpen := h.pidfds[pid]
	if !isOpen {
		return 0, false
	}
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	err := unix.IoctlPidfdInfo(fd, &info)
	if err != nil || info.Mask&unix.PIDFD_INFO_EXIT == 0 {
		return 0, false
	}
	return syscall.WaitStatus(info.Exit_code), true
}

// close closes the pidfds. The processes stay remembered.
func (h *processHistory) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, fd := range h.pidfds {
		unix.Close(fd)
	}
	h.pidfds = nil
}
