package health

import (
	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// This file lists the faults of the GPUs while the job runs, and finds the one that ends the attempt.

// gpuFault is an unhealthy finding together with its GPU.
type gpuFault struct {
	device  gpu.GPU
	finding probes.Finding
}

func (f gpuFault) summary() probes.Fault {
	return probes.Fault{GPU: f.device.Label(), Reason: f.finding.Reason, Message: f.finding.Message}
}

// watchedFaults returns the faults that the watcher and the kernel's log show on the GPUs that may be the job's.
func (s *nodeState) watchedFaults() []gpuFault {
	if !s.baseline.watched {
		return nil
	}
	var faults []gpuFault
	for _, atLaunch := range s.ownership().possibleGPUs() {
		device := s.gpuIn(s.survey, atLaunch)
		for _, finding := range device.Findings {
			if finding.Verdict == probes.Unhealthy {
				faults = append(faults, gpuFault{device: device, finding: finding})
			}
		}
	}
	return faults
}

// notCounted stands for a number of ranks with CUDA that has not been asked for.
const notCounted = -1

// rateFaults records the first fault that is fatal to the running job, and warns of the faults before that one.
//
// cudaRanks is the number of the job's ranks that have loaded CUDA. Counting them is slow, so the caller first passes
// notCounted. If rateFaults then returns true, the caller counts and calls again. A fault that has already led to a
// warning does not ask for another count.
func (s *nodeState) rateFaults(cudaRanks int) (needsCount bool) {
	if !s.attempt.isRunning() || s.attempt.fatalFault.Found() {
		return false
	}
	for _, fault := range s.watchedFaults() {
		rating := s.ownership().severityOf(fault.device, fault.finding)
		if rating == fatalIfAllGPUsAreUsed && !s.warnings.wasGivenAboutGPU(fault.device, fault.finding) {
			if cudaRanks == notCounted {
				return true
			}
			if cudaRanks >= len(s.baseline.visible) {
				rating = fatal
			}
		}
		if rating == fatal {
			s.attempt.fatalFault = fault.summary()
			return false
		}
		fault.finding.Message += "; the job is left alone while it advances"
		s.warnings.aboutGPU(fault.device, fault.finding)
	}
	return false
}
