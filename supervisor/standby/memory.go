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
	// maxEstimate bounds the estimate of the standby's size. A larger rank is large because of its model and its data.
	maxEstimate = 1 << 30
	// memoryCheckPeriod is how often the room is checked while there is a standby.
	memoryCheckPeriod = 500 * time.Millisecond
)

// memoryGuard compares the room that the job has left with what the standby needs.
type memoryGuard struct {
	// estimate is the most that the standby is expected to take, which is the size of the largest rank.
	estimate int64
	// jobRSS is the sum over the job's Python processes, when they made their first step.
	jobRSS int64
	// room returns the bytes that are left below the limit of the control group, if there is a limit.
	room func() (bytes int64, isLimited bool)
}

func newMemoryGuard(offers []Offer) memoryGuard {
	g := memoryGuard{room: host.Root("").MemoryRoom}
	for _, offer := range offers {
		for _, process := range offer.Processes {
			g.estimate = max(g.estimate, min(int64(process.RSS), maxEstimate))
			g.jobRSS += int64(process.RSS)
		}
	}
	return g
}

// bytesLeft returns the room below the tightest limit, which may be the node's memory itself.
func (g memoryGuard) bytesLeft() int64 {
	available := int64(procfs.ReadHostUsage().AvailableBytes)
	if room, isLimited := g.room(); isLimited {
		return min(room, available)
	}
	// Without control groups, Slurm may enforce its limit by adding up the resident memory of the job's processes.
	if limit, isLimited := launcher.SlurmMemoryLimit(os.Environ()); isLimited {
		return min(limit-g.jobRSS, available)
	}
	return available
}

// checkBeforeStart demands room for the standby, and as much again for the job to grow.
func (g memoryGuard) checkBeforeStart() error {
	left := g.bytesLeft()
	if left >= 2*g.estimate {
		return nil
	}
	const format = "the job has %d MiB of memory left, and a standby is started only with %d MiB"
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
		if left := g.bytesLeft(); left < g.estimate/2 {
			return fmt.Errorf("the standby was ended, because the job had only %d MiB of memory left", max(left, 0)>>20)
		}
	}
}
