package diagnose

import (
	"reflect"
	"testing"

	"stepwatch/probes"
)

func TestASilentNodeIsNoGPUFault(t *testing.T) {
	stuck := Diagnosis{Cause: RankStuck, Culprits: []int{0}, Summary: "rank 0 is stuck"}
	got := stuck.WithFault(probes.Fault{Host: "n1", Reason: string(NodeLost), Message: "it has stopped answering"})
	want := Diagnosis{
		Cause:    NodeLost,
		Culprits: []int{},
		Summary:  "no answer from n1",
		Node:     "n1",
		Notes:    []string{"the first symptom was rank-stuck: rank 0 is stuck"},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("the diagnosis is %+v", got)
	}
}
