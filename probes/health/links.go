package health

import (
	"context"
	"os"
	"slices"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/probes/gpu"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
)

// This file finds out which links the job can use: it samples the ranks' settings while the ranks live,
// and reads how the GPUs are connected.

const (
	// A job sets its variables early, so the delay between two samples grows by a factor of 1.5.
	firstSampleDelay = 200 * time.Millisecond
	maxSampleDelay   = 5 * time.Minute
	sampleTimeout    = 10 * time.Second
	// lastSampleTimeout is short, because that sample holds up the kill.
	lastSampleTimeout = 5 * time.Second
)

// hasLinks reports whether the node has any link that a job could use. It needs the lock.
func (m *Monitor) hasLinks() bool { return len(m.selected) > 1 || len(m.ports) > 0 }

// followSettings samples the job until ctx ends.
func (m *Monitor) followSettings(ctx context.Context, job Job) {
	for delay := firstSampleDelay; ; delay = min(delay*3/2, maxSampleDelay) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
			m.sampleSettings(ctx, job, sampleTimeout)
		}
	}
}

func (m *Monitor) sampleSettings(ctx context.Context, job Job, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	processes := job.Processes()
	if len(processes) == 0 {
		return
	}
	sample := m.inspector.Settings(ctx, processes)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.job == job {
		m.usage.note(sample)
	}
}

// assumeOwnSettings uses this process's settings if none of the job's were sampled. That happens when a job
// ends before the first sample, and under "stepwatch probe". A job inherits these settings.
func (m *Monitor) assumeOwnSettings(ctx context.Context) {
	m.mu.Lock()
	needed := len(m.usage.ranks) == 0 && m.hasLinks()
	m.mu.Unlock()
	if !needed {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, sampleTimeout)
	defer cancel()
	sample := m.inspector.Settings(ctx, []proc.Process{{PID: os.Getpid()}})
	m.mu.Lock()
	defer m.mu.Unlock()
	m.usage.note(sample)
}

// readTopology asks once how the GPUs are connected. Most runs never need to know.
func (m *Monitor) readTopology() {
	m.topologyOnce.Do(func() {
		ctx, cancel := proc.Within(context.Background(), m.config.Timeout)
		defer cancel()
		topology := inspect.Topology(ctx)
		m.mu.Lock()
		defer m.mu.Unlock()
		m.topology = topology
	})
}

// communicatingGPUs returns the GPUs between which the job can have copied. A job of one process counts
// only if NVML has listed that process on several GPUs, and hung is set, which means that the job was waiting
// for a GPU or in a collective. It needs the lock.
func (m *Monitor) communicatingGPUs(hung bool) []gpu.GPU {
	if m.job == nil {
		return nil
	}
	gpus := m.possible()
	seenRanks := max(len(m.usage.ranks), m.job.Ranks())
	localRanks := max(seenRanks, m.usage.declaredLocalRanks())
	if len(m.used) > 0 && seenRanks == localRanks {
		gpus = slices.DeleteFunc(slices.Clone(gpus), func(g gpu.GPU) bool { return !m.used[g.UUID] })
	}
	usesCUDA := m.usage.cuda || len(m.used) > 0
	if usesCUDA && localRanks > 1 || hung && len(m.used) > 1 {
		return gpus
	}
	return nil
}

// copiesDirectly reports whether a hung job can be waiting for a direct copy to or from g. It needs the lock.
func (m *Monitor) copiesDirectly(g gpu.GPU) bool {
	paths := m.usage.directPaths(m.topology, m.communicatingGPUs(true), nccl.DefaultP2PLevel)
	return slices.ContainsFunc(paths, func(path gpu.Path) bool { return path.Low == g.Index || path.High == g.Index })
}

// planCopies decides which copies the probe tries between some GPUs.
func (m *Monitor) planCopies(gpus []gpu.GPU) peerPlan {
	if len(gpus) < 2 {
		return peerPlan{}
	}
	m.readTopology()
	amd := m.node.HasAMDProcessor()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.usage.planCopies(m.topology, gpus, amd)
}
