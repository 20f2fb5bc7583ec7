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

// Judge combines a survey with the trials that came in before Exercise ended with err. selected are
// the GPUs of the inventory that CUDA_VISIBLE_DEVICES names.
func Judge(inventory Inventory, selected []GPU, trials []Trial, err error) Report {
	report := Report{GPUs: []GPU{}, Findings: []probes.Finding{}}
	if inventory.Problem != nil {
		report.Findings = append(report.Findings, *inventory.Problem)
	}
	if len(trials) > 0 && trials[0].Listed {
		report.GPUs = append(report.GPUs, fromTrials(inventory, trials, err)...)
		// CUDA leaves a lost GPU out of its list.
		for _, g := range selected {
			if probes.Deciding(g.Findings).Verdict == probes.Unhealthy && !slices.ContainsFunc(report.GPUs, g.same) {
				report.GPUs = append(report.GPUs, g)
			}
		}
	} else {
		for _, g := range selected {
			finding := unfinished(g, err)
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

	verdicts := make([]probes.Verdict, len(report.GPUs))
	for i := range report.GPUs {
		verdicts[i] = probes.Deciding(report.GPUs[i].Findings).Verdict
		report.GPUs[i].Verdict = verdicts[i]
	}
	report.Verdict = probes.Worst(verdicts...)
	return report
}

func fromTrials(inventory Inventory, trials []Trial, err error) (gpus []GPU) {
	for ordinal, g := range trials[0].GPUs {
		if i := slices.IndexFunc(inventory.GPUs, g.same); i >= 0 {
			g = inventory.GPUs[i]
		}
		finding := unfinished(g, err)
		if i := slices.IndexFunc(trials, func(t Trial) bool { return !t.Listed && t.Ordinal == ordinal }); i >= 0 {
			finding = trials[i].Finding
		}
		g.Findings = append(slices.Clone(g.Findings), *finding)
		gpus = append(gpus, g)
	}
	return gpus
}

// unfinished judges a GPU for which the probe gave no result. Only an idle GPU is to blame for that.
func unfinished(g GPU, err error) *probes.Finding {
	switch {
	case !errors.Is(err, context.DeadlineExceeded):
		return cudaFinding(probes.Unknown, "cuda-failed", "the probe ended early: %v", err)
	case g.Load == nil || g.Load.InUse():
		return cudaFinding(probes.Unknown, "timeout", "the test kernel did not finish in time, but the GPU may be in use")
	}
	return cudaFinding(probes.Unhealthy, "timeout", "the test kernel did not finish in time on an idle GPU")
}
