package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/output"
)

const (
	// leftoverGrace is how long the processes that a command leaves behind get to end by themselves, as
	// a tee does once it has written its last.
	leftoverGrace = time.Second
	// outputPatience is how long a cancelled run waits for a reader that has stopped reading.
	outputPatience = 5 * time.Second
	filePeriod     = 200 * time.Millisecond
)

// Attempt is one start of the job on this node.
type Attempt struct {
	*Node
	number int
	ras    string // the address of NCCL's status service
	tree   *proc.Tree
	stop   context.CancelFunc

	// These are nil if they are switched off, or have failed.
	folder   *privateFolder
	beats    *heartbeat.Server
	abstract io.Closer // the second listener of beats
	relay    *output.Relay

	lines              *output.Watcher
	files, checkpoints *output.Files
	launched           time.Time

	polling sync.Mutex // guards these three
	progress
	training *training
	traces   traces

	resizing sync.Mutex

	inspector        inspect.Inspector
	census           census
	sampling         sync.Mutex
	tracker          *diagnose.WorkTracker
	rankMissingSince time.Time // since when the looks have missed a rank that the launcher can replace

	ending, closing sync.Once
	cancelled, mpi  atomic.Bool
	abandoned       chan struct{} // closed when we stop waiting for the tree to empty
	survivors       []proc.Process
}

// Launch starts a command, with some more variables. If that fails, it returns the exit code for it too.
func (n *Node) Launch(number int, command []string, env ...string) (*Attempt, int, error) {
	config := n.config
	ctx, stop := context.WithCancel(context.Background())
	a := &Attempt{
		Node: n, number: number, stop: stop, abandoned: make(chan struct{}),
		lines: output.NewWatcher(config.ProgressPattern), files: output.WatchFiles(ctx, config.ProgressFiles, filePeriod),
		checkpoints: output.WatchFiles(ctx, config.Checkpoints, filePeriod), launched: time.Now(), traces: traces{older: segments()},
	}
	job := proc.Job{Argv: command, Stdout: os.Stdout, Stderr: os.Stderr, Warn: config.Warn}
	a.census.fallback, a.beaten = config.Rank, map[int]bool{}
	job.Env = withVariable(append(proc.Public(), env...), "STEPWATCH_ATTEMPT", strconv.Itoa(number))
	job.Env = withVariable(job.Env, "STEPWATCH_RESTARTS", map[bool]string{false: "off"}[config.Restarts])
	job.Env, a.ras = nccl.PrivateAddress(job.Env)
	if err := a.openSocket(&job); err != nil {
		config.Warn(fmt.Errorf("%w; only the job's output and its work are watched", err))
	}
	if config.Capture {
		var err error
		if a.relay, err = output.NewRelay(config.Stdout, config.Stderr, a.lines.Stream); err != nil {
			config.Warn(err)
		} else {
			job.Stdout, job.Stderr = a.relay.Stdout, a.relay.Stderr
		}
	}

	n.health.Expect()
	var err error
	a.tree, err = proc.Start(job)
	if a.relay != nil {
		a.relay.Started()
	}
	if err != nil {
		if a.relay != nil {
			a.relay.Drain() // a keeper that could not run has said why
		}
		a.Close()
		if cannotRun, ok := errors.AsType[*proc.StartError](err); ok {
			return nil, cannotRun.ExitCode(), err
		}
		if errors.Is(err, syscall.EAGAIN) {
			err = fmt.Errorf("%w; raise ulimit -u, or the container's limit on processes", err)
		}
		return nil, 125, err
	}
	n.health.Follow(watched{a})
	return a, 0, nil
}

// Notify subscribes c to the signals that Signal passes on.
func Notify(c chan<- os.Signal) { proc.Notify(c) }

// PID is the id of the command's own process.
func (a *Attempt) PID() int { return a.tree.PID() }

// Signal passes on a signal that we have received, and reports whether it means anything to the job.
// a may be nil, between attempts.
func (a *Attempt) Signal(sig syscall.Signal) bool {
	if a == nil {
		return !(*proc.Tree)(nil).Deaf(sig)
	}
	deaf := a.tree.Deaf(sig)
	if !deaf && Ends(sig) {
		a.cancelled.Store(true)
	}
	guard.Go("passing on a signal", func() { a.tree.Forward(sig, a.rankPIDs) })
	return !deaf
}

// Ends reports whether a signal that is passed on tells the job to end.
func Ends(sig syscall.Signal) bool { return proc.Ends(sig) }

// Resize passes on a change of the terminal's size. Asking for that size blocks if our output is a file
// on a hung file system, so one goroutine at a time does the asking.
func (a *Attempt) Resize() {
	if a.relay == nil {
		return
	}
	guard.Go("resizing the job's terminal", func() {
		a.resizing.Lock()
		defer a.resizing.Unlock()
		if a.relay.Resize() {
			a.tree.Resized()
		}
	})
}

// Output returns the job's last lines.
func (a *Attempt) Output() (lines []string) {
	const kept = 100
	tail, _ := a.lines.Lines()
	for _, line := range tail[max(len(tail)-kept, 0):] {
		lines = append(lines, line.Text)
	}
	return lines
}

// Close frees all that belongs to the attempt. It does not wait long for a hung file system.
func (a *Attempt) Close() {
	a.closing.Do(func() {
		a.stop()
		a.closeSocket()
		if a.tree != nil {
			a.tree.Close()
		}
	})
}
