package proc

import (
	"encoding/gob"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
)

// Job describes one start of the supervised command.
type Job struct {
	Argv   []string
	Env    []string
	Stdout *os.File
	Stderr *os.File
	// TempDir is a folder that the keeper removes if the supervisor dies.
	TempDir string
	// Marker is an entry of Env that no other job has. It identifies the job's orphans if the keeper is killed.
	Marker string
	// Warn is called if the keeper is killed.
	Warn func(error)
	// Takeover, if set, lets a fork of the standby replace the command. See takeover.go.
	Takeover *Takeover
}

// Tree is a running command with all its descendants.
type Tree struct {
	job     Job
	command Process
	// inOwnGroup means that the keeper has started the command in a process group of its own. See needsOwnGroup.
	inOwnGroup bool
	// whyCold says why no fork of the standby has replaced the command.
	whyCold    error
	history    *processHistory
	jobControl jobControl

	keeper         Process
	keeperSocket   *os.File
	keeperRequests *gob.Encoder

	// witness is the witness in our own process group.
	witness atomic.Pointer[witness]
	// keeperSignals holds the signals that the keeper has received.
	keeperSignals signalLog
	// terminalSignals holds the signals that the terminal has sent to our process group.
	terminalSignals signalLog
	// killBegun means that we have begun to kill the job.
	killBegun atomic.Bool

	// exited is closed when the command has ended. status and exitTime are valid from then on.
	exited   chan struct{}
	status   syscall.WaitStatus
	exitTime time.Time
	// empty is closed when no process is left.
	empty chan struct{}

	// mu guards the fields below.
	mu sync.Mutex
	// keeperIsGone means that the keeper has exited early, so that the keeper's children have become ours.
	keeperIsGone bool
	// keeperDismissed means that Release or Close has told the keeper to exit.
	keeperDismissed bool
	lastGroupKill   groupKill
}

// Start runs job under a new keeper. If the command cannot be executed, the error is a *StartError.
func Start(job Job) (*Tree, error) {
	// If the keeper is killed, the keeper's children must come to us and not to init.
	_ = becomeSubreaper()

	t := &Tree{job: job, history: newProcessHistory(), exited: make(chan struct{}), empty: make(chan struct{})}
	t.jobControl.tree = t
	if err := t.startKeeper(); err != nil {
		return nil, fmt.Errorf("cannot start the job's keeper: %w", err)
	}
	latestTree.Store(t)
	events := gob.NewDecoder(t.keeperSocket)
	var err error
	if job.Takeover != nil {
		events, err = t.startWarm(events)
	} else {
		err = t.requestStart(events)
	}
	if err != nil {
		t.keeperSocket.Close()
		reap(t.keeper.PID, 0)
		return nil, err
	}
	t.history.recordScan([]Process{t.command}, time.Now())
	ownedChildren.add(t.command.PID) // The command becomes our child if the keeper is killed.
	t.jobControl.start()
	// The witness starts after the command, so that every signal which the witness sees was sent to the command too.
	t.witness.Store(startWitness(unix.Getpgrp(), t.onSignalToOurGroup))
	go t.followKeeper(events)
	go t.scanPeriodically()
	return t, nil
}

// PID returns the pid of the command.
func (t *Tree) PID() int { return t.command.PID }

// Exited returns a channel that is closed when the command has ended. Other processes of the job may still run.
func (t *Tree) Exited() <-chan struct{} { return t.exited }

// Status returns the command's wait status. It is valid once the channel of Exited is closed.
func (t *Tree) Status() syscall.WaitStatus { return t.status }

// Empty returns a channel that is closed, after that of Exited, when no process is left.
func (t *Tree) Empty() <-chan struct{} { return t.empty }

// exitedWith reports whether the command has exited by itself, and with the given code.
func (t *Tree) exitedWith(code int) bool {
	return isClosed(t.exited) && t.status.Exited() && t.status.ExitStatus() == code
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// Processes lists the job's processes, parents first. It also records them in the tree's history.
func (t *Tree) Processes() []Process {
	if isClosed(t.empty) {
		return nil // The keeper's pid may have a new owner.
	}
	scanStart := time.Now()
	table := readProcessTable()
	t.mu.Lock()
	keeperIsGone := t.keeperIsGone
	t.mu.Unlock()

	roots := table[t.keeper.PID]
	if keeperIsGone {
		roots = filter(table[os.Getpid()], t.wasAdopted)
	}
	processes := table.withDescendants(roots)
	t.history.recordScan(processes, scanStart)
	return processes
}

// scanPeriodically lists the job's processes at growing intervals until none is left, so that the history knows them.
func (t *Tree) scanPeriodically() {
	for pause := firstScanPause; ; pause = min(2*pause, longestScanPause) {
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
	remembered, isRemembered := t.history.find(pid)
	current, err := Find(pid)
	pidWasReused := err == nil && current.Start != remembered.start
	return isRemembered && !pidWasReused
}

// StatusOf returns the wait status of a process that a wrapper script has run and reaped. The status is known only from
// Linux 6.15 on.
func (t *Tree) StatusOf(pid int) (status syscall.WaitStatus, known bool) {
	return t.history.exitStatus(pid)
}

// BeginKill records that we are about to kill the job. Any signal that the job sends from then on counts as a
// reaction to our kill, and does not end the run.
func (t *Tree) BeginKill() { t.killBegun.Store(true) }

// Kill ends every process of the job. It sends TERM, waits for grace, calls afterGrace, and then sends KILL. It returns
// the processes that are still there after timeout. If timeout is 0, Kill waits for ever.
func (t *Tree) Kill(grace, timeout time.Duration, afterGrace func()) (survivors []Process) {
	t.keeper.Signal(unix.SIGCONT) // A stopped keeper would reap nothing.
	return killPlan{list: t.Processes, empty: t.empty, grace: grace, afterGrace: afterGrace, timeout: timeout}.run()
}

// Release lets the processes that are left run on after Close.
func (t *Tree) Release() {
	t.markKeeperDismissed()
	_ = t.keeperRequests.Encode(keeperRequest{Release: true})
}

// Close frees the tree. Unless Release was called, the keeper goes on killing whatever is left.
func (t *Tree) Close() {
	t.markKeeperDismissed()
	t.keeperSocket.Close()
	t.jobControl.end()
	_, jobWitness := t.jobControl.jobGroupAndWitness()
	jobWitness.close()
	t.witness.Load().close()
	t.history.close()
}
