// Package host checks what a node has besides its GPUs: the kernel's log, the IOMMU and the PCIe switches, the
// InfiniBand ports and OOM kills. A check that an ordinary user may not make has the verdict "unknown", with the
// reason. The package also reads the present environment of a process, which decides the links that a job uses.
//
// The checks are methods of Root, in pci.go, infiniband.go, kernellog.go and oom.go. Report sums up their findings.
// memory.go reads the memory limits of the control group, and savedlog.go reads a copy of the kernel's log.
package host

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"stepwatch/probes"
)

// Root is the directory that holds dev, proc and sys. Its zero value is the machine's root, and tests use another.
type Root string

func (r Root) path(parts ...string) string {
	return filepath.Join(string(r)+"/", filepath.Join(parts...))
}

// readText returns the trimmed content of a file, or "" if the file cannot be read.
func readText(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(string(data))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func newFinding(check string, verdict probes.Verdict, reason, format string, args ...any) probes.Finding {
	return probes.Finding{Check: check, Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}
