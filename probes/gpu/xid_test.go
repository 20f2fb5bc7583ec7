package gpu

import (
	"fmt"
	"testing"

	"stepwatch/probes"
)

func TestXids(t *testing.T) {
	const link = "74, pid='<unknown>', name=<unknown>, NVLink: fatal error detected on link 3"
	for _, test := range []struct {
		code int
		line string
		// want is the verdict, and whether the Xid is noteworthy.
		want string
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
		finding, noteworthy := XidEvent{Code: test.code, Line: test.line}.Interpret()
		if got := fmt.Sprint(finding.Verdict, " ", noteworthy); got != test.want {
			t.Errorf("Xid %d %q is %s, want %s", test.code, test.line, got, test.want)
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
	inContainer := GPU{Instances: instances[:1]}
	jobOnThird := GPU{Instances: instances}
	jobNotSeen := GPU{Instances: instances[:2]}
	for _, test := range []struct {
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
		{"the container's only instance", inContainer, XidEvent{Code: 48, Instance: "1"}, "unhealthy"},
		{"an instance outside the container", inContainer, XidEvent{Code: 48, Instance: "2"}, "ignored"},
		{"the instance on which the job runs", jobOnThird, XidEvent{Code: 48, Instance: "11/0"}, "unhealthy"},
		{"an instance on which the job does not run", jobOnThird, XidEvent{Code: 48, Instance: "1/0"}, "ignored"},
		{"an instance that may be the job's", jobNotSeen, XidEvent{Code: 48, Instance: "1/0"}, "unknown"},
	} {
		finding, noteworthy := test.gpu.InterpretXid(test.event, []int{jobPID})
		got := string(finding.Verdict)
		if !noteworthy {
			got = "ignored"
		}
		if got != test.want {
			t.Errorf("an Xid of %s is %s, want %s", test.name, got, test.want)
		}
	}
}

func TestOnlyAFailureOfTheWholeFabricEndsTheJob(t *testing.T) {
	notFatal := InterpretSXid(20034)
	if !IsFatal(InterpretSXid(23017)) || IsFatal(notFatal) || notFatal.Verdict != probes.Unhealthy {
		t.Errorf("got %v and %v", InterpretSXid(23017), InterpretSXid(20034))
	}
}
