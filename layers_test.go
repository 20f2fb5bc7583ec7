package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// layers lists the packages from the bottom up. Each may import only those before it.
var layers = []string{
	"clients", "examples/demo", "probes", "probes/stacks", "probes/gpu", "probes/host", "probes/diagnose", "probes/nccl", "restart",
	"restart/returnn", "supervisor/machine", "supervisor/secret", "supervisor/record", "supervisor/proc", "restart/cordon", "report", "supervisor/heartbeat", "supervisor/output",
	"supervisor/inspect", "supervisor/health", "supervisor/control", "supervisor/node", "supervisor/cluster", "supervisor/doctor",
	"supervisor", "cli", "", "e2e",
}

var impure = []string{"os", "net", "io", "sync", "context", "math/rand", "math/rand/v2"}

// forbidden keeps the deciding packages pure, and the loop behind the node's seam.
var forbidden = map[string][]string{
	"probes/diagnose": impure, "restart": impure, "supervisor/machine": impure,
	"supervisor": {"stepwatch/supervisor/proc", "stepwatch/supervisor/heartbeat", "stepwatch/supervisor/inspect", "stepwatch/supervisor/health"},
}

func TestImportsPointDownwards(t *testing.T) {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...").Output()
	if err != nil {
		t.Fatal(err)
	}
	local := func(path string) string { return strings.TrimPrefix(strings.TrimPrefix(path, "stepwatch"), "/") }
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		name := local(paths[0])
		if !slices.Contains(layers, name) {
			t.Errorf("%s is in no layer", name)
		}
		for _, path := range paths[1:] {
			upwards := strings.HasPrefix(path, "stepwatch/") && slices.Index(layers, local(path)) > slices.Index(layers, name)
			if upwards || slices.Contains(forbidden[name], path) || path == "os/exec" && name != "supervisor/proc" && name != "cli" {
				t.Errorf("%s imports %s", name, path)
			}
		}
	}
}
