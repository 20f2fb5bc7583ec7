package gpu

import (
	"fmt"
	"testing"
)

func TestVisible(t *testing.T) {
	all := []GPU{{Index: 0, UUID: "GPU-aa11"}, {Index: 1, UUID: "GPU-bb22"}, {Index: 2, UUID: "GPU-cc33"}}
	for selection, want := range map[string]string{"2,0": "[2 0]", "GPU-bb, 2": "[1 2]", "1,-1,0": "[1]", "": "[]", "7": "[]", "NoDevFiles": "[]"} {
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
