// Package health follows the health of one node through a run: before the launch, while the job runs,
// and after a failure. It knows which GPUs are the job's, and what they were like at the launch.
package health

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/inspect"
)

const (
	logPeriod = 500 * time.Millisecond
	// silence is how long the watcher may say nothing before the user is told.
	silence = time.Minute
	// maxEvents bounds what is kept for one GPU, or of OOM kills.
	maxEvents = 16
)

// Config says how to check the node.
type Config struct {
	Checks []string
	// Timeout is the deadline of each child, or 0.
	Timeout time.Duration
	// HasPeers means that the job has a stepwatch on another node.
	HasPeers bool
}

// Monitor is safe for concurrent use. Only Baseline, Mute and Probe take time.
type Monitor struct {
	config Config
	warn   func(error)
	node   host.Tree
	// inspector is the monitor's own, so that a sample never makes a look wait.
	inspector    inspect.Inspector
	topologyOnce sync.Once

	mu       sync.Mutex
	log      *host.Log
	baseline gpu.Inventory
	selected []gpu.GPU // in the baseline
	ports    host.Ports
	topology []gpu.Path
	latest   gpu.Inventory
	heard    time.Time       // from the watcher; zero if there is none
	told     map[string]bool // the warnings that were given
	// accepted are the faults with which the job was launched all the same, by GPU and reason or by command.
	accepted map[[2]string]bool
	attempt
}

// attempt is all that is forgotten at a restart.
type attempt struct {
	job      Job
	muted    bool                        // our kill has begun, and causes events of its own
	probing  bool                        // our own copies have begun, which the IOMMU may refuse
	events   map[string][]probes.Finding // by UUID
	used     map[string]bool             // the UUIDs on which NVML has listed a process of the job
	fatal    probes.Fault
	oomKills int
	killed   []int
	// occurred has, by UUID and reason, when an event last came or a lasting fault was first seen.
	occurred map[[2]string]time.Time
	usage    usage
	// stopSampling is nil unless the job's settings are being sampled.
	stopSampling context.CancelFunc
}

// New returns a monitor that has seen nothing yet. warn hears of what ends no attempt, and must not block.
func New(config Config, warn func(error)) *Monitor {
	return &Monitor{config: config, warn: warn, told: map[string]bool{}, accepted: map[[2]string]bool{}}
}

// Baseline checks the node before the first launch, and goes on watching it until ctx ends. It creates
// no CUDA context, so it costs the job next to nothing. The faults that it reports never count again.
func (m *Monitor) Baseline(ctx context.Context) host.Report {
	var checks []probes.Finding
	var links inspect.Links
	var inventory gpu.Inventory
	var selected []gpu.GPU
	deadline, cancel := proc.Within(ctx, m.config.Timeout)
	defer cancel()
	var parts sync.WaitGroup
	parts.Go(guarded("running the --check commands", func() { checks = m.runChecks(ctx) }))
	parts.Go(guarded("reading the node's links", func() { links, _ = inspect.ReadLinks(deadline, nil) }))
	if inspect.MayHaveDriver() {
		inventory = m.watch(ctx, deadline)
		selected = inspect.Selected(deadline, inventory)
	}
	parts.Wait()

	m.mu.Lock()
	defer m.mu.Unlock()
	m.log, m.baseline, m.selected, m.ports = m.node.OpenLog(false), inventory, selected, links.Ports
	go m.followLog(ctx)
	report := host.Report{Checks: checks}
	if problem := inventory.Problem; problem != nil && problem.Reason != gpu.NoDriver {
		m.tell("", "the GPUs are not watched: "+problem.Message)
	}
	for _, g := range selected {
		g = g.Vacant()
		report.GPUs = append(report.GPUs, g)
		for _, finding := range g.Findings {
			if finding.Verdict == probes.Unhealthy {
				m.accepted[[2]string{g.UUID, finding.Reason}] = true
			} else if finding.Verdict == probes.Unknown && finding.Reason != gpu.Slowdown {
				m.tellOf(g, finding)
			}
		}
	}
	for i, finding := range checks {
		m.accepted[[2]string{host.UserCheck, m.config.Checks[i]}] = finding.Verdict == probes.Unhealthy
		if finding.Verdict == probes.Unknown {
			m.tell(finding.Message, finding.Message)
		}
	}
	report.Sum()
	return report
}

// guarded returns a function that runs work, and turns a panic of work into a warning.
func guarded(task string, work func()) func() {
	return func() { guard.Run(task, work) }
}

// watch starts the resident watcher, and returns its first survey.
func (m *Monitor) watch(ctx, deadline context.Context) gpu.Inventory {
	ctx, stop := context.WithCancel(ctx)
	first := make(chan gpu.Inventory, 1)
	go func() {
		defer stop()
		surveyed := false
		err := inspect.Watch(ctx, func(news gpu.News) {
			guard.Run("watching the GPUs", func() { m.hear(news) })
			if news.Inventory != nil && !surveyed {
				first <- *news.Inventory
				surveyed = true
			}
		})
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.heard = (time.Time{}); !surveyed {
			first <- gpu.Unanswered(err)
		} else if ctx.Err() == nil && !errors.Is(err, io.EOF) && !proc.Terminated(err) {
			m.tell("", fmt.Sprint("the GPUs are no longer watched: ", err))
		}
	}()
	select {
	case inventory := <-first:
		if inventory.Problem != nil {
			stop()
		}
		return inventory
	case <-deadline.Done():
		stop()
		return gpu.Unanswered(deadline.Err())
	}
}

func (m *Monitor) hear(news gpu.News) {
	if news.Inventory == nil {
		m.hearXid(news.UUID, news.Xid)
	} else {
		m.surveyed(*news.Inventory)
	}
	m.judge()
}

func (m *Monitor) hearXid(uuid string, event gpu.XidEvent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, g := range m.selected {
		if g.UUID != "" && g.UUID == uuid {
			m.addXid(g, event)
		}
	}
}

func (m *Monitor) surveyed(inventory gpu.Inventory) {
	m.mu.Lock()
	defer m.mu.Unlock()
	previous := m.latest
	m.latest, m.heard = inventory, time.Now()
	m.claim(inventory)
	for _, before := range m.possible() {
		g := inventory.Since(before)
		for _, finding := range g.Findings {
			if finding.Verdict == probes.Unknown && !m.muted && slices.Contains(previous.Since(before).Findings, finding) {
				m.tellOf(g, finding)
			}
			key := [2]string{g.UUID, finding.Reason}
			if finding.Verdict == probes.Unhealthy && m.occurred != nil && m.occurred[key].IsZero() {
				m.occurred[key] = m.heard
			}
		}
	}
}

func (m *Monitor) followLog(ctx context.Context) {
	ticker := time.NewTicker(logPeriod)
	defer ticker.Stop()
	for ctx.Err() == nil {
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
		guard.Run("reading the kernel's log", func() {
			m.poll()
			m.judge()
		})
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.log.Close()
}

func (m *Monitor) poll() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readLog()
	if !m.heard.IsZero() && time.Since(m.heard) > silence {
		m.tell("silence", "NVML has stopped answering, so the health of the GPUs is unknown")
	}
}

// The methods from here on need the lock, unless they are exported.

func (m *Monitor) readLog() {
	if m.log == nil { // there is no baseline
		return
	}
	for _, entry := range m.log.Read() {
		if entry.Killed != 0 {
			m.killed = append(m.killed[max(len(m.killed)-maxEvents, 0):], entry.Killed)
		}
		for _, g := range m.selected {
			switch {
			case !entry.Concerns(g):
			case entry.Xid != nil:
				m.addXid(g, *entry.Xid)
			default:
				m.add(g, *entry.Fault)
			}
		}
	}
}

func (m *Monitor) addXid(g gpu.GPU, event gpu.XidEvent) {
	var pids []int
	if len(g.Instances) > 0 { // then the job's processes tell which MIG instance is the job's
		pids = m.jobPIDs()
		if latest := m.latest.Since(g); len(latest.Instances) > 0 {
			g.Instances = latest.Instances
		}
	}
	if finding, noteworthy := g.Interpret(event, pids); noteworthy {
		m.add(g, finding)
	}
}

// add keeps the first event of each kind.
func (m *Monitor) add(g gpu.GPU, finding probes.Finding) {
	if m.events == nil || m.muted && (!m.probing || finding.Check != host.LogCheck) {
		return
	}
	key := [2]string{g.UUID, finding.Reason}
	if finding.Reason == host.IOMMUFault && m.occurred[key].IsZero() {
		guard.Go("asking how the GPUs are connected", m.readTopology)
	}
	if finding.Verdict == probes.Unhealthy {
		m.occurred[key] = time.Now()
	}
	known := slices.ContainsFunc(m.events[g.UUID], func(f probes.Finding) bool { return f.Reason == finding.Reason && f.Verdict == finding.Verdict })
	if !known && (len(m.events[g.UUID]) < maxEvents || finding.Verdict == probes.Unhealthy) {
		m.events[g.UUID] = append(m.events[g.UUID], finding)
		if finding.Verdict == probes.Unknown {
			m.tellOf(g, finding)
		}
	}
}

// state returns one of the selected GPUs as it is in an inventory, with its events.
func (m *Monitor) state(inventory gpu.Inventory, before gpu.GPU) gpu.GPU {
	g := inventory.Since(before)
	g.Add(m.events[g.UUID]...)
	g.Findings = slices.Clone(g.Findings)
	for i, finding := range g.Findings {
		g.Findings[i] = m.excuse([2]string{g.UUID, finding.Reason}, finding)
	}
	return g
}

func (m *Monitor) excuse(key [2]string, finding probes.Finding) probes.Finding {
	if finding.Verdict == probes.Unhealthy && m.accepted[key] {
		finding.Verdict, finding.Message = probes.Unknown, finding.Message+", as at the launch"
	}
	return finding
}

func (m *Monitor) tellOf(g gpu.GPU, finding probes.Finding) {
	m.tell(warningKey(g, finding), fmt.Sprintf("GPU %s: %s", g.Label(), finding.Message))
}

// warningKey is the same for all GPUs if the fault is that of an NVSwitch, so that the user hears of the fault once.
func warningKey(g gpu.GPU, finding probes.Finding) string {
	if finding.Reason == gpu.SwitchFailed || finding.Reason == gpu.SwitchPortFailed {
		return finding.Reason
	}
	return g.UUID + finding.Reason
}

// tell warns once for each key.
func (m *Monitor) tell(key, message string) {
	if !m.told[key] {
		m.told[key] = true
		m.warn(errors.New("warning: " + message))
	}
}
