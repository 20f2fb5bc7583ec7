package health

import (
	"slices"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/nccl"
)

// queuedWorkTime is how long a job may seem to advance after the fault that stops it, since work for a GPU is queued.
const queuedWorkTime = 2 * time.Second

// jobStatus is what a Job has said about itself at one moment. It is zero if no job was launched.
type jobStatus struct {
	launched bool
	// ranks counts the ranks that have been seen on this node.
	ranks       int
	lastAdvance time.Time
}

// relevance holds the facts that decide whether a fault has anything to do with the job's failure.
type relevance struct {
	job       jobStatus
	ownership ownership
	links     linkUsage
	// topology is empty until a fault or a probe has needed it.
	topology   []gpu.Path
	faultTimes map[faultKey]time.Time
}

// explainsHang reports whether a finding proves that a job which waits for a GPU will never go on.
func (r relevance) explainsHang(device gpu.GPU, finding probes.Finding) bool {
	switch {
	case finding.Verdict != probes.Unhealthy, r.jobAdvancedAfter(device, finding):
		return false
	case finding.Reason == host.IOMMUFault:
		return r.jobCopiesDirectly(device)
	case finding.Reason == gpu.SwitchPortFailed:
		return r.jobMayUseNVSwitch()
	}
	return true
}

func (r relevance) jobAdvancedAfter(device gpu.GPU, fault probes.Finding) bool {
	occurred, known := r.faultTimes[keyOf(device, fault)]
	return known && r.job.lastAdvance.Sub(occurred) > queuedWorkTime
}

// jobCopiesDirectly reports whether a hung job can be waiting for a direct copy to or from a GPU.
func (r relevance) jobCopiesDirectly(device gpu.GPU) bool {
	const hungOnGPU = true
	paths := r.links.directPaths(r.topology, r.communicatingGPUs(hungOnGPU), nccl.DefaultP2PLevel)
	return slices.ContainsFunc(paths, func(path gpu.Path) bool {
		return path.Low == device.Index || path.High == device.Index
	})
}

func (r relevance) jobMayUseNVSwitch() bool {
	return len(r.ownership.possibleGPUs()) > 1 || r.links.declaredLocalRanks() > 1 || r.links.spansNodes()
}

// communicatingGPUs returns the GPUs between which the job can have copied. A job of one process counts only if NVML
// has listed that process on several GPUs, and the job hung while it waited for a GPU or in a collective.
func (r relevance) communicatingGPUs(hungOnGPU bool) []gpu.GPU {
	seenRanks := max(len(r.links.ranks), r.job.ranks)
	localRanks := max(seenRanks, r.links.declaredLocalRanks())
	usedGPUs := len(r.ownership.used)
	severalCUDARanks := localRanks > 1 && (r.links.usesCUDA || usedGPUs > 0)
	hungOnSeveralGPUs := hungOnGPU && usedGPUs > 1
	switch {
	case !r.job.launched, !severalCUDARanks && !hungOnSeveralGPUs:
		return nil
	case usedGPUs > 0 && seenRanks == localRanks: // No rank is under another agent, so NVML has shown all their GPUs.
		return r.ownership.usedGPUs()
	}
	return r.ownership.possibleGPUs()
}

// downgradeFaults lowers the verdict from Unhealthy to Unknown for each fault that does not prove the node bad. It
// changes the findings of the probed GPUs in place.
func (r relevance) downgradeFaults(probed []gpu.GPU, copies copyPlan) {
	copiesFailed := !copies.warnOnly && slices.ContainsFunc(probed, hasFailedCopy)
	for _, device := range probed {
		for i, finding := range device.Findings {
			var doubt string
			switch {
			case finding.Verdict != probes.Unhealthy:
				continue
			case finding.Check == gpu.CopyCheck && copies.warnOnly:
				doubt = "many platforms cannot copy across a host bridge, and NCCL_P2P_LEVEL=PXB avoids that"
			case finding.Reason == host.IOMMUFault && !copiesFailed:
				doubt = "a program that gives the GPU a bad address can cause the same fault"
			case finding.Reason == gpu.SwitchPortFailed && !r.explainsHang(device, finding):
				doubt = "the job did not depend on that port"
			default:
				continue
			}
			device.Findings[i].Verdict = probes.Unknown
			device.Findings[i].Message += "; " + doubt
		}
	}
}

func hasFailedCopy(device gpu.GPU) bool {
	return slices.ContainsFunc(device.Findings, func(finding probes.Finding) bool {
		return finding.Check == gpu.CopyCheck && finding.Verdict == probes.Unhealthy
	})
}
