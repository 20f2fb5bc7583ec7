package health

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/inspect"
)

const (
	// memoryReleaseTimeout bounds the wait for the driver to free a dead job's memory. A shorter Config.Timeout wins.
	memoryReleaseTimeout = 30 * time.Second
	memoryReleasePeriod  = 200 * time.Millisecond
)

// Probe checks a node on which stepwatch runs no job. A fault that the kernel has logged earlier is reported with the
// verdict Unknown, since the GPU may have been reset since.
func Probe(ctx context.Context, config Config) host.Report {
	return New(config, func(error) {}).probeWithoutJob(ctx)
}

func (m *Monitor) probeWithoutJob(ctx context.Context) host.Report {
	m.kernelLog, m.kernelLogProblem = m.host.openKernelLog(true)
	defer m.kernelLog.Close()
	history := m.kernelLog.Read()
	m.BeginAttempt()
	survey := m.survey(ctx)
	m.findVisibleGPUsIfUnwatched(ctx, survey)
	m.fallBackToOwnSettings(ctx)
	report := m.checkNode(ctx, survey, m.planCopies(m.state.baseline.visible))
	for _, device := range report.GPUs {
		if entry, found := lastLoggedFault(device, history); found {
			report.Checks = append(report.Checks, probes.Finding{
				Check:   host.LogCheck,
				Verdict: probes.Unknown,
				Reason:  "earlier-fault",
				Message: "logged earlier for GPU " + device.Label() + ": " + entry.Text,
			})
		}
	}
	return report
}

func lastLoggedFault(device gpu.GPU, history []host.LogEntry) (entry host.LogEntry, found bool) {
	for _, entry := range slices.Backward(history) {
		if entry.Concerns(device) && isFault(device, entry) {
			return entry, true
		}
	}
	return host.LogEntry{}, false
}

func isFault(device gpu.GPU, entry host.LogEntry) bool {
	if entry.Xid == nil {
		return entry.Fault != nil
	}
	finding, noteworthy := device.InterpretXid(*entry.Xid, nil)
	return noteworthy && finding.Verdict == probes.Unhealthy
}

// Probe checks the node after a failed attempt, whose processes must be gone. The symptoms decide whether copies
// between GPUs are tried.
func (m *Monitor) Probe(ctx context.Context, symptoms probes.Symptoms) host.Report {
	m.StopCountingEvents()
	m.fallBackToOwnSettings(ctx)
	job := m.jobStatus()
	var jobGPUs, communicating []gpu.GPU
	m.locked(func() {
		jobGPUs = m.state.ownership().possibleGPUs()
		if symptoms.SuspectCopies {
			communicating = m.state.relevance(job).communicatingGPUs(symptoms.HungOnGPU)
		}
	})
	survey := m.awaitMemoryRelease(ctx, jobGPUs)
	m.findVisibleGPUsIfUnwatched(ctx, survey)
	return m.checkNode(ctx, survey, m.planCopies(communicating))
}

// awaitMemoryRelease surveys the GPUs until the driver has freed the dead job's memory, because the probe leaves out a
// GPU that is in use. It gives up at a timeout, or as soon as a fault is known. It returns the last survey.
func (m *Monitor) awaitMemoryRelease(ctx context.Context, jobGPUs []gpu.GPU) gpu.Inventory {
	waiting, cancelRelease := context.WithTimeout(ctx, memoryReleaseTimeout)
	defer cancelRelease()
	waiting, cancelTimeout := m.withTimeout(waiting)
	defer cancelTimeout()
	for {
		survey := m.survey(ctx)
		held := slices.ContainsFunc(jobGPUs, func(atLaunch gpu.GPU) bool {
			return survey.CompareWith(atLaunch).Load.InUse() && !atLaunch.Load.InUse()
		})
		if !held || waiting.Err() != nil || m.ExplainingFault().Found() {
			return survey
		}
		time.Sleep(memoryReleasePeriod)
	}
}

func (m *Monitor) survey(ctx context.Context) gpu.Inventory {
	ctx, cancel := m.withTimeout(ctx)
	defer cancel()
	return m.gpus.survey(ctx)
}

// findVisibleGPUsIfUnwatched takes the job's GPUs from a survey, if NVML listed none at the baseline.
func (m *Monitor) findVisibleGPUsIfUnwatched(ctx context.Context, survey gpu.Inventory) {
	var watched bool
	m.locked(func() { watched = m.state.baseline.watched })
	if watched {
		return
	}
	ctx, cancel := m.withTimeout(ctx)
	defer cancel()
	visible := m.gpus.visible(ctx, survey)
	m.locked(func() { m.state.baseline.visible = visible })
}

// checkNode runs the CUDA probe and the --check commands, reads the links, and makes a report of it all.
func (m *Monitor) checkNode(ctx context.Context, survey gpu.Inventory, copies copyPlan) host.Report {
	limited, cancel := m.withTimeout(ctx)
	defer cancel()
	var gpus []gpu.GPU
	var visibleDevices string
	m.locked(func() {
		m.readKernelLogLocked()
		m.state.attempt.events.probing = true
		gpus, visibleDevices = m.state.gpusToProbe(survey)
	})

	var links inspect.Links
	var linksErr error
	var reading sync.WaitGroup
	reading.Go(guarded("reading the node's links", func() { links, linksErr = m.host.links(limited, busesOf(gpus)) }))
	plan := gpu.ProbePlan{Known: slices.Concat(gpus, survey.GPUs), CopyPaths: copies.paths}
	updates, probeErr := m.gpus.runProbe(limited, plan, visibleDevices)
	reading.Wait()
	report := host.Report{Report: gpu.ProbeReport(survey, gpus, updates, probeErr), Checks: []probes.Finding{}}
	// The user's checks come last, because a check that uses a GPU would make that GPU look taken.
	userChecks := m.runChecks(ctx)
	job := m.jobStatus()

	m.mu.Lock()
	defer m.mu.Unlock()
	for i, finding := range userChecks {
		report.Checks = append(report.Checks, m.state.baseline.discountCheck(m.config.Checks[i], finding))
	}
	report.Checks = append(report.Checks, m.state.linkFindings(links, linksErr)...)
	if m.kernelLogProblem != nil && len(report.GPUs) > 0 {
		report.Checks = append(report.Checks, *m.kernelLogProblem)
	}
	m.readKernelLogLocked()
	m.state.addMissingEvents(report.GPUs)
	m.state.relevance(job).downgradeFaults(report.GPUs, copies)
	report.SetVerdicts()
	return report
}

func busesOf(gpus []gpu.GPU) []string {
	var buses []string
	for _, device := range gpus {
		if device.Bus != "" {
			buses = append(buses, device.Bus)
		}
	}
	return buses
}

// gpusToProbe returns the GPUs that may be the job's, with all that is known of them. If CUDA would see other GPUs too,
// visibleDevices is a value of CUDA_VISIBLE_DEVICES that hides the others. Otherwise it is empty.
func (s *nodeState) gpusToProbe(survey gpu.Inventory) (gpus []gpu.GPU, visibleDevices string) {
	watchedFaults := s.watchedFaults()
	var answering []string
	for _, atLaunch := range s.ownership().possibleGPUs() {
		device := s.gpuIn(survey, atLaunch).WithHeldMemoryFinding()
		if device.Hardware != nil {
			// CUDA stops reading the variable at the first GPU that it cannot find, so only answering GPUs are named.
			answering = append(answering, device.UUID)
		} else {
			// A new start of NVML may hide a fault that the watcher has seen, or may hang because of that fault.
			for _, fault := range watchedFaults {
				if fault.device.Index == atLaunch.Index {
					device.AddFindings(fault.finding)
				}
			}
		}
		gpus = append(gpus, device)
	}
	if len(gpus) == len(s.baseline.visible) {
		return gpus, ""
	}
	// The entry "-1" ends the list, and keeps the value from being empty.
	return gpus, strings.Join(append(answering, "-1"), ",")
}

// linkFindings judges a reading of the node's links, which has failed if err is not nil.
func (s *nodeState) linkFindings(links inspect.Links, err error) []probes.Finding {
	if err != nil {
		return []probes.Finding{{Check: "links", Verdict: probes.Unknown, Reason: "unreadable", Message: err.Error()}}
	}
	return slices.Concat(links.Routing, links.Ports.CompareWith(s.baseline.ports, s.attempt.links.whyPortUnused))
}

// addMissingEvents gives the probed GPUs the events that came during the probe, such as those caused by its copies.
func (s *nodeState) addMissingEvents(probed []gpu.GPU) {
	for i, device := range probed {
		for _, event := range s.attempt.events.byUUID[device.UUID] {
			event = s.baseline.discountGPUFault(device, event)
			if !slices.Contains(device.Findings, event) {
				probed[i].AddFindings(event)
			}
		}
	}
}
