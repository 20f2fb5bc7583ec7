package health

import (
	"slices"
	"sync"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

// nodeState is all that is known of the node's health. Its methods take readings in, and answer questions. They are
// not safe for concurrent use.
type nodeState struct {
	layout   jobLayout
	baseline baseline
	// survey is the watcher's latest survey.
	survey gpu.Inventory
	// surveyedAt is when that survey came. It is zero while no watcher runs.
	surveyedAt time.Time
	topology   []gpu.Path
	warnings   warnings
	// attempt is replaced at each launch, and is never nil.
	attempt *attemptState
}

// attemptState is the part of a nodeState that is forgotten at a restart.
type attemptState struct {
	// job is nil until the attempt's command has started.
	job    Job
	events gpuEvents
	// usedGPUs holds the UUIDs of the GPUs on which NVML has listed a process of the job.
	usedGPUs map[string]bool
	links    linkUsage
	oomKills oomKills
	// fatalFault is the first fault with which the attempt cannot go on.
	fatalFault probes.Fault
}

func newNodeState(layout jobLayout, warn func(error)) nodeState {
	return nodeState{
		layout:   layout,
		baseline: baseline{faults: map[faultKey]bool{}, failedChecks: map[string]bool{}},
		warnings: warnings{warn: warn, given: map[string]bool{}},
		attempt:  newAttemptState(layout),
	}
}

func newAttemptState(layout jobLayout) *attemptState {
	return &attemptState{events: newGPUEvents(), usedGPUs: map[string]bool{}, links: linkUsage{layout: layout}}
}

// isRunning reports whether the job has started, and stepwatch has not begun to kill it.
func (a *attemptState) isRunning() bool { return a.job != nil && !a.events.killed }

func (a *attemptState) jobPIDs() []int {
	if a.job == nil {
		return nil
	}
	var pids []int
	for _, process := range a.job.Processes() {
		pids = append(pids, process.PID)
	}
	return pids
}

// beginAttempt forgets the last attempt. oomKillCount is the control group's count of kills so far.
func (s *nodeState) beginAttempt(oomKillCount int) {
	s.attempt = newAttemptState(s.layout)
	s.attempt.events.launched = true
	s.attempt.oomKills.countAtLaunch = oomKillCount
}

func (s *nodeState) ownership() ownership {
	return ownership{visible: s.baseline.visible, assigned: s.layout.gpusAssigned, used: s.attempt.usedGPUs}
}

func (s *nodeState) relevance(job jobStatus) relevance {
	return relevance{
		job:        job,
		ownership:  s.ownership(),
		links:      s.attempt.links,
		topology:   s.topology,
		faultTimes: s.attempt.events.faultTimes,
	}
}

// hasLinks reports whether the node has any link that a job could use.
func (s *nodeState) hasLinks() bool { return len(s.baseline.visible) > 1 || len(s.baseline.ports) > 0 }

// recordSurvey takes in a survey of the watcher. The user is warned of a doubtful finding only if two surveys in a row
// show it, because a slowdown comes and goes.
func (s *nodeState) recordSurvey(survey gpu.Inventory, now time.Time) {
	previous := s.survey
	s.survey = survey
	s.surveyedAt = now
	s.recordUsedGPUs()
	for _, atLaunch := range s.ownership().possibleGPUs() {
		device := survey.CompareWith(atLaunch)
		for _, finding := range device.Findings {
			if finding.Verdict == probes.Unhealthy {
				s.attempt.events.addLastingFault(device, finding, now)
			}
			doubtful := finding.Verdict == probes.Unknown && !s.attempt.events.killed
			if doubtful && slices.Contains(previous.CompareWith(atLaunch).Findings, finding) {
				s.warnings.aboutGPU(device, finding)
			}
		}
	}
}

// recordUsedGPUs notes the GPUs on which the latest survey lists a process of the job.
func (s *nodeState) recordUsedGPUs() {
	if !s.attempt.isRunning() {
		return
	}
	jobPIDs := sync.OnceValue(s.attempt.jobPIDs) // Listing the processes is costly, and is seldom needed.
	for _, atLaunch := range s.baseline.visible {
		load := s.survey.CompareWith(atLaunch).Load
		hasProcesses := load != nil && len(load.PIDs) > 0
		if hasProcesses && !s.attempt.usedGPUs[atLaunch.UUID] && load.RunsAnyOf(jobPIDs()) {
			s.attempt.usedGPUs[atLaunch.UUID] = true
		}
	}
}

// recordNVMLXid takes in an Xid that NVML has reported for the GPU with this UUID.
func (s *nodeState) recordNVMLXid(uuid string, xid gpu.XidEvent, now time.Time) {
	for _, device := range s.baseline.visible {
		if device.UUID != "" && device.UUID == uuid {
			s.recordXid(device, xid, now)
		}
	}
}

// recordLogEntries takes in entries of the kernel's log. It reports whether they include a GPU's first IOMMU fault,
// which can be judged only with the topology.
func (s *nodeState) recordLogEntries(entries []host.LogEntry, now time.Time) (needsTopology bool) {
	for _, entry := range entries {
		if entry.OOMKilledPID != 0 {
			s.attempt.oomKills.addVictim(entry.OOMKilledPID)
		}
		for _, device := range s.baseline.visible {
			if !entry.Concerns(device) {
				continue
			}
			if entry.Xid != nil {
				s.recordXid(device, *entry.Xid, now)
				continue
			}
			kept := s.recordEvent(device, *entry.Fault, now)
			if kept && entry.Fault.Reason == host.IOMMUFault {
				needsTopology = true
			}
		}
	}
	return needsTopology
}

func (s *nodeState) recordXid(device gpu.GPU, xid gpu.XidEvent, now time.Time) {
	var jobPIDs []int
	if len(device.Instances) > 0 {
		// In MIG mode, the job's processes and the latest load of each instance tell which instance is the job's.
		jobPIDs = s.attempt.jobPIDs()
		if latest := s.survey.CompareWith(device); len(latest.Instances) > 0 {
			device.Instances = latest.Instances
		}
	}
	if event, noteworthy := device.InterpretXid(xid, jobPIDs); noteworthy {
		s.recordEvent(device, event, now)
	}
}

// recordEvent keeps an event, if it counts and is the first of its kind, and warns of a doubtful one.
func (s *nodeState) recordEvent(device gpu.GPU, event probes.Finding, now time.Time) (kept bool) {
	kept = s.attempt.events.add(device, event, now)
	if kept && event.Verdict == probes.Unknown {
		s.warnings.aboutGPU(device, event)
	}
	return kept
}

// gpuIn returns a GPU of the baseline as a survey shows it, with the attempt's events among its findings.
func (s *nodeState) gpuIn(survey gpu.Inventory, atLaunch gpu.GPU) gpu.GPU {
	device := survey.CompareWith(atLaunch)
	device.AddFindings(s.attempt.events.byUUID[device.UUID]...)
	device.Findings = slices.Clone(device.Findings)
	for i, finding := range device.Findings {
		device.Findings[i] = s.baseline.discountGPUFault(device, finding)
	}
	return device
}
