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

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/supervisor/inspect"
	"stepwatch/supervisor/proc"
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
}

// Monitor is safe for concurrent use. Only Baseline and Probe take time.
type Monitor struct {
	config Config
	warn   func(error)
	node   host.Tree

	mu       sync.Mutex
	log      *host.Log
	baseline gpu.Inventory
	selected []gpu.GPU // in the baseline
	ports    host.Ports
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
	fatal    string
	oomKills int
	killed   []int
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
	parts.Go(func() { checks = m.runChecks(ctx) })
	parts.Go(func() { links, _ = inspect.ReadLinks(deadline, nil) })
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

// watch starts the resident watcher, and returns its first survey.
func (m *Monitor) watch(ctx, deadline context.Context) gpu.Inventory {
	ctx, stop := context.WithCancel(ctx)
	first := make(chan gpu.Inventory, 1)
	go func() {
		defer stop()
		surveyed := false
		err := inspect.Watch(ctx, func(news gpu.News) {
			if m.hear(news); news.Inventory != nil && !surveyed {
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
		m.mu.Lock()
		m.addXid(func(g gpu.GPU) bool { return g.UUID == news.UUID }, news.Xid, "")
		m.mu.Unlock()
	} else {
		m.surveyed(*news.Inventory)
	}
	m.judge()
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
		m.mu.Lock()
		m.readLog()
		if !m.heard.IsZero() && time.Since(m.heard) > silence {
			m.tell("silence", "NVML has stopped answering, so the health of the GPUs is unknown")
		}
		m.mu.Unlock()
		m.judge()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.log.Close()
}

// The methods from here on need the lock, unless they are exported.

func (m *Monitor) readLog() {
	if m.log == nil { // there is no baseline
		return
	}
	for _, entry := range m.log.Read() {
		at := func(g gpu.GPU) bool { return g.Bus == entry.Bus }
		switch {
		case entry.Killed != 0:
			m.killed = append(m.killed[max(len(m.killed)-maxEvents, 0):], entry.Killed)
		case entry.Xid != 0:
			m.addXid(at, entry.Xid, entry.Text)
		default:
			m.add(at, entry.IOMMUFault())
		}
	}
}

func (m *Monitor) addXid(on func(gpu.GPU) bool, code int, line string) {
	if finding, noteworthy := gpu.Xid(code, line); noteworthy {
		m.add(on, finding)
	}
}

// add keeps the first event of each kind.
func (m *Monitor) add(on func(gpu.GPU) bool, finding probes.Finding) {
	i := slices.IndexFunc(m.selected, on)
	if i < 0 || m.events == nil || m.muted && (!m.probing || finding.Check != host.LogCheck) {
		return
	}
	g := m.selected[i]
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
	m.tell(g.UUID+finding.Reason, fmt.Sprintf("GPU %s: %s", g.Label(), finding.Message))
}

// tell warns once for each key.
func (m *Monitor) tell(key, message string) {
	if !m.told[key] {
		m.told[key] = true
		m.warn(errors.New("warning: " + message))
	}
}
