package health

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/inspect"
)

// releasePatience bounds the wait for the driver to free a dead job's memory, if the timeout does not.
const releasePatience = 30 * time.Second

// Probe checks a node on which no job of ours runs. What the kernel has logged before is a lead, but no
// verdict, since the GPU may have been reset since.
func Probe(ctx context.Context, config Config) host.Report {
	m := New(config, func(error) {})
	m.log = m.node.OpenLog(true)
	defer m.log.Close()
	history := m.log.Read()
	m.Expect()
	inventory := m.survey(ctx)
	m.selectIfUnwatched(ctx, inventory)
	m.assumeOwnSettings(ctx)
	report := m.probe(ctx, inventory, m.planCopies(m.selected))
	for _, g := range report.GPUs {
		for _, entry := range slices.Backward(history) {
			if entry.Concerns(g) && isFault(g, entry) {
				report.Checks = append(report.Checks, probes.Finding{
					Check: host.LogCheck, Verdict: probes.Unknown, Reason: "earlier-fault", Message: "logged earlier for GPU " + g.Label() + ": " + entry.Text,
				})
				break
			}
		}
	}
	return report
}

func isFault(g gpu.GPU, entry host.Entry) bool {
	if entry.Xid == nil {
		return entry.Fault != nil
	}
	finding, noteworthy := g.Interpret(*entry.Xid, nil)
	return noteworthy && finding.Verdict == probes.Unhealthy
}

// Probe checks the node once an attempt's processes are gone, and the driver has freed their memory.
func (m *Monitor) Probe(ctx context.Context, failure any) host.Report {
	m.Mute()
	m.assumeOwnSettings(ctx)
	own, communicating := m.jobGPUs(symptomsOf(failure))
	patience, cancel := context.WithTimeout(ctx, releasePatience)
	defer cancel()
	patience, cancel = proc.Within(patience, m.config.Timeout)
	defer cancel()
	for {
		inventory := m.survey(ctx)
		held := slices.ContainsFunc(own, func(before gpu.GPU) bool { return inventory.Since(before).Load.InUse() && !before.Load.InUse() })
		if !held || patience.Err() != nil || m.Fault().Found() {
			m.selectIfUnwatched(ctx, inventory)
			return m.probe(ctx, inventory, m.planCopies(communicating))
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// jobGPUs returns the GPUs that may be the job's, and those among which a broken copy could explain the failure.
func (m *Monitor) jobGPUs(symptoms probes.Symptoms) (own, communicating []gpu.GPU) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if symptoms.SuspectCopies {
		communicating = m.communicatingGPUs(symptoms.HungOnGPU)
	}
	return m.possible(), communicating
}

func (m *Monitor) survey(ctx context.Context) gpu.Inventory {
	ctx, cancel := proc.Within(ctx, m.config.Timeout)
	defer cancel()
	return inspect.Survey(ctx)
}

func (m *Monitor) probe(ctx context.Context, inventory gpu.Inventory, copies peerPlan) host.Report {
	deadline, cancel := proc.Within(ctx, m.config.Timeout)
	defer cancel()
	gpus, selection := m.candidates(inventory)
	var buses []string
	for _, g := range gpus {
		if g.Bus != "" {
			buses = append(buses, g.Bus)
		}
	}
	var links inspect.Links
	var unread error
	var reading sync.WaitGroup
	reading.Go(guarded("reading the node's links", func() { links, unread = inspect.ReadLinks(deadline, buses) }))
	plan := gpu.Plan{Known: slices.Concat(gpus, inventory.GPUs), Peers: copies.paths}
	trials, err := inspect.Exercise(deadline, plan, selection)
	reading.Wait()
	// The user's checks come last: one that uses a GPU would make it look taken.
	report := host.Report{Report: gpu.Judge(inventory, gpus, trials, err), Checks: m.runChecks(ctx)}

	m.mu.Lock()
	defer m.mu.Unlock()
	for i, command := range m.config.Checks {
		report.Checks[i] = m.excuse([2]string{host.UserCheck, command}, report.Checks[i])
	}
	if unread != nil {
		report.Checks = append(report.Checks, probes.Finding{Check: "links", Verdict: probes.Unknown, Reason: "unreadable", Message: unread.Error()})
	} else {
		whyUnused := func(port string) string { return m.usage.whyPortUnused(port, m.config.HasPeers) }
		report.Checks = slices.Concat(report.Checks, links.Routing, links.Ports.Since(m.ports, whyUnused))
	}
	if m.log.Problem != nil && len(report.GPUs) > 0 {
		report.Checks = append(report.Checks, *m.log.Problem)
	}
	if report.Checks == nil {
		report.Checks = []probes.Finding{}
	}
	m.readLog()
	for i, g := range report.GPUs { // what our own copies have made the kernel log
		for _, event := range m.events[g.UUID] {
			event = m.excuse([2]string{g.UUID, event.Reason}, event)
			if !slices.Contains(g.Findings, event) {
				report.GPUs[i].Add(event)
			}
		}
	}
	m.downgradeFaults(report.GPUs, copies)
	report.Sum()
	return report
}

// selectIfUnwatched finds the job's GPUs in an inventory, if the baseline has none.
func (m *Monitor) selectIfUnwatched(ctx context.Context, inventory gpu.Inventory) {
	m.mu.Lock()
	watched := len(m.baseline.GPUs) > 0
	m.mu.Unlock()
	if watched {
		return
	}
	ctx, cancel := proc.Within(ctx, m.config.Timeout)
	defer cancel()
	selected := inspect.Selected(ctx, inventory)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.selected = selected
}

// candidates returns the GPUs to probe, and a selection of them for CUDA if it would see others too.
func (m *Monitor) candidates(inventory gpu.Inventory) (gpus []gpu.GPU, selection string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readLog()
	m.probing = true
	watched := m.current()
	var uuids []string
	for _, before := range m.possible() {
		g := m.state(inventory, before).Vacant()
		// The watcher may have seen a fault that a new start of NVML hides, or hangs in.
		if i := slices.IndexFunc(watched, func(w gpu.GPU) bool { return w.Index == before.Index }); i >= 0 && g.Vitals == nil {
			g.Add(slices.DeleteFunc(watched[i].Findings, func(f probes.Finding) bool { return f.Verdict != probes.Unhealthy })...)
		}
		if gpus = append(gpus, g); g.Vitals != nil { // or it would end CUDA's list
			uuids = append(uuids, g.UUID)
		}
	}
	if len(gpus) == len(m.selected) {
		return gpus, ""
	}
	return gpus, strings.Join(append(uuids, "-1"), ",")
}

func (m *Monitor) runChecks(ctx context.Context) (findings []probes.Finding) {
	for _, command := range m.config.Checks {
		ctx, cancel := proc.Within(ctx, m.config.Timeout)
		findings = append(findings, inspect.Check(ctx, command))
		cancel()
	}
	return findings
}
