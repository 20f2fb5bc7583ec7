package health

import (
	"testing"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

func TestOwnership(t *testing.T) {
	gpus := idleGPUs(2)
	first := map[string]bool{"GPU-0": true}
	second := map[string]bool{"GPU-1": true}
	for _, test := range []struct {
		name         string
		evidence     ownership
		wantPossible int
		// wantSeverity is for the loss of the first GPU.
		wantSeverity severity
	}{
		{"no evidence", ownership{}, 2, fatalIfAllGPUsAreUsed},
		{"assigned", ownership{assigned: true}, 2, fatal},
		{"seen on the first GPU", ownership{used: first}, 1, fatal},
		{"assigned, and seen on the second GPU", ownership{assigned: true, used: second}, 2, notFatal},
	} {
		test.evidence.visible = gpus
		wantEqual(t, test.name+": possible GPUs", len(test.evidence.possibleGPUs()), test.wantPossible)
		wantEqual(t, test.name+": a lost GPU", test.evidence.severityOf(gpus[0], gpu.LostFinding()), test.wantSeverity)
		linkDown := findingOf(probes.Unhealthy, "nvlink")
		wantEqual(t, test.name+": a link that is down", test.evidence.severityOf(gpus[0], linkDown), notFatal)
	}
}
