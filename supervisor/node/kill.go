package node

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

// leftoverGrace is how long the processes that a command leaves behind get to end by themselves, as a tee does once it
// has written its last line.
const leftoverGrace = time.Second

// terminator makes sure that an attempt is killed or released only once, and keeps the outcome.
type terminator struct {
	once sync.Once
	// begun means that the attempt is being killed or released.
	begun atomic.Bool
	// openCheckpoints has the checkpoints that were still open for writing when the kill last waited for them.
	openCheckpoints atomic.Pointer[[]string]
	// finished is closed when stepwatch has stopped waiting for the processes to end.
	finished chan struct{}
	// survivors are the processes that KILL did not end. The field may be read once finished is closed.
	survivors []proc.Process
	// killedCommand means that the command had not exited when the kill began.
	killedCommand atomic.Bool
	// usedMPIConnection means that the ranks had used a connection to a launcher above stepwatch.
	usedMPIConnection atomic.Bool
}

// endOnce runs end, unless the attempt has been ended before.
func (t *terminator) endOnce(end func()) {
	t.once.Do(func() {
		defer close(t.finished)
		t.begun.Store(true)
		end()
	})
}

// Kill ends all processes, and blocks until they are gone or given up on. Neither TERM nor KILL is sent while a
// checkpoint is being written. Only the first call of Kill or Release counts.
//
// leftovers means that the command itself has exited. The remaining processes then get a moment to end by themselves,
// and the user is told of those that do not.
func (a *Attempt) Kill(leftovers bool) { a.terminator.endOnce(func() { a.kill(leftovers, false) }) }

// DumpAndKill is Kill, but first finds out which GPU kernels the ranks are running. That ends those kernels.
func (a *Attempt) DumpAndKill() { a.terminator.endOnce(func() { a.kill(false, true) }) }

// Release leaves the remaining processes running. Only the first call of Kill or Release counts.
func (a *Attempt) Release() {
	a.terminator.endOnce(func() {
		a.output.release()
		a.processes.tree.Release()
	})
}

func (a *Attempt) kill(leftovers, dumpKernels bool) {
	tree := a.processes.tree
	a.terminator.killedCommand.Store(!leftovers)
	if leftovers {
		select {
		case <-tree.Empty():
			return
		case <-time.After(leftoverGrace):
		}
	}
	// A panic in the preparations must not prevent the kill.
	awaitSaves := func() {}
	guard.Run("preparing the kill", func() {
		saves := newSaveWaiter(a.config, a.processes)
		awaitSaves = func() {
			guard.Run("waiting for a checkpoint", func() { a.terminator.openCheckpoints.Store(new(saves.wait())) })
		}
		awaitSaves()
		if leftovers {
			warnOfLeftovers(tree.Processes(), a.config.Warn)
		}
		a.sharedMemory.noteUsers(tree.Processes)
		a.terminator.usedMPIConnection.Store(a.processes.useMPIConnection())
	})
	a.health.StopCountingEvents()
	tree.BeginKill()
	if dumpKernels {
		a.dumps.take(a.processes)
	}
	for _, p := range tree.Processes() {
		if launcher.SkipsTERM(p.Name) {
			p.Signal(syscall.SIGKILL)
		}
	}
	a.terminator.survivors = tree.Kill(a.config.KillAfter, a.config.ReapTimeout, awaitSaves)
}

func warnOfLeftovers(leftovers []proc.Process, warn func(error)) {
	if len(leftovers) == 0 {
		return
	}
	var names []string
	for _, p := range leftovers {
		names = append(names, p.Name)
	}
	slices.Sort(names)
	warn(fmt.Errorf("ending the processes that the job left behind: %s", strings.Join(slices.Compact(names), ", ")))
}

// useMPIConnection reports whether the ranks use a connection to a launcher above stepwatch. MPI can use such a
// connection only once, so those ranks cannot be restarted.
func (j *jobProcesses) useMPIConnection() bool {
	if !launcher.OffersMPIConnection(os.Environ()) {
		return false
	}
	all := j.tree.Processes()
	if slices.ContainsFunc(all, func(p proc.Process) bool { return launcher.RanksIgnoreMPI(p.Name) }) {
		return false
	}
	libraries, _ := j.inspector.MappedFiles(context.Background(), all, launcher.MPILibrary)
	return len(libraries) > 0
}
