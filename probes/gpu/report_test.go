package gpu

import (
	"context"
	"testing"

	"stepwatch/probes"
)

func TestATimeoutIsAFaultOnlyOfAGPUThatWasSeenToBeStuck(t *testing.T) {
	idle := GPU{UUID: "GPU-aa", Load: &Load{}}
	listed := ProbeUpdate{Listed: true, GPUs: []GPU{idle}}
	stuck := ProbeUpdate{Provisional: true, Finding: cudaFinding(probes.Unhealthy, "timeout", "stuck")}
	passed := ProbeUpdate{Finding: cudaFinding(probes.Healthy, "ok", "passed")}
	for _, test := range []struct {
		name    string
		updates []ProbeUpdate
		err     error
		want    probes.Verdict
	}{
		{"CUDA never starts", nil, context.DeadlineExceeded, probes.Unknown},
		{"the kernel is not launched", []ProbeUpdate{listed}, context.DeadlineExceeded, probes.Unknown},
		{"the kernel is stuck", []ProbeUpdate{listed, stuck}, context.DeadlineExceeded, probes.Unhealthy},
		{"the kernel is late", []ProbeUpdate{listed, stuck, passed}, nil, probes.Healthy},
		{"the probe is cancelled", []ProbeUpdate{listed, stuck}, context.Canceled, probes.Unknown},
	} {
		if got := ProbeReport(Inventory{}, []GPU{idle}, test.updates, test.err).Verdict; got != test.want {
			t.Errorf("if %s, the GPU is %s, want %s", test.name, got, test.want)
		}
	}
}

func TestALostGPUStaysInTheReportAlthoughCUDAOmitsIt(t *testing.T) {
	lost := GPU{UUID: "GPU-aa", Findings: []probes.Finding{LostFinding()}}
	report := ProbeReport(Inventory{}, []GPU{lost}, []ProbeUpdate{{Listed: true}}, nil)
	if len(report.GPUs) != 1 || report.Verdict != probes.Unhealthy {
		t.Errorf("got %+v", report)
	}
}

func TestAnErrorOfCUDAWithoutAGPUIsNoFault(t *testing.T) {
	failure := ProbeUpdate{Finding: cudaFinding(probes.Unhealthy, "fabric", "not ready")}
	report := ProbeReport(Inventory{}, nil, []ProbeUpdate{failure}, nil)
	if report.Verdict != probes.Unknown || report.Findings[0].Verdict != probes.Unknown {
		t.Errorf("got %+v", report)
	}
}
