package gpu

import (
	"context"
	"fmt"
	"testing"

	"stepwatch/probes"
)

func TestXids(t *testing.T) {
	const link = "74, pid='<unknown>', name=<unknown>, NVLink: fatal error detected on link 3"
	for _, c := range []struct {
		code       int
		line, want string
	}{
		{79, "", "unhealthy true"},
		{31, "", "healthy true"},
		{45, "", "unknown false"},
		{109, "", "unknown true"},
		{999, "", "unknown true"},
		{74, "", "unknown true"},
		{74, link + "(0x800001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", "unknown false"},
		{74, link + "(0x0, 0x0, 0x0, 0x0, 0x100000, 0x0, 0x0)", "unknown false"},
		{74, link + "(0x100000, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", "unknown true"},
		{74, link + "(0x1, 0x0, 0x10000, 0x0, 0x0, 0x0, 0x0)", "unknown true"},
		{74, link + "(0x10001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", "unhealthy true"},
		{74, link + "(0x0, 0x0, 0x0, 0x40000, 0x0, 0x0, 0x0)", "unhealthy true"},
		{74, "74, NVLink: failed to train link 2 to remote PCI:0000:3a:00", "unhealthy true"},
		{149, "149, NETIR Fatal XC0", "unhealthy true"},
		{149, "149, NETIR Nonfatal XC0", "unknown true"},
		{149, "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 00 (0x025001c6 0x00000000)", "unhealthy true"},
		{149, "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 00 (0x026001c6 0x00000000)", "unknown true"},
		{145, "145, pid=7, name=not Fatal, RLW_RXPIPE Nonfatal XC0", "unknown true"},
		{154, "changed from 0x0 (None) to 0x1 (GPU Reset Required)", "unhealthy true"},
		{154, "changed from 0x1 (GPU Reset Required) to 0x0 (None)", "unknown false"},
	} {
		finding, noteworthy := xidFinding(c.code, c.line)
		if got := fmt.Sprint(finding.Verdict, " ", noteworthy); got != c.want {
			t.Errorf("Xid %d %q is %s, want %s", c.code, c.line, got, c.want)
		}
	}
}

func TestXidsInMIGMode(t *testing.T) {
	const jobPID = 77
	instances := []Instance{
		{UUID: "MIG-a", Path: "1/0", Load: &Load{}},
		{UUID: "MIG-b", Path: "1/1", Load: &Load{}},
		{UUID: "MIG-c", Path: "11/0", Load: &Load{PIDs: []int{jobPID}}},
	}
	selected := GPU{Instances: instances[:2], Instance: "MIG-a"}
	for _, c := range []struct {
		name  string
		gpu   GPU
		event XidEvent
		want  string
	}{
		{"the selected instance", selected, XidEvent{Code: 48, Instance: "1/0"}, "unhealthy"},
		{"the GPU instance that holds it", selected, XidEvent{Code: 48, Instance: "1"}, "unhealthy"},
		{"another compute instance", selected, XidEvent{Code: 48, Instance: "1/1"}, "ignored"},
		{"another GPU instance", selected, XidEvent{Code: 119, Instance: "11"}, "ignored"},
		{"the whole GPU", selected, XidEvent{Code: 79}, "unhealthy"},
		{"memory of any instance", selected, XidEvent{Code: 48}, "unknown"},
		{"the container's only instance", GPU{Instances: instances[:1]}, XidEvent{Code: 48, Instance: "1"}, "unhealthy"},
		{"an instance outside the container", GPU{Instances: instances[:1]}, XidEvent{Code: 48, Instance: "2"}, "ignored"},
		{"the instance on which the job runs", GPU{Instances: instances}, XidEvent{Code: 48, Instance: "11/0"}, "unhealthy"},
		{"an instance on which the job does not run", GPU{Instances: instances}, XidEvent{Code: 48, Instance: "1/0"}, "ignored"},
		{"an instance that may be the job's", GPU{Instances: instances[:2]}, XidEvent{Code: 48, Instance: "1/0"}, "unknown"},
	} {
		finding, noteworthy := c.gpu.InterpretXid(c.event, []int{jobPID})
		got := string(finding.Verdict)
		if !noteworthy {
			got = "ignored"
		}
		if got != c.want {
			t.Errorf("an Xid of %s is %s, want %s", c.name, got, c.want)
		}
	}
}

func TestOnlyAFailureOfTheWholeFabricEndsTheJob(t *testing.T) {
	if !IsFatal(SXid(23017)) || IsFatal(SXid(20034)) || SXid(20034).Verdict != probes.Unhealthy {
		t.Errorf("got %v and %v", SXid(23017), SXid(20034))
	}
}

func TestATimeoutIsAFaultOnlyOfAGPUThatWasSeenToBeStuck(t *testing.T) {
	idle := GPU{UUID: "GPU-aa", Load: &Load{}}
	listed := Trial{Listed: true, GPUs: []GPU{idle}}
	stuck := Trial{Provisional: true, Finding: cudaFinding(probes.Unhealthy, "timeout", "stuck")}
	passed := Trial{Finding: cudaFinding(probes.Healthy, "ok", "passed")}
	for _, c := range []struct {
		name   string
		trials []Trial
		err    error
		want   probes.Verdict
	}{
		{"CUDA never starts", nil, context.DeadlineExceeded, probes.Unknown},
		{"the kernel is not launched", []Trial{listed}, context.DeadlineExceeded, probes.Unknown},
		{"the kernel is stuck", []Trial{listed, stuck}, context.DeadlineExceeded, probes.Unhealthy},
		{"the kernel is late", []Trial{listed, stuck, passed}, nil, probes.Healthy},
		{"the probe is cancelled", []Trial{listed, stuck}, context.Canceled, probes.Unknown},
	} {
		if got := ProbeReport(Inventory{}, []GPU{idle}, c.trials, c.err).Verdict; got != c.want {
			t.Errorf("if %s, the GPU is %s, want %s", c.name, got, c.want)
		}
	}
}

func TestAGPUThatWeCannotReachIsNotLost(t *testing.T) {
	reachable := GPU{Index: 0, UUID: "GPU-aa", Hardware: &HardwareState{}}
	if got := (Inventory{}).CompareWith(reachable).Findings; got[0].Verdict != probes.Unknown {
		t.Errorf("with no access to any GPU, the GPU has %v", got)
	}
	reachable.Findings = []probes.Finding{noFault}
	if got := (Inventory{GPUs: []GPU{reachable}}).CompareWith(GPU{Index: 0}).Findings; got[0] != noFault {
		t.Errorf("a GPU that did not answer at the launch has %v", got)
	}
}
