package health

import (
	"context"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes"
)

// Job is what the monitor needs to know of a running attempt.
type Job interface {
	// Processes lists the job's processes, with parents before their children.
	Processes() []proc.Process
	// Ranks counts the ranks that have been seen on this node.
	Ranks() int
	// LastAdvance is when the job last made a step, or showed that it was working.
	LastAdvance() time.Time
	// UsingCUDA counts the ranks that have loaded the CUDA driver. It may take seconds.
	UsingCUDA() int
}

// BeginAttempt forgets the last attempt. Call it just before a launch: events count from this moment on.
func (m *Monitor) BeginAttempt() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readKernelLogLocked()
	m.stopSamplingLocked()
	m.state.beginAttempt(m.host.oomKills())
}

// FollowJob gives the monitor the job that was just launched. Call it once for each attempt.
func (m *Monitor) FollowJob(job Job) {
	m.mu.Lock()
	defer m.mu.Unlock()
	attempt := m.state.attempt
	attempt.job = job
	if m.state.hasLinks() {
		ctx, stop := context.WithCancel(context.Background())
		m.stopSampling = stop
		guard.Go("reading the job's settings", func() { m.keepSamplingSettings(ctx, attempt) })
	}
}

// StopCountingEvents ends the counting of events for this attempt. Call it before the job is killed, since a kill
// causes events of its own. It also reads the job's settings one last time, which may take up to lastSettingsTimeout.
func (m *Monitor) StopCountingEvents() {
	var attempt *attemptState
	var wasSampling bool
	m.locked(func() {
		m.readKernelLogLocked()
		attempt = m.state.attempt
		attempt.events.killed = true
		wasSampling = m.stopSamplingLocked()
	})
	if wasSampling {
		guard.Run("reading the job's settings", func() {
			m.sampleSettings(context.Background(), attempt, lastSettingsTimeout)
		})
	}
}

// FatalFault returns the fault with which the attempt cannot go on, or the zero Fault.
func (m *Monitor) FatalFault() probes.Fault {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state.attempt.fatalFault
}

// ExplainingFault returns a fault that can explain why the job hangs or has failed, or the zero Fault.
func (m *Monitor) ExplainingFault() probes.Fault {
	job := m.jobStatus()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readKernelLogLocked()
	facts := m.state.relevance(job)
	for _, fault := range m.state.watchedFaults() {
		if facts.explainsHang(fault.device, fault.finding) {
			return fault.summary()
		}
	}
	return probes.Fault{}
}

// jobStatus asks the job about itself. The monitor's lock is not held meanwhile, since the job has locks of its own.
func (m *Monitor) jobStatus() jobStatus {
	var job Job
	m.locked(func() { job = m.state.attempt.job })
	if job == nil {
		return jobStatus{}
	}
	return jobStatus{launched: true, ranks: job.Ranks(), lastAdvance: job.LastAdvance()}
}

// GPUOf lists the GPUs on which NVML has last seen a process, as in "0,3". If the job can see only one GPU, that GPU is
// always listed.
func (m *Monitor) GPUOf(pid int) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	visible := m.state.baseline.visible
	var labels []string
	for _, device := range m.state.survey.GPUs {
		runsProcess := device.Load.RunsAnyOf([]int{pid})
		isOnlyGPU := len(visible) == 1 && device.UUID == visible[0].UUID
		if runsProcess || isOnlyGPU {
			labels = append(labels, device.Label())
		}
	}
	return strings.Join(labels, ",")
}

// OOMKill says that the kernel has killed one of these processes for lack of memory, or returns "".
func (m *Monitor) OOMKill(pids []int) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readKernelLogLocked()
	return m.state.attempt.oomKills.describe(pids, m.host.oomKills())
}
