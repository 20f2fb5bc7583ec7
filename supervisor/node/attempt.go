package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"stepwatch/probes/diagnose"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
	"stepwatch/restart"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/inspect"
	"stepwatch/supervisor/output"
	"stepwatch/supervisor/proc"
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
	number  int
	scratch string
	private string // the folder in scratch that holds everything
	ras     string // the address of NCCL's status service
	tree    *proc.Tree
	stop    context.CancelFunc

	// These are nil if they are switched off, or have failed.
	beats *heartbeat.Server
	relay *output.Relay

	lines              *output.Watcher
	files, checkpoints *output.Files
	launched           time.Time

	polling sync.Mutex // guards these three
	progress
	training *training
	traces   traces

	inspector inspect.Inspector
	census    census
	sampling  sync.Mutex
	tracker   diagnose.Tracker
	bereaved  time.Time // since when the looks have missed a rank that the launcher can replace

	cancelled atomic.Bool
	abandoned chan struct{} // closed when we stop waiting for the tree to empty
	survivors []proc.Process
}

// Launch starts the job. If that fails, it returns the exit code for it too.
func (n *Node) Launch(number int) (*Attempt, int, error) {
	config := n.config
	ctx, stop := context.WithCancel(context.Background())
	a := &Attempt{
		Node: n, number: number, stop: stop, abandoned: make(chan struct{}),
		lines: output.NewWatcher(config.ProgressPattern), files: output.WatchFiles(ctx, config.ProgressFiles, filePeriod),
		checkpoints: output.WatchFiles(ctx, config.Checkpoints, filePeriod), launched: time.Now(), traces: traces{older: segments()},
	}
	job := proc.Job{Argv: config.Command, Stdout: os.Stdout, Stderr: os.Stderr, Warn: config.Warn}
	job.Env = withVariable(os.Environ(), "STEPWATCH_ATTEMPT", strconv.Itoa(number))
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
			defer a.relay.Started()
		}
	}

	n.health.Expect()
	var err error
	if a.tree, err = proc.Start(job); err != nil {
		a.Close()
		if cannotRun, ok := errors.AsType[*proc.StartError](err); ok {
			return nil, cannotRun.ExitCode(), err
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

// Socket returns a path for a socket that only this user can reach, or "".
func (a *Attempt) Socket(name string) string {
	if a.scratch == "" {
		return ""
	}
	return filepath.Join(a.private, name)
}

// Signal passes on a signal that we have received, and reports whether it means anything to the job.
// a may be nil, between attempts.
func (a *Attempt) Signal(sig syscall.Signal) bool {
	if a == nil {
		return !(*proc.Tree)(nil).Deaf(sig)
	}
	deaf := a.tree.Deaf(sig)
	if !deaf && sig != syscall.SIGUSR1 && sig != syscall.SIGUSR2 {
		a.cancelled.Store(true)
	}
	go a.tree.Forward(sig, a.rankPIDs)
	return !deaf
}

// Resize passes on a change of the terminal's size.
func (a *Attempt) Resize() {
	if a.relay != nil && a.relay.Resize() {
		go a.tree.Resized()
	}
}

// Kill ends all processes, and blocks until they are gone or given up on. It must be called at most
// once, and not together with Release. Leftovers get a moment first, and the user hears of them. Neither
// TERM nor KILL is sent while a checkpoint is being written.
func (a *Attempt) Kill(leftovers bool) {
	defer close(a.abandoned)
	if leftovers {
		select {
		case <-a.tree.Empty():
			return
		case <-time.After(leftoverGrace):
		}
	}
	saves := a.newSaves()
	saves.await()
	if leftovers {
		var names []string
		for _, p := range a.tree.Processes() {
			names = append(names, p.Name)
		}
		slices.Sort(names)
		if len(names) > 0 {
			a.config.Warn(fmt.Errorf("ending the processes that the job left behind: %s", strings.Join(slices.Compact(names), ", ")))
		}
	}
	a.noteSharedMemory()
	a.health.Mute()
	// On TERM torchrun only signals the ranks a second time, prints a traceback that is not the fault,
	// and takes a second to unload PyTorch.
	for _, p := range a.tree.Processes() {
		if p.Name == "pt_elastic" || p.Name == "torchrun" {
			p.Signal(syscall.SIGKILL)
		}
	}
	a.survivors = a.tree.End(a.config.KillAfter, a.config.ReapTimeout, saves.await)
}

// Release leaves the remaining processes running.
func (a *Attempt) Release() {
	a.tree.Release()
	close(a.abandoned)
}

// AwaitExit returns the command's exit code, unless it cannot be killed.
func (a *Attempt) AwaitExit() (code int, exited bool) {
	select {
	case <-a.tree.Exited():
	case <-a.abandoned:
		select {
		case <-a.tree.Exited():
		default:
			return 0, false
		}
	}
	return proc.ExitCode(a.tree.Status()), true
}

// Remains is what is left when an attempt is over.
type Remains struct {
	Survivors []stacks.Process
	// Diagnosis explains the exit, in case it was a crash.
	Diagnosis diagnose.Diagnosis
	// Ended means that someone else has ended the job, or has stopped reading its output.
	Ended bool
	Gains restart.Gains
}

// AwaitEmpty returns once no process is left but survivors, and all their output and heartbeats are in.
func (a *Attempt) AwaitEmpty() (remains Remains) {
	select {
	case <-a.tree.Empty():
	case <-a.abandoned:
		if len(a.survivors) > 0 {
			remains.Survivors = a.inspector.Stacks(context.Background(), a.survivors)
		}
	}
	if a.beats != nil {
		ctx, cancel := context.WithTimeout(context.Background(), 250*time.Millisecond)
		defer cancel()
		a.beats.Drain(ctx)
		if dropped := a.beats.Dropped(); dropped > 0 {
			a.config.Warn(fmt.Errorf("%d lines or connections on the heartbeat socket broke its protocol, and were dropped", dropped))
		}
	}
	a.drainOutput()

	code, _ := a.AwaitExit()
	var signal syscall.Signal
	if code > 128 && code < 128+32 { // a wrapper script passes its child's signal on in this way
		signal = syscall.Signal(code - 128)
	}
	evidence := diagnose.Evidence{Gone: a.census.gone(a.clients(), nil), Errors: a.recentErrors(), Fault: a.health.Fault()}
	pids := []int{a.PID()}
	for _, d := range evidence.Gone {
		pids = append(pids, d.PID)
	}
	evidence.OOMKill = a.health.OOMKill(pids)
	remains.Diagnosis = diagnose.Exit(evidence, diagnose.Status(code, signal))
	remains.Ended = slices.Contains([]syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE}, signal) ||
		a.config.Stdout.Broken() || a.config.Stderr.Broken() || diagnose.EndedBySignal(evidence.Errors)
	remains.Gains = a.gains()
	return remains
}

func (a *Attempt) drainOutput() {
	if a.relay == nil {
		return
	}
	drained := make(chan struct{})
	go func() {
		a.relay.Drain()
		close(drained)
	}()
	for {
		select {
		case <-drained:
			return
		case <-time.After(outputPatience):
			if a.cancelled.Load() && a.relay.Blocked() {
				return
			}
		}
	}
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

// Close frees all that belongs to the attempt.
func (a *Attempt) Close() {
	a.stop()
	if a.tree != nil {
		a.tree.Close()
	}
	if a.beats != nil {
		a.beats.Close()
	}
	if a.scratch != "" {
		_ = os.RemoveAll(a.scratch)
	}
}
