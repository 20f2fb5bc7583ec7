package health

import (
	"slices"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

// maxEventsPerGPU bounds the events that are kept for one GPU. A fault is kept even beyond the bound.
const maxEventsPerGPU = 16

// faultKey identifies one kind of fault of one GPU.
type faultKey struct {
	uuid   string
	reason string
}

func keyOf(device gpu.GPU, finding probes.Finding) faultKey {
	return faultKey{uuid: device.UUID, reason: finding.Reason}
}

// gpuEvents holds what has happened to the GPUs during one attempt. An event is an Xid from NVML, or a line of the
// kernel's log. Unlike a finding of a survey, an event is reported only once, so it has to be remembered.
type gpuEvents struct {
	// launched means that the attempt has begun. Earlier events are not the attempt's.
	launched bool
	// killed means that stepwatch has begun to kill the job, which causes events of its own.
	killed bool
	// probing means that the probe has begun its copies between GPUs, which the IOMMU may refuse.
	probing bool

	byUUID map[string][]probes.Finding
	// faultTimes says when an event last came, or when a survey first showed a lasting fault.
	faultTimes map[faultKey]time.Time
}

func newGPUEvents() gpuEvents {
	return gpuEvents{byUUID: map[string][]probes.Finding{}, faultTimes: map[faultKey]time.Time{}}
}

// counts reports whether an event that comes at this point of the attempt says anything about the node.
func (e *gpuEvents) counts(event probes.Finding) bool {
	if e.killed {
		return e.launched && e.probing && event.Check == host.LogCheck
	}
	return e.launched
}

// add records an event. Of the events with the same reason and verdict, only the first is kept. add reports whether
// it has kept the event.
func (e *gpuEvents) add(device gpu.GPU, event probes.Finding, now time.Time) (kept bool) {
	if !e.counts(event) {
		return false
	}
	isFault := event.Verdict == probes.Unhealthy
	if isFault {
		e.faultTimes[keyOf(device, event)] = now
	}
	earlier := e.byUUID[device.UUID]
	repeated := slices.ContainsFunc(earlier, func(other probes.Finding) bool {
		return other.Reason == event.Reason && other.Verdict == event.Verdict
	})
	if repeated || len(earlier) >= maxEventsPerGPU && !isFault {
		return false
	}
	e.byUUID[device.UUID] = append(earlier, event)
	return true
}

// addLastingFault records when a survey has first shown a fault.
func (e *gpuEvents) addLastingFault(device gpu.GPU, fault probes.Finding, now time.Time) {
	key := keyOf(device, fault)
	if _, known := e.faultTimes[key]; !known {
		e.faultTimes[key] = now
	}
}
