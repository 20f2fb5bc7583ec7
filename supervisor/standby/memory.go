package standby

// This file keeps the standby from pushing the job out of memory.

import (
	"context"
	"fmt"
	"os"
	"time"

	"stepwatch/internal/procfs"
	"stepwatch/launcher"
	"stepwatch/probes/host"
)

const (
	// maxEstimate bounds the estimate of the standby's size. Beyond this, a rank's memory is its model and its data.
	maxEstimate = 1 << 30
	// memoryCheckPeriod is how often the room is checked while there is a standby.
	memoryCheckPeriod = 500 * time.Millisecond
)

// memoryGuard compares the room that the job has left with what the standby needs.
type memoryGuard struct {
	// estimate is the most that the standby is expected to take, which is the size of the largest rank.
	estimate int64
	// processes are the job's Python processes, with their sizes at the first step.
	processes []Process
	// room returns the bytes that are left below the limit of the control group, if there is a limit.
	room func() (bytes int64, isLimited bool)
}

func newMemoryGuard(submissions []Submission) memoryGuard {
	g := memoryGuard{room: host.Root("").MemoryRoom}
	for _, submission := range submissions {
		for _, process := range submission.Processes {
			g.estimate = max(g.estimate, min(int64(process.RSS), maxEstimate))
			g.processes = append(g.processes, process)
		}
	}
	if g.estimate == 0 { // The processes ended before they could be measured.
		g.estimate = maxEstimate
	}
	return g
}

// bytesLeft returns the room below the tightest limit, which may be the node's memory itself.
func (g memoryGuard) bytesLeft(standbySize int64) int64 {
	available := int64(procfs.ReadHostUsage().AvailableBytes)
	if room, isLimited := g.room(); isLimited {
		return min(room, available)
	}
	// Without control groups, Slurm may enforce its limit by adding up the resident memory of the job's processes.
	if limit, isLimited := launcher.SlurmMemoryLimit(os.Environ()); isLimited {
		return min(limit-g.jobRSS()-standbySize, available)
	}
	return available
}

// jobRSS estimates the job's resident memory. A recorded process that has ended still counts with its size at the first
// step, since a later attempt has a process like it.
func (g memoryGuard) jobRSS() (sum int64) {
	for _, process := range g.processes {
		sum += int64(max(process.RSS, procfs.RSS(process.PID)))
	}
	return sum
}

// checkBeforeStart requires room for the standby, and as much again for the job to grow.
func (g memoryGuard) checkBeforeStart() error {
	left := g.bytesLeft(0)
	if left >= 2*g.estimate {
		return nil
	}
	const format = "the job has %d MiB of memory left, and a standby is started only with %d MiB; ask for more memory"
	return fmt.Errorf(format, max(left, 0)>>20, 2*g.estimate>>20)
}

// watch returns when ctx ends, or when the job has grown so much that the standby must make room.
func (g memoryGuard) watch(ctx context.Context) error {
	for ticks := time.Tick(memoryCheckPeriod); ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticks:
		}
		if left := g.bytesLeft(g.estimate); left < g.estimate/2 {
			return fmt.Errorf("the standby was ended, because the job had only %d MiB of memory left", max(left, 0)>>20)
		}
	}
}
