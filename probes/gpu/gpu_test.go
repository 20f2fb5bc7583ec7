package gpu

import (
	"fmt"
	"testing"

	"stepwatch/probes"
)

func TestVisible(t *testing.T) {
	all := []GPU{{Index: 0, UUID: "GPU-aa11"}, {Index: 1, UUID: "GPU-bb22"}, {Index: 2, UUID: "GPU-cc33"}}
	all[1].Load = &Load{}
	all[1].Instances = []Instance{{"MIG-d4", "1/0", &Load{}}, {"MIG-d5", "2/0", &Load{}}}
	for selection, want := range map[string]string{
		"MIG-d5": "[1]", "MIG-GPU-bb22/2/0": "[1]", "MIG-d": "[]", "0,GPU-,2": "[0]", "0,0": "[0]",
		"2,0": "[2 0]", "GPU-bb, 2": "[1 2]", "1,-1,0": "[1]", "": "[]", "7": "[]", "NoDevFiles": "[]",
	} {
		got := []int{}
		for _, g := range Visible(all, selection, true) {
			got = append(got, g.Index)
		}
		if fmt.Sprint(got) != want {
			t.Errorf("%q selects %v, want %s", selection, got, want)
		}
	}
}

func TestSpinningIsNotWorking(t *testing.T) {
	spinning := &Load{Utilisation: 100, Watts: 125, WattsLimit: 700}
	inRegisters := &Load{Utilisation: 100, Watts: 500, WattsLimit: 700}
	if spinning.Working() || !inRegisters.Working() {
		t.Errorf("spinning: %v, computing: %v", spinning.Working(), inRegisters.Working())
	}
}

func TestAGPUIsFollowedByItsUUID(t *testing.T) {
	first := GPU{Index: 0, UUID: "GPU-aa", Hardware: &HardwareState{}}
	second := GPU{Index: 1, UUID: "GPU-bb", Hardware: &HardwareState{UncorrectedECC: new(uint64(0))}}
	// The first GPU has vanished, so the second has taken its index. The second is in MIG mode, and has new errors.
	now := Inventory{GPUs: []GPU{{
		Index:     0,
		UUID:      "GPU-bb",
		Hardware:  &HardwareState{UncorrectedECC: new(uint64(1))},
		Instances: []Instance{{UUID: "MIG-1"}},
	}}}
	if got := now.CompareWith(first).Findings; !IsFatal(got[0]) {
		t.Errorf("the first has %v", got)
	}
	if got := now.CompareWith(second).Findings; got[0].Reason != "ecc" || IsFatal(got[0]) {
		t.Errorf("the second has %v", got)
	}
}

func TestAnUnreachableGPUIsNotLost(t *testing.T) {
	reachable := GPU{Index: 0, UUID: "GPU-aa", Hardware: &HardwareState{}}
	if got := (Inventory{}).CompareWith(reachable).Findings; got[0].Verdict != probes.Unknown {
		t.Errorf("with no access to any GPU, the GPU has %v", got)
	}
	reachable.Findings = []probes.Finding{noFault}
	if got := (Inventory{GPUs: []GPU{reachable}}).CompareWith(GPU{Index: 0}).Findings; got[0] != noFault {
		t.Errorf("a GPU that did not answer at the launch has %v", got)
	}
}
