package restart

import (
	"reflect"
	"testing"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

func TestPlanCordon(t *testing.T) {
	finding := func(host string, verdict probes.Verdict, message string) []probes.Finding {
		return []probes.Finding{{Host: host, Verdict: verdict, Message: message}}
	}
	device := func(host string, index int, verdict probes.Verdict) gpu.GPU {
		return gpu.GPU{Host: host, Index: index, Verdict: verdict, Findings: finding("", verdict, "Xid 79")}
	}
	diagnosis := func(cause diagnose.Cause) []probes.Finding {
		return []probes.Finding{{Check: "job", Verdict: probes.Unhealthy, Reason: string(cause), Message: "summary"}}
	}
	remoteGPU := device("c", 0, probes.Unhealthy)
	silence := []probes.Finding{{Host: "b", Verdict: probes.Unhealthy, Reason: string(diagnose.NodeLost)}}

	tests := []struct {
		name      string
		cause     diagnose.Cause
		checks    []probes.Finding
		gpus      []gpu.GPU
		survivors []stacks.Process
		want      []NodeCordon
	}{{
		name: "only the unhealthy GPU is evidence",
		gpus: []gpu.GPU{device("", 0, probes.Healthy), device("", 1, probes.Unhealthy)},
		want: []NodeCordon{{Node: "a", Findings: finding("", probes.Unhealthy, "GPU 1: Xid 79")}},
	}, {
		name:   "each node gets its own evidence, and the leader is spared",
		checks: finding("b", probes.Unhealthy, "the link is down"),
		gpus:   []gpu.GPU{remoteGPU, device("a", 0, probes.Healthy)},
		want: []NodeCordon{
			{Node: "b", Findings: finding("b", probes.Unhealthy, "the link is down")},
			{Node: "c", Findings: finding("c", probes.Unhealthy, remoteGPU.String()+": Xid 79")},
		},
	}, {
		name:      "survivors blame their node once, and an unknown verdict blames none",
		cause:     diagnose.GPUFault,
		checks:    finding("b", probes.Unknown, "no answer"),
		survivors: []stacks.Process{{Host: "c"}, {Host: "c"}},
		want:      []NodeCordon{{Node: "c", Findings: diagnosis(diagnose.GPUFault)}},
	}, {
		name:  "without findings the diagnosis is the evidence",
		cause: diagnose.GPUFault,
		want:  []NodeCordon{{Node: "a", Findings: diagnosis(diagnose.GPUFault)}},
	}, {
		name:   "a lost node is never drained",
		cause:  diagnose.NodeLost,
		checks: finding("b", probes.Unhealthy, "silent"),
		want:   []NodeCordon{{Node: "b", Findings: finding("b", probes.Unhealthy, "silent"), AvoidOnly: true}},
	}, {
		name:   "a lost node is not drained for a fault of another node",
		cause:  diagnose.GPUFault,
		checks: silence,
		gpus:   []gpu.GPU{remoteGPU},
		want: []NodeCordon{
			{Node: "b", Findings: silence, AvoidOnly: true},
			{Node: "c", Findings: finding("c", probes.Unhealthy, remoteGPU.String()+": Xid 79")},
		},
	}}
	for _, test := range tests {
		incident := record.Incident{Host: "a", Checks: test.checks, GPUs: test.gpus, Survivors: test.survivors}
		incident.Diagnosis = diagnose.Diagnosis{Cause: test.cause, Summary: "summary"}
		if got := PlanCordon(incident); !reflect.DeepEqual(got, test.want) {
			t.Errorf("%s:\n got %+v\nwant %+v", test.name, got, test.want)
		}
	}
}
