package health

import (
	"context"
	"sync"

	"stepwatch/internal/guard"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

// baseline is what the node was like before the first launch. Later readings are compared with the baseline, because
// old errors and uncabled ports say nothing about a job.
type baseline struct {
	// watched means that NVML listed GPUs before the launch, and that the watcher follows them.
	watched bool
	// visible are the GPUs that the job can see.
	visible []gpu.GPU
	ports   host.Ports
	// faults and failedChecks are what was already wrong. The job may have been launched all the same, as under
	// "--cordon off", so these never count as faults again. failedChecks has the commands as its keys.
	faults       map[faultKey]bool
	failedChecks map[string]bool
}

// Baseline checks the node before the first launch, and goes on watching the node until ctx ends. It creates no CUDA
// context, so it costs the job next to nothing. The faults that it reports never count again.
func (m *Monitor) Baseline(ctx context.Context) host.Report {
	limited, cancel := m.withTimeout(ctx)
	defer cancel()

	var checks []probes.Finding
	var ports host.Ports
	var reading sync.WaitGroup
	reading.Go(guarded("running the --check commands", func() { checks = m.runChecks(ctx) }))
	reading.Go(guarded("reading the node's links", func() {
		links, _ := m.host.links(limited, nil)
		ports = links.Ports
	}))
	var inventory gpu.Inventory
	var visible []gpu.GPU
	if m.gpus.mayHaveDriver() {
		inventory = m.startWatcher(ctx, limited)
		visible = m.gpus.visible(limited, inventory)
	}
	reading.Wait()

	m.mu.Lock()
	defer m.mu.Unlock()
	m.kernelLog, m.kernelLogProblem = m.host.openKernelLog(false)
	go m.followKernelLog(ctx)
	m.state.baseline.ports = ports
	report := host.Report{Checks: checks}
	report.GPUs = m.state.recordBaselineGPUs(inventory, visible)
	if m.config.ChecksRunInContainer {
		m.state.ignoreChecksFailingAtLaunch(m.config.Checks, checks)
	} else {
		m.state.recordBaselineChecks(m.config.Checks, checks)
	}
	report.SetVerdicts()
	return report
}

// guarded returns a function that runs work, and turns a panic of work into a warning.
func guarded(task string, work func()) func() {
	return func() { guard.Run(task, work) }
}

// runChecks runs the --check commands one after another, and returns one finding for each.
func (m *Monitor) runChecks(ctx context.Context) []probes.Finding {
	var findings []probes.Finding
	for _, command := range m.config.Checks {
		limited, cancel := m.withTimeout(ctx)
		findings = append(findings, m.host.runCheck(limited, command))
		cancel()
	}
	return findings
}

// recordBaselineGPUs remembers the GPUs and their faults, and warns of what is doubtful. It returns the GPUs as they
// are to be reported.
func (s *nodeState) recordBaselineGPUs(inventory gpu.Inventory, visible []gpu.GPU) []gpu.GPU {
	s.baseline.watched = len(inventory.GPUs) > 0
	s.baseline.visible = visible
	if problem := inventory.Problem; problem != nil && problem.Reason != gpu.NoDriver {
		s.warnings.once(unwatchedWarning, "the GPUs are not watched: "+problem.Message)
	}
	var reported []gpu.GPU
	for _, device := range visible {
		device = device.WithHeldMemoryFinding()
		reported = append(reported, device)
		for _, finding := range device.Findings {
			switch {
			case finding.Verdict == probes.Unhealthy:
				s.baseline.faults[keyOf(device, finding)] = true
			case finding.Verdict == probes.Unknown && finding.Reason != gpu.Slowdown:
				s.warnings.aboutGPU(device, finding)
			}
		}
	}
	return reported
}

// recordBaselineChecks remembers the --check commands that have failed, and warns of those with an unclear result.
func (s *nodeState) recordBaselineChecks(commands []string, findings []probes.Finding) {
	for i, finding := range findings {
		s.baseline.failedChecks[commands[i]] = finding.Verdict == probes.Unhealthy
		if finding.Verdict == probes.Unknown {
			s.warnings.once(finding.Message, finding.Message)
		}
	}
}

// ignoreChecksFailingAtLaunch is recordBaselineChecks in a container. It gives the verdict Unknown to each finding of a
// check that has not passed, and such a check never counts as a fault.
func (s *nodeState) ignoreChecksFailingAtLaunch(commands []string, findings []probes.Finding) {
	for i := range findings {
		finding := &findings[i]
		if finding.Verdict == probes.Healthy {
			continue
		}
		s.baseline.failedChecks[commands[i]] = true
		finding.Verdict = probes.Unknown
		s.warnings.once(finding.Message, finding.Message+"; the check runs in the task's container, so it is ignored. "+
			"Mount what the check needs, or pass --check to a stepwatch before the task's command")
	}
}

// discountGPUFault gives the verdict Unknown to a fault that the GPU already had at the launch.
func (b baseline) discountGPUFault(device gpu.GPU, finding probes.Finding) probes.Finding {
	if b.faults[keyOf(device, finding)] {
		return markPreexisting(finding)
	}
	return finding
}

// discountCheck gives the verdict Unknown to the failure of a --check command that already failed at the launch.
func (b baseline) discountCheck(command string, finding probes.Finding) probes.Finding {
	if b.failedChecks[command] {
		return markPreexisting(finding)
	}
	return finding
}

// markPreexisting turns a fault that was there before the launch into a finding that does not count.
func markPreexisting(finding probes.Finding) probes.Finding {
	if finding.Verdict == probes.Unhealthy {
		finding.Verdict = probes.Unknown
		finding.Message += ", which was already so before the job started"
	}
	return finding
}
