package proc

import (
	"slices"
	"sync"
	"syscall"
	"time"

	"stepwatch/internal/guard"

	"golang.org/x/sys/unix"
)

const (
	// The tree is scanned after firstScan, and then ever more rarely, up to longestScanPause apart.
	firstScan        = 50 * time.Millisecond
	longestScanPause = 30 * time.Second
	// forgetAfter is how long a process is remembered after it was last seen.
	forgetAfter = 4 * longestScanPause
	// maxPidfds bounds the descriptors that are held for the sake of exit statuses.
	maxPidfds = 32
)

// seenProcesses remembers a job's processes for a while after they are gone. The sender of a signal to the
// job's group usually dies of that signal before we can look at it.
type seenProcesses struct {
	mu     sync.Mutex
	byPID  map[int]*seenProcess
	pidfds map[int]int // by pid; it is nil once the tree is closed
}

type seenProcess struct {
	start  uint64
	parent int // the first that was seen
	seen   time.Time
	// orphaned means that the keeper has reaped the process, so its parent was gone before it.
	orphaned bool
}

func newSeenProcesses() *seenProcesses {
	return &seenProcesses{byPID: map[int]*seenProcess{}, pidfds: map[int]int{}}
}

// noteScan takes the result of a scan that began at the given time.
func (m *seenProcesses) noteScan(family []Process, began time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	singleThreaded := map[int]bool{}
	for _, p := range family {
		singleThreaded[p.PID] = p.Threads == 1
		known := m.byPID[p.PID]
		if known == nil || known.start != p.Start {
			m.forget(p.PID)
			known = &seenProcess{start: p.Start, parent: p.Parent}
			m.byPID[p.PID] = known
			if singleThreaded[p.Parent] { // as a wrapper script is
				m.openPidfd(p.PID)
			}
		}
		if began.After(known.seen) {
			known.seen = began
		}
	}
	for pid, known := range m.byPID {
		if began.Sub(known.seen) > forgetAfter {
			m.forget(pid)
		}
	}
}

func (m *seenProcesses) openPidfd(pid int) {
	if m.pidfds == nil || len(m.pidfds) >= maxPidfds {
		return
	}
	if fd, err := unix.PidfdOpen(pid, 0); err == nil {
		m.pidfds[pid] = fd
	}
}

func (m *seenProcesses) forget(pid int) {
	if fd, open := m.pidfds[pid]; open {
		unix.Close(fd)
	}
	delete(m.pidfds, pid)
	delete(m.byPID, pid)
}

func (m *seenProcesses) noteReapedByKeeper(pid int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.byPID[pid] == nil {
		m.byPID[pid] = &seenProcess{}
	}
	m.byPID[pid].seen = time.Now()
	m.byPID[pid].orphaned = true
}

func (m *seenProcesses) find(pid int) (seenProcess, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if known := m.byPID[pid]; known != nil {
		return *known, true
	}
	return seenProcess{}, false
}

// youngestChild returns the pid of the child that a process was seen to start last, or 0.
func (m *seenProcesses) youngestChild(parent int) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	var youngest int
	var start uint64
	for pid, known := range m.byPID {
		if known.parent == parent && (known.start > start || known.start == start && pid > youngest) {
			youngest = pid
			start = known.start
		}
	}
	return youngest
}

func (m *seenProcesses) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, fd := range m.pidfds {
		unix.Close(fd)
	}
	m.pidfds = nil
}

// scanNowAndThen lists the job's processes at growing intervals, so that they are remembered, until none is
// left.
func (t *Tree) scanNowAndThen() {
	for pause := firstScan; ; pause = min(2*pause, longestScanPause) {
		select {
		case <-time.After(pause):
			guard.Run("listing the job's processes", func() { t.Processes() })
		case <-t.empty:
			return
		}
	}
}

// contains reports whether a pid belongs to the job, or did so until a moment ago.
func (t *Tree) contains(pid int) bool {
	if slices.Contains(Ancestors(pid), t.keeper.PID) {
		return true
	}
	known, isKnown := t.seenProcesses.find(pid)
	now, err := Find(pid)
	return isKnown && (err != nil || now.Start == known.start)
}

// DiedOfGroupKill reports whether the command has died of the job's own "kill 0". If so, it also returns the
// last command that the sender was seen to run, or 0.
func (t *Tree) DiedOfGroupKill() (lastCommand int, died bool) {
	select {
	case <-t.exited:
	default:
		return 0, false
	}
	t.mu.Lock()
	latest := t.groupKill
	t.mu.Unlock()
	bySignal := t.status.Signaled() || ExitCode(t.status) == 128+int(unix.SIGTERM)
	if !bySignal || t.exitTime.Sub(latest.ended) > groupKillGap {
		return 0, false
	}
	return t.seenProcesses.youngestChild(latest.sender), true
}

// EndedBeforeGroupKill reports whether a process was gone when the job killed its group.
func (t *Tree) EndedBeforeGroupKill(pid int) bool {
	known, _ := t.seenProcesses.find(pid)
	t.mu.Lock()
	defer t.mu.Unlock()
	return !known.orphaned && known.seen.Before(t.groupKill.began)
}

// StatusOf returns the wait status of a command that a wrapper script has run and reaped. From Linux 6.15
// on, a pidfd gives that status to processes other than the parent.
func (t *Tree) StatusOf(pid int) (status syscall.WaitStatus, known bool) {
	t.seenProcesses.mu.Lock()
	defer t.seenProcesses.mu.Unlock()
	fd, open := t.seenProcesses.pidfds[pid]
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	if !open || unix.IoctlPidfdInfo(fd, &info) != nil || info.Mask&unix.PIDFD_INFO_EXIT == 0 {
		return 0, false
	}
	return syscall.WaitStatus(info.Exit_code), true
}
