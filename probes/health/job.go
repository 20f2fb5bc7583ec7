package health

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/inspect"
)

// Job is what the monitor needs to know of a running attempt.
type Job interface {
	// Processes has parents before their children.
	Processes() []proc.Process
	// Ranks counts the ranks that have been seen on this node.
	Ranks() int
	// LastAdvance is when the job last made a step, or showed that it was at work.
	LastAdvance() time.Time
	// UsingCUDA counts the processes that have loaded the driver. It may take seconds.
	UsingCUDA() int
}

// Expect forgets the events of the last attempt, just before the next is launched.
func (m *Monitor) Expect() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readLog()
	if m.stopSampling != nil {
		m.stopSampling()
	}
	m.attempt = attempt{
		events: map[string][]probes.Finding{}, occurred: map[[2]string]time.Time{}, used: map[string]bool{}, oomKills: m.node.OOMKills(),
	}
}

// Follow names the attempt that was launched.
func (m *Monitor) Follow(job Job) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.job = job
	if m.hasLinks() {
		ctx, stop := context.WithCancel(context.Background())
		m.stopSampling = stop
		guard.Go("reading the job's settings", func() { m.followSettings(ctx, job) })
	}
}

// Mute ends the counting of events for this attempt, since a kill causes some of its own. It also takes
// the last sample of the job's settings, which may take a moment.
func (m *Monitor) Mute() {
	if job := m.mute(); job != nil {
		guard.Run("reading the job's settings", func() { m.sampleSettings(context.Background(), job, lastSampleTimeout) })
	}
}

// mute returns the job if its settings were still being sampled.
func (m *Monitor) mute() (sampled Job) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readLog()
	m.muted = true
	if m.stopSampling == nil {
		return nil
	}
	m.stopSampling()
	m.stopSampling = nil
	return m.job
}

// jobPIDs lists the pids of the job's processes. It needs the lock.
func (m *Monitor) jobPIDs() (pids []int) {
	if m.job == nil {
		return nil
	}
	for _, p := range m.job.Processes() {
		pids = append(pids, p.PID)
	}
	return pids
}

// claim notes the GPUs on which the job has a process. It needs the lock.
func (m *Monitor) claim(inventory gpu.Inventory) {
	var pids []int
	for _, before := range m.selected {
		load := inventory.Since(before).Load
		if m.job == nil || m.muted || m.used[before.UUID] || load == nil || len(load.PIDs) == 0 {
			continue
		}
		if pids == nil {
			pids = m.jobPIDs()
		}
		if load.Runs(pids) {
			m.used[before.UUID] = true
		}
	}
}

func wasGivenGPUs() bool {
	_, set := os.LookupEnv(inspect.SelectionVariable)
	return set
}

// possible returns the GPUs that may be the job's. It needs the lock.
func (m *Monitor) possible() []gpu.GPU {
	if wasGivenGPUs() || len(m.used) == 0 {
		return m.selected
	}
	return slices.DeleteFunc(slices.Clone(m.selected), func(g gpu.GPU) bool { return !m.used[g.UUID] })
}

// judge looks for a fault that must end the attempt at once. That takes a GPU which is certainly the
// job's: NVML lists the job on it, or NVML's pids are not ours, as in a container, and the job was given
// that GPU or has a CUDA process for every GPU. Of other faults the user is warned.
func (m *Monitor) judge() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.job == nil || m.muted || m.fatal.Found() {
		return
	}
	for _, g := range m.current() {
		for _, finding := range g.Findings {
			if finding.Verdict != probes.Unhealthy {
				continue
			}
			certain := m.used[g.UUID] || len(m.used) == 0 && wasGivenGPUs()
			if job := m.job; gpu.Fatal(finding) && !certain && len(m.used) == 0 && !m.told[warningKey(g, finding)] {
				certain = m.countCUDAUsers(job) >= len(m.selected) && job == m.job
			}
			if gpu.Fatal(finding) && certain {
				m.fatal = probes.Fault{GPU: g.Label(), Reason: finding.Reason, Message: finding.Message}
				return
			}
			finding.Message += "; the job is left alone while it advances"
			m.tellOf(g, finding)
		}
	}
}

// countCUDAUsers counts the job's processes that have loaded the driver. The caller must hold the lock,
// which is released during the count, since counting can take seconds.
func (m *Monitor) countCUDAUsers(job Job) int {
	m.mu.Unlock()
	defer m.mu.Lock()
	return job.UsingCUDA()
}

// current returns the GPUs that may be the job's, as they are now. It needs the lock.
func (m *Monitor) current() (gpus []gpu.GPU) {
	if len(m.baseline.GPUs) == 0 { // then there is no watcher
		return nil
	}
	for _, before := range m.possible() {
		gpus = append(gpus, m.state(m.latest, before))
	}
	return gpus
}

// Fatal tells of a fault with which the attempt cannot go on, or is empty.
func (m *Monitor) Fatal() probes.Fault {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.fatal
}

// Fault tells of a fault that can explain why the job hangs or has failed, or is empty.
func (m *Monitor) Fault() probes.Fault {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readLog()
	gpus := m.current()
	for i, g := range gpus {
		gpus[i].Findings = slices.DeleteFunc(g.Findings, func(f probes.Finding) bool { return !m.explainsHang(g, f) })
	}
	return host.Report{Report: gpu.Report{GPUs: gpus}}.Fault()
}

// GPUOf lists the indices of the GPUs on which NVML has last seen a process.
func (m *Monitor) GPUOf(pid int) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var labels []string
	for _, g := range m.latest.GPUs {
		if g.Load != nil && slices.Contains(g.Load.PIDs, pid) || len(m.selected) == 1 && g.UUID == m.selected[0].UUID {
			labels = append(labels, g.Label())
		}
	}
	return strings.Join(labels, ",")
}

// OOMKill tells whether the kernel has killed one of these processes for lack of memory, or is empty.
func (m *Monitor) OOMKill(pids []int) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readLog()
	if i := slices.IndexFunc(m.killed, func(pid int) bool { return slices.Contains(pids, pid) }); i >= 0 {
		return fmt.Sprintf("the kernel has killed pid %d for lack of memory", m.killed[i])
	}
	if m.node.OOMKills() > m.oomKills {
		return "the kernel has killed a process in the job's control group for lack of memory"
	}
	return ""
}
