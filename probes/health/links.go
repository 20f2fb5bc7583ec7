package health

import (
	"context"
	"os"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes/gpu"
)

// This file gathers the facts that say which links the job can use: the ranks' settings, which can be read only while
// the ranks live, and the topology of the GPUs.

const (
	// A job sets its variables early, so the delay between two readings grows by a factor of 1.5.
	firstSettingsDelay = 200 * time.Millisecond
	maxSettingsDelay   = 5 * time.Minute
	settingsTimeout    = 10 * time.Second
	// lastSettingsTimeout is short, because the last reading holds up the kill.
	lastSettingsTimeout = 5 * time.Second
)

// keepSamplingSettings reads the settings of an attempt's processes again and again, until ctx ends.
func (m *Monitor) keepSamplingSettings(ctx context.Context, attempt *attemptState) {
	for delay := firstSettingsDelay; guard.Sleep(ctx, delay); delay = min(delay*3/2, maxSettingsDelay) {
		m.sampleSettings(ctx, attempt, settingsTimeout)
	}
}

// stopSamplingLocked ends keepSamplingSettings, and reports whether that was running. The caller must hold the lock.
func (m *Monitor) stopSamplingLocked() (wasSampling bool) {
	if m.stopSampling == nil {
		return false
	}
	m.stopSampling()
	m.stopSampling = nil
	return true
}

func (m *Monitor) sampleSettings(ctx context.Context, attempt *attemptState, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	processes := attempt.job.Processes()
	if len(processes) == 0 {
		return
	}
	settings := m.host.settings(ctx, processes)
	m.locked(func() { attempt.links.add(settings) })
}

// fallBackToOwnSettings uses stepwatch's own settings, which a job inherits, if none of the job's were read. That is
// the case when a job ends before the first reading, and under "stepwatch probe".
func (m *Monitor) fallBackToOwnSettings(ctx context.Context) {
	var needed bool
	m.locked(func() { needed = len(m.state.attempt.links.ranks) == 0 && m.state.hasLinks() })
	if !needed {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	settings := m.host.settings(ctx, []proc.Process{{PID: os.Getpid()}})
	m.locked(func() { m.state.attempt.links.add(settings) })
}

// readTopology asks NVML once how the GPUs are connected. Most runs never need to know.
func (m *Monitor) readTopology() {
	m.topologyOnce.Do(func() {
		ctx, cancel := m.withTimeout(context.Background())
		defer cancel()
		topology := m.gpus.topology(ctx)
		m.locked(func() { m.state.topology = topology })
	})
}

// planCopies returns the copies that the probe is to try between these GPUs.
func (m *Monitor) planCopies(gpus []gpu.GPU) copyPlan {
	if len(gpus) < 2 {
		return copyPlan{}
	}
	m.readTopology()
	amdProcessor := m.host.hasAMDProcessor()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state.attempt.links.planCopies(m.state.topology, gpus, amdProcessor)
}
