package gpu

import (
	"context"
	"errors"
	"slices"

	"stepwatch/probes"
)

// Report is the health of the GPUs that a job can see.
type Report struct {
	Verdict probes.Verdict `json:"verdict"`
	GPUs    []GPU          `json:"gpus"`
	// Findings are about the driver as a whole.
	Findings []probes.Finding `json:"findings"`
}

// SetVerdicts sets the verdicts of the GPUs, and of the whole report, from the GPUs' findings.
func (r *Report) SetVerdicts() {
	verdicts := make([]probes.Verdict, len(r.GPUs))
	for i := range r.GPUs {
		verdicts[i] = probes.WorstFinding(r.GPUs[i].Findings).Verdict
		r.GPUs[i].Verdict = verdicts[i]
	}
	r.Verdict = probes.WorstVerdict(verdicts...)
}

// ProbeReport combines a survey with the updates that the CUDA probe sent before it ended with err. jobGPUs are the
// job's GPUs in that survey, with all that has been found out about them.
func ProbeReport(survey Inventory, jobGPUs []GPU, updates []ProbeUpdate, err error) Report {
	report := Report{GPUs: []GPU{}, Findings: []probes.Finding{}}
	if survey.Problem != nil {
		report.Findings = append(report.Findings, *survey.Problem)
	}
	switch {
	case len(updates) == 0:
		report.GPUs = withFinding(jobGPUs, *unfinishedProbe(err))
	case !updates[0].Listed: // CUDA has failed to start.
		failure := *updates[0].Finding
		report.GPUs = withFinding(jobGPUs, failure)
		if len(jobGPUs) == 0 {
			// With no GPU to blame, even a fatal error may come from a wrong copy of libcuda.
			failure.Verdict = probes.Unknown
			report.Findings = append(report.Findings, failure)
		}
	default:
		known := slices.Concat(jobGPUs, survey.GPUs)
		for ordinal, device := range updates[0].GPUs {
			if i := slices.IndexFunc(known, device.isSameDevice); i >= 0 {
				device = known[i]
			}
			device.Findings = slices.Concat(device.Findings, probeFindings(device, ordinal, updates[1:], err))
			report.GPUs = append(report.GPUs, device)
		}
		// CUDA leaves a lost GPU out of its list.
		for _, device := range jobGPUs {
			unhealthy := probes.WorstFinding(device.Findings).Verdict == probes.Unhealthy
			if unhealthy && !slices.ContainsFunc(report.GPUs, device.isSameDevice) {
				report.GPUs = append(report.GPUs, device)
			}
		}
	}
	report.SetVerdicts()
	return report
}

// withFinding returns copies of the GPUs, each with one more finding. The result is never nil.
func withFinding(gpus []GPU, finding probes.Finding) []GPU {
	result := make([]GPU, len(gpus))
	for i, device := range gpus {
		device.Findings = append(slices.Clone(device.Findings), finding)
		result[i] = device
	}
	return result
}

// probeFindings returns what the probe, which has ended with err, found on the GPU with this CUDA ordinal.
func probeFindings(device GPU, ordinal int, updates []ProbeUpdate, err error) []probes.Finding {
	own := slices.DeleteFunc(slices.Clone(updates), func(update ProbeUpdate) bool { return update.Ordinal != ordinal })
	if len(own) == 0 {
		return []probes.Finding{*unfinishedProbe(err)}
	}
	var findings []probes.Finding
	for i, update := range own {
		finding := update.Finding
		if update.Provisional {
			switch {
			case i < len(own)-1: // The GPU was only late.
				continue
			case !errors.Is(err, context.DeadlineExceeded):
				finding = unfinishedProbe(err)
			case device.Load == nil: // NVML has not confirmed that the GPU is idle.
				finding = cudaFinding(probes.Unknown, "timeout",
					"the probe did not finish in time, but the GPU may be in use")
			}
		}
		findings = append(findings, *finding)
	}
	return findings
}

// unfinishedProbe is the finding for a GPU that has no result, and was not seen to be stuck. Its verdict is Unknown,
// because the probe loads libraries and compiles before it launches the kernel, and a stalled file system delays that.
func unfinishedProbe(err error) *probes.Finding {
	if errors.Is(err, context.DeadlineExceeded) {
		return cudaFinding(probes.Unknown, "timeout", "the probe ran out of time while it was setting up CUDA")
	}
	return cudaFinding(probes.Unknown, "cuda-failed", "the probe ended early: %v", err)
}
