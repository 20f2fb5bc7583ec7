package proc

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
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
	witness *witness

	status        syscall.WaitStatus
	exited, empty chan struct{}

	mu        sync.Mutex
	unkept    bool                         // the keeper is gone, and its children are ours
	released  bool                         // we sent it away
	known     map[int]uint64               // the start of each process at the last scan
	broadcast map[syscall.Signal]time.Time // when the keeper last received each signal
}

// Start runs job under a new keeper. If the command cannot be executed, the error is a *StartError.
func Start(job Job) (*Tree, error) {
	// If the keeper is killed, its children then come to us and not to init.
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

	t := &Tree{
		job: job, exited: make(chan struct{}), empty: make(chan struct{}),
		broadcast: map[syscall.Signal]time.Time{},
	}
	if err := t.startKeeper(); err != nil {
		return nil, fmt.Errorf("cannot start the job's keeper: %w", err)
	}
	notices := gob.NewDecoder(t.control)
	var first notice
	err := t.orders.Encode(order{Argv: job.Argv, Env: job.Env, Ignored: ignoredAtStart(), Scratch: job.Scratch})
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
	// The witness starts after the job, so that whatever it saw was sent to the job too.
	t.witness = startWitness()
	go t.follow(notices)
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
	pid, err := syscall.ForkExec(self, argv, &syscall.ProcAttr{Env: os.Environ(), Files: files})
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

// Empty is closed, after Exited, when no process is left.
func (t *Tree) Empty() <-chan struct{} { return t.empty }

func (t *Tree) follow(notices *gob.Decoder) {
	defer close(t.empty)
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
			t.status, running = n.Exited.Status, false
			close(t.exited)
		case n.Signal != 0:
			t.mu.Lock()
			t.broadcast[n.Signal] = time.Now()
			t.mu.Unlock()
		}
	}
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
		t.status = wait(t.main.PID, 0)
		close(t.exited)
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

func wait(pid, options int) (status syscall.WaitStatus) {
	for {
		// A child also shows here while a snapshot halts it.
		_, err := syscall.Wait4(pid, &status, options, nil)
		if !errors.Is(err, unix.EINTR) && (err != nil || options != 0 || !status.Stopped()) {
			return status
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
	all := readTable()
	t.mu.Lock()
	unkept, known := t.unkept, t.known
	t.mu.Unlock()

	roots := all[t.keeper.PID]
	if unkept {
		roots = slices.DeleteFunc(all[os.Getpid()], func(p Process) bool {
			seen := known[p.PID] == p.Start || p.PID == t.main.PID
			return !seen && !slices.Contains(Environ(p.PID), t.job.Marker)
		})
	}
	family := all.family(roots)

	known = make(map[int]uint64, len(family))
	for _, p := range family {
		known[p.PID] = p.Start
	}
	t.mu.Lock()
	t.known = known
	t.mu.Unlock()
	return family
}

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
	t.witness.close()
}
