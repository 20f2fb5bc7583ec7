package main

import (
	"go/ast"
	"go/token"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// layers lists the top-level folders from the bottom up. A package may import only from its own folder and from
// those before it. The empty name is the main package.
var layers = []string{
	"internal", "clients", "examples", "launcher", "joblog", "probes", "diagnose", "record", "restart", "report",
	"analyze", "supervisor", "cli", "", "e2e",
}

// purePackages decide, and so must give the same result whenever they are given the same input.
var purePackages = []string{
	"joblog", "diagnose", "restart", "supervisor/machine", "supervisor/membership", "supervisor/incident",
	"supervisor/slowdown",
}

var impureImports = []string{"os", "net", "io", "sync", "context", "math/rand", "math/rand/v2", "crypto/rand"}

// behindTheNodes lists what the event loop may reach only through packages cluster and node.
var behindTheNodes = []string{
	"stepwatch/internal/proc", "stepwatch/supervisor/heartbeat", "stepwatch/supervisor/transport",
	"stepwatch/probes/inspect", "stepwatch/probes/health",
}

// mayExec lists the packages that may import os/exec. All children are started by one package, which also reaps them.
var mayExec = []string{"internal/proc", "cli"}

func withinModule(path string) string {
	return strings.TrimPrefix(strings.TrimPrefix(path, "stepwatch"), "/")
}

func layerOf(name string) int {
	folder, _, _ := strings.Cut(name, "/")
	return slices.Index(layers, folder)
}

// importProblem says why a package may not import a path, or is empty.
func importProblem(name, path string) string {
	switch {
	case strings.HasPrefix(path, "stepwatch/") && layerOf(withinModule(path)) > layerOf(name):
		return "which is in a higher layer"
	case slices.Contains(purePackages, name) && slices.Contains(impureImports, path):
		return "but must be pure"
	case name == "supervisor" && slices.Contains(behindTheNodes, path):
		return "which is behind the nodes' interface"
	case path == "os/exec" && !slices.Contains(mayExec, name):
		return "but must start children through internal/proc"
	}
	return ""
}

func TestImportsPointDownwards(t *testing.T) {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		name := withinModule(paths[0])
		if layerOf(name) < 0 {
			t.Errorf("%s is in no layer", name)
		}
		for _, path := range paths[1:] {
			if problem := importProblem(name, path); problem != "" {
				t.Errorf("%s imports %s, %s", name, path, problem)
			}
		}
	}
}

// A string that names a file under /proc is the sign of a second parser.
func TestOnlyProcfsNamesFilesInProc(t *testing.T) {
	inspectGoFiles(t, func(positions *token.FileSet, node ast.Node) {
		literal, isLiteral := node.(*ast.BasicLit)
		// The bare prefix is allowed, since it only tells such files from the job's own.
		if !isLiteral || !strings.HasPrefix(literal.Value, `"/proc`) || literal.Value == `"/proc/"` {
			return
		}
		position := positions.Position(literal.Pos())
		isTest := strings.HasSuffix(position.Filename, "_test.go")
		if !isTest && !strings.HasPrefix(position.Filename, "internal/procfs/") {
			t.Errorf("%s: read %s through package procfs", position, literal.Value)
		}
	})
}

func TestRestartAndReportMayNotImportTheSupervisor(t *testing.T) {
	for _, name := range []string{"restart", "restart/cordon", "report"} {
		if importProblem(name, "stepwatch/supervisor/machine") == "" {
			t.Errorf("%s may import from the supervisor", name)
		}
	}
}
