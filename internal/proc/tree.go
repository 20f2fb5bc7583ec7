package proc

import (
	"encoding/gob"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Job describes one start of the supervised command.
type Job struct {
	Argv, Env      []string
	Stdout, Stderr *os.File
	// Scratch is a folder that the keeper removes if the supervisor dies.
	Scratch string
	// Marker is an entry of Env that no other job has. It identifies orphans if the keeper is killed.
	Marker string
	// Warn is told when the keeper is lost.
	Warn func(error)
}

// Tree is a running job with all its descendants.
type Tree struct {
	job     Job
	keeper  Process
	main    Process
	control *os.File
	orders  *gob.Encoder
	// separated means that we have started the job in a process group of its own.
	separated     bool
	jobControl    jobControl
	seenProcesses *seenProcesses

	// witness is in our process group.
	witness atomic.Pointer[witness]
	// keeperGot holds the signals that the keeper has received, and fromTerminal those that the terminal
	// has sent to our group.
	keeperGot, fromTerminal sightings
	// ending means that our kill has begun.
	ending atomic.Bool

	status        syscall.WaitStatus
	exitTime      time.Time
	exited, empty chan struct{}

	mu        sync.Mutex
	unkept    bool      // the keeper is gone, and its children are ours
	released  bool      // we sent it away
	groupKill groupKill // the latest
}

// Start runs job under a new keeper. If the command cannot be executed, the error is a *StartError.
func Start(job Job) (*Tree, error) {
	// If the keeper is killed, its children then come to us and not to init.
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

	t := &Tree{job: job, seenProcesses: newSeenProcesses(), exited: make(chan struct{}), empty: make(chan struct{})}
	t.jobControl.tree = t
	if err := t.startKeeper(); err != nil {
		return nil, fmt.Errorf("cannot start the job's keeper: %w", err)
	}
	latestTree.Store(t)
	notices := gob.NewDecoder(t.control)
	var first notice
	err := t.orders.Encode(order{Argv: job.Argv, Env: job.Env, Ignored: ignoredAtStart(), Blocked: blockedAtStart(), Scratch: job.Scratch})
	if err == nil {
		err = notices.Decode(&first)
	}
	if first.Started == nil {
		t.control.Close()
		wait(t.keeper.PID, 0)
		if err != nil {
			return nil, fmt.Errorf("cannot reach the job's keeper: %w", err)
		}
		return nil, &StartError{Command: job.Argv[0], Errno: first.Failed}
	}
	t.main = *first.Started
	t.separated = first.Separated
	t.seenProcesses.noteScan([]Process{t.main}, time.Now())
	awaited.add(t.main.PID) // it becomes our child if the keeper is killed
	t.jobControl.start()
	// The witness starts after the job, so that whatever it saw was sent to the job too.
	t.witness.Store(startWitness(unix.Getpgrp(), t.observeOurGroup))
	go t.follow(notices)
	go t.scanNowAndThen()
	return t, nil
}

func (t *Tree) startKeeper() error {
	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	defer theirs.Close()
	files := append(descriptors(0, t.job.Stdout.Fd(), t.job.Stderr.Fd()), theirs.Fd())
	argv := []string{KeeperName, strconv.Itoa(len(files) - 1)}
	pid, err := startSelf(argv, &syscall.ProcAttr{Env: os.Environ(), Files: files})
	if err != nil {
		ours.Close()
		return err
	}
	t.keeper, _ = Find(pid)
	t.keeper.PID = pid
	t.control, t.orders = ours, gob.NewEncoder(ours)
	return nil
}

// PID is the id of the command's own process.
func (t *Tree) PID() int { return t.main.PID }

// Exited is closed when the command's own process has ended.
func (t *Tree) Exited() <-chan struct{} { return t.exited }

// Status is the command's wait status. It is valid once Exited is closed.
func (t *Tree) Status() syscall.WaitStatus { return t.status }

func (t *Tree) exitedWith(code int) bool {
	select {
	case <-t.exited:
		return t.status.Exited() && t.status.ExitStatus() == code
	default:
		return false
	}
}

// Empty is closed, after Exited, when no process is left.
func (t *Tree) Empty() <-chan struct{} { return t.empty }

func (t *Tree) follow(notices *gob.Decoder) {
	defer close(t.empty)
	defer t.jobControl.end()
	defer awaited.remove(t.main.PID)
	running := true
	for {
		var n notice
		if notices.Decode(&n) != nil {
			wait(t.keeper.PID, 0)
			t.adopt(running)
			return
		}
		switch {
		case n.Empty:
			go wait(t.keeper.PID, 0)
			return
		case n.Exited != nil:
			running = false
			t.noteExit(n.Exited.Status)
		case n.Signal != 0:
			t.keeperGot.add(n.Signal)
		case n.Reaping != 0:
			t.seenProcesses.noteReapedByKeeper(n.Reaping)
		}
	}
}

func (t *Tree) noteExit(status syscall.WaitStatus) {
	t.status = status
	t.exitTime = time.Now()
	close(t.exited)
}

// adopt does the work of a keeper that was killed. It waits for single pids only: our other children,
// such as the tee of a process substitution, are not ours to reap.
func (t *Tree) adopt(running bool) {
	t.mu.Lock()
	t.unkept = true
	released := t.released
	t.mu.Unlock()
	if released {
		return
	}
	t.job.Warn(fmt.Errorf("%s was killed; the job goes on, but would now outlive a KILL of stepwatch", KeeperName))
	t.Processes() // learn who is ours while their environments can still be read
	if running {
		t.noteExit(wait(t.main.PID, 0))
	}
	// One scan can miss a process that forks and exits meanwhile.
	const scans = 8
	for empty := 0; empty < scans; empty++ {
		if left := t.Processes(); len(left) > 0 {
			for _, p := range left {
				wait(p.PID, unix.WNOHANG)
			}
			empty = -1
			time.Sleep(50 * time.Millisecond)
		}
	}
}

// Processes lists the job's processes, parents first.
func (t *Tree) Processes() []Process {
	select {
	case <-t.empty:
		return nil // the keeper's pid may have a new owner
	default:
	}
	began := time.Now()
	all := readTable()
	t.mu.Lock()
	unkept := t.unkept
	t.mu.Unlock()

	roots := all[t.keeper.PID]
	if unkept {
		roots = slices.DeleteFunc(all[os.Getpid()], func(p Process) bool {
			known, _ := t.seenProcesses.find(p.PID)
			seen := known.start == p.Start || p.PID == t.main.PID
			return !seen && !slices.Contains(Environ(p.PID), t.job.Marker)
		})
	}
	family := all.family(roots)
	t.seenProcesses.noteScan(family, began)
	return family
}

// BeginEnding notes that we are about to kill the job. Any signal that the job sends from then on counts as
// a reaction to our kill, and does not end the run.
func (t *Tree) BeginEnding() { t.ending.Store(true) }

// End ends every process: TERM, then KILL once grace has passed and reprieve has returned. It returns
// those that are still there after patience, or waits for ever if that is 0.
func (t *Tree) End(grace, patience time.Duration, reprieve func()) (survivors []Process) {
	t.keeper.Signal(unix.SIGCONT)
	return sweep(t.Processes, t.empty, grace, patience, reprieve)
}

// Release lets the processes that are left run on after Close.
func (t *Tree) Release() {
	t.mu.Lock()
	t.released = true
	t.mu.Unlock()
	_ = t.orders.Encode(order{Release: true})
}

// Close frees the tree. Unless it was released, the keeper goes on killing whatever is left.
func (t *Tree) Close() {
	t.mu.Lock()
	t.released = true
	t.mu.Unlock()
	t.control.Close()
	t.jobControl.end()
	_, jobWitness := t.jobControl.group()
	jobWitness.close()
	t.witness.Load().close()
	t.seenProcesses.close()
}
