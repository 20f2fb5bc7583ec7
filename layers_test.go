package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// folders lists the top-level folders from the bottom up. A package may import only from its own folder and from
// those before it. The empty name is the main package.
var folders = []string{
	"internal", "clients", "examples", "launcher", "probes", "diagnose", "record", "restart", "report", "supervisor",
	"cli", "", "e2e",
}

var impure = []string{"os", "net", "io", "sync", "context", "math/rand", "math/rand/v2"}

// forbidden keeps the deciding packages pure, and the loop behind the node's seam.
var forbidden = map[string][]string{
	"diagnose": impure, "restart": impure, "supervisor/machine": impure, "supervisor/membership": impure,
	"supervisor": {"stepwatch/internal/proc", "stepwatch/supervisor/heartbeat", "stepwatch/probes/inspect", "stepwatch/probes/health"},
}

func TestImportsPointDownwards(t *testing.T) {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...").Output()
	if err != nil {
		t.Fatal(err)
	}
	local := func(path string) string { return strings.TrimPrefix(strings.TrimPrefix(path, "stepwatch"), "/") }
	top := func(path string) string { return strings.Split(path, "/")[0] }
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		name := local(paths[0])
		if !slices.Contains(folders, top(name)) {
			t.Errorf("%s is in no layer", name)
		}
		for _, path := range paths[1:] {
			upwards := strings.HasPrefix(path, "stepwatch/") && slices.Index(folders, top(local(path))) > slices.Index(folders, top(name))
			if upwards || slices.Contains(forbidden[name], path) || path == "os/exec" && name != "internal/proc" && name != "cli" {
				t.Errorf("%s imports %s", name, path)
			}
		}
	}
}
