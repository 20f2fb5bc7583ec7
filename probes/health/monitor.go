// Package health checks the hardware of one node through a run: before the first launch, while the job runs, and
// after a failure. It reports faults. What follows from a fault is decided elsewhere.
//
// Begin with Monitor. Its methods do the reading, the waiting and the locking, in the order of a run:
//
//	baseline.go   the check before the first launch
//	watch.go      following NVML and the kernel's log
//	attempt.go    the start and the end of an attempt, and the questions that are asked during one
//	links.go      reading the ranks' settings, and how the GPUs are connected
//	probe.go      the full check after a failure, and "stepwatch probe"
//
// Monitor reads the node through the interfaces in sensors.go, and hands what it has read to a nodeState (state.go).
// The nodeState and the rules that it applies read nothing, and have no clock:
//
//	events.go     which events of a GPU are kept
//	ownership.go  which GPUs are the job's, and how severe a fault is for the job
//	faults.go     which fault ends the attempt, and which faults only get a warning
//	linkusage.go  which InfiniBand ports and which paths between GPUs the job can use
//	relevance.go  whether a fault explains a hang, and whether it proves the node bad
package health

import (
	"context"
	"os"
	"sync"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/probes"
)

// Config says how to check the node.
type Config struct {
	// Checks are the user's --check commands.
	Checks []string
	// ChecksRunInContainer means that the Checks were written for the host, and run in a container. A check may then
	// fail only because the container lacks a program or a folder, so a check counts only if it has passed at the
	// launch.
	ChecksRunInContainer bool
	// Timeout is the deadline of each child process. 0 means no deadline.
	Timeout time.Duration
	// SpansNodes means that the job has a stepwatch on another node.
	SpansNodes bool
}

// Monitor follows the health of one node. It is safe for concurrent use. A method returns at once, unless it takes a
// context or its comment says otherwise.
type Monitor struct {
	config       Config
	gpus         gpuSensor
	host         hostSensor
	topologyOnce sync.Once

	// mu guards the fields below it.
	mu    sync.Mutex
	state nodeState
	// kernelLog is nil until the baseline has been taken.
	kernelLog kernelLog
	// kernelLogProblem says why the kernel's log cannot be read, or is nil.
	kernelLogProblem *probes.Finding
	// stopSampling ends the sampling of the job's settings. It is nil while no sampling runs.
	stopSampling context.CancelFunc
}

// New returns a monitor that has read nothing yet. warn is told of the problems that do not end an attempt, and must
// not block.
func New(config Config, warn func(error)) *Monitor {
	return newMonitor(config, os.Environ(), driverSensor{}, &systemSensor{}, warn)
}

func newMonitor(config Config, environ []string, gpus gpuSensor, host hostSensor, warn func(error)) *Monitor {
	return &Monitor{
		config: config,
		gpus:   gpus,
		host:   host,
		state:  newNodeState(jobLayoutOf(environ, config.SpansNodes), warn),
	}
}

// locked runs work under the monitor's lock. The lock is released even if work panics.
func (m *Monitor) locked(work func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	work()
}

// withTimeout gives ctx the deadline of one child process.
func (m *Monitor) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return proc.WithOptionalTimeout(ctx, m.config.Timeout)
}
