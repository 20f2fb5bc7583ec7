package gpu

import (
	"context"
	"errors"
	"slices"

	"stepwatch/probes"
)

// Unanswered is the inventory of a Survey that timed out or crashed.
func Unanswered(err error) Inventory {
	if errors.Is(err, context.DeadlineExceeded) {
		return Inventory{Problem: new(nvmlFinding(probes.Unknown, "timeout", "NVML did not answer in time"))}
	}
	return Inventory{Problem: new(nvmlFinding(probes.Unknown, "nvml-failed", "cannot ask NVML: %v", err))}
}

// ProbeReport combines a survey with the trials that came in before Exercise ended with err. selected are
// the job's GPUs in the inventory, with all that has been found out about them.
func ProbeReport(inventory Inventory, selected []GPU, trials []Trial, err error) Report {
	report := Report{GPUs: []GPU{}, Findings: []probes.Finding{}}
	if inventory.Problem != nil {
		report.Findings = append(report.Findings, *inventory.Problem)
	}
	if len(trials) > 0 && trials[0].Listed {
		report.GPUs = append(report.GPUs, fromTrials(slices.Concat(selected, inventory.GPUs), trials, err)...)
		// CUDA leaves a lost GPU out of its list.
		for _, g := range selected {
			if probes.Deciding(g.Findings).Verdict == probes.Unhealthy && !slices.ContainsFunc(report.GPUs, g.same) {
				report.GPUs = append(report.GPUs, g)
			}
		}
	} else {
		for _, g := range selected {
			finding := unfinished(err)
			if len(trials) > 0 {
				finding = trials[0].Finding
			}
			g.Findings = append(slices.Clone(g.Findings), *finding)
			report.GPUs = append(report.GPUs, g)
		}
		if len(selected) == 0 && len(trials) > 0 {
			// With no GPU to pin it on, even a bad error may be that of a stray library.
			finding := *trials[0].Finding
			finding.Verdict = probes.Unknown
			report.Findings = append(report.Findings, finding)
		}
	}
	report.Sum()
	return report
}

// Sum sets the verdicts of the GPUs and of the whole from the findings.
func (r *Report) Sum() {
	verdicts := make([]probes.Verdict, len(r.GPUs))
	for i := range r.GPUs {
		verdicts[i] = probes.Deciding(r.GPUs[i].Findings).Verdict
		r.GPUs[i].Verdict = verdicts[i]
	}
	r.Verdict = probes.Worst(verdicts...)
}

func fromTrials(known []GPU, trials []Trial, err error) (gpus []GPU) {
	for ordinal, g := range trials[0].GPUs {
		if i := slices.IndexFunc(known, g.same); i >= 0 {
			g = known[i]
		}
		own := slices.DeleteFunc(slices.Clone(trials[1:]), func(t Trial) bool { return t.Ordinal != ordinal })
		if len(own) == 0 {
			own = []Trial{{Finding: unfinished(err)}}
		}
		g.Findings = slices.Clone(g.Findings)
		for i, trial := range own {
			switch {
			case !trial.Provisional:
			case i < len(own)-1:
				continue
			case !errors.Is(err, context.DeadlineExceeded):
				trial.Finding = unfinished(err)
			case g.Load == nil:
				trial.Finding = cudaFinding(probes.Unknown, "timeout", "the probe did not finish in time, but the GPU may be in use")
			}
			g.Findings = append(g.Findings, *trial.Finding)
		}
		gpus = append(gpus, g)
	}
	return gpus
}

// unfinished judges a GPU that was not seen to be stuck, and for which the probe gave no result. Until
// the kernel is launched the probe loads libraries and compiles, so a stalled file system can delay the
// probe.
func unfinished(err error) *probes.Finding {
	if errors.Is(err, context.DeadlineExceeded) {
		return cudaFinding(probes.Unknown, "timeout", "the probe ran out of time while it was setting up CUDA")
	}
	return cudaFinding(probes.Unknown, "cuda-failed", "the probe ended early: %v", err)
}
