package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes/health"
	"stepwatch/probes/nccl"
)

// exitCannotLaunch is the exit code for a launch that has failed through no fault of the command.
const exitCannotLaunch = 125

// Attempt is one start of the job on this node. Its methods are safe for concurrent use.
type Attempt struct {
	number  int
	config  *Config
	health  *health.Monitor
	history *runHistory

	// folder is nil if no folder could be made, and beats is nil if no socket could be opened.
	folder *privateFolder
	beats  *heartbeats
	// scripts is the text of the shell scripts that the command runs.
	scripts string
	// leftPythonPathUnset means that the job's script has a default for PYTHONPATH, which stepwatch has respected.
	leftPythonPathUnset bool
	// injectsIntoApptainer means that the containers which the job starts with Apptainer get the socket and the hook.
	injectsIntoApptainer bool

	output       *jobOutput
	processes    *jobProcesses
	progress     *progressReader
	surveyor     *surveyor
	sampler      *sampler
	sharedMemory *sharedMemory
	terminator   *terminator
	dumps        kernelDumps
	warm         *warmStart
	holds        holds
	saveSignal   saveSignal
	nanLoss      nanLossFinder
	// rescuing is held during a rescue, which includes putting the files back after a failure.
	rescuing sync.Mutex

	// cancelled means that a signal which ends the run has been passed on to the job.
	cancelled atomic.Bool
	// watching ends when the attempt is closed. That ends the goroutines that watch the job and its files.
	watching     context.Context
	stopWatching context.CancelFunc
	closeOnce    sync.Once
}

// Launch starts the attempt with this number. env has variables to add to the command's environment. If the launch
// fails, exitCode is the code that a shell would give.
func (n *Node) Launch(number int, command []string, env ...string) (attempt *Attempt, exitCode int, err error) {
	config := &n.config
	if config.RestartArgs.AddOnThisNode && (number > 1 || config.RestartArgs.IsRequeued) {
		command = slices.Concat(command, config.RestartArgs.Words)
	}
	job := proc.Job{Argv: command, Stdout: os.Stdout, Stderr: os.Stderr, Warn: config.Warn}
	var ncclAddress string
	job.Env, ncclAddress = nccl.PrivateAddress(jobEnvironment(number, config.Restarts, env))

	ctx, cancel := context.WithCancel(context.Background())
	a := &Attempt{number: number, config: config, health: n.health, history: &n.history, stopWatching: cancel}
	a.watching = ctx
	a.holds.seen = map[holdID]bool{}
	a.holds.maxSavingTime = config.SaveTimeLimit() + holdBeyondSaveTimeout
	a.scripts = readScripts(command)
	err = a.openSocket(&job)
	if err != nil {
		config.Warn(fmt.Errorf("%w; only the job's output and its work are watched", err))
	}
	job.Env = withCollectiveTimeout(job.Env, config.CollectiveTimeout)
	job.Env = withSavingVariables(job.Env, config)
	if config.Restarts && a.beats != nil && launcher.IsSubmititTask(command) {
		job.Env = withVariable(job.Env, holdErrorVariable, "on")
	}
	a.injectsIntoApptainer = a.injectIntoApptainer(&job)
	a.warm = newWarmStart(a, &job)
	a.surveyor = newSurveyor(ctx, a, command)
	a.dumps.arm(config, &job)
	a.output = newJobOutput(config, &job)
	a.processes = &jobProcesses{beats: a.beats, census: newCensus(config.Rank)}
	// These two parts note the files that exist already, so they must be made before the job starts.
	a.progress = newProgressReader(ctx, a, &n.history)
	a.sharedMemory = newSharedMemory(sharedMemoryDir, &a.processes.inspector)
	a.sampler = &sampler{ncclAddress: ncclAddress}
	a.terminator = &terminator{finished: make(chan struct{})}

	n.health.BeginAttempt()
	a.processes.tree, err = proc.Start(job)
	a.output.closeJobEnds()
	if err != nil {
		a.output.drain() // A keeper that could not run has printed the reason.
		a.Close()
		exitCode, err = explainLaunchFailure(err)
		return nil, exitCode, err
	}
	a.warm.follow(ctx, job)
	n.health.FollowJob(monitoredJob{processes: a.processes, progress: a.progress})
	guard.Go("finding out what the job runs", a.surveyor.keepSurveying)
	return a, 0, nil
}

// explainLaunchFailure returns the exit code for an error of proc.Start, and the error with its remedy.
func explainLaunchFailure(err error) (exitCode int, explained error) {
	if cannotRun, ok := errors.AsType[*proc.StartError](err); ok {
		return cannotRun.ExitCode(), err
	}
	if errors.Is(err, syscall.EAGAIN) {
		err = fmt.Errorf("%w; raise ulimit -u, or the container's limit on processes", err)
	}
	return exitCannotLaunch, err
}

// PID returns the id of the command's own process.
func (a *Attempt) PID() int { return a.processes.tree.PID() }

// Close frees all that belongs to the attempt. It does not wait long for a hung file system.
func (a *Attempt) Close() {
	a.closeOnce.Do(func() {
		a.stopWatching()
		a.warm.close()
		a.closeSocket()
		if a.processes.tree != nil {
			a.processes.tree.Close()
		}
		a.dumps.close()
	})
}
