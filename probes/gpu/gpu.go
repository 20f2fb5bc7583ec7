// Package gpu checks NVIDIA GPUs: through NVML, and by running a tiny kernel whose result is known.
//
// Survey, Topology, Watch and Exercise call into the driver, which can hang or crash, so they belong in a child.
// The rest is pure, and turns whatever they managed to say into verdicts.
package gpu

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepwatch/probes"
)

// GPU is one device and what was found out about it.
type GPU struct {
	Host     string           `json:"host,omitempty"` // in a job of many nodes
	UUID     string           `json:"uuid"`
	Index    int              `json:"index"` // as in nvidia-smi; -1 if NVML does not know it
	Name     string           `json:"name,omitempty"`
	Bus      string           `json:"bus,omitempty"`
	Verdict  probes.Verdict   `json:"verdict"`
	Findings []probes.Finding `json:"findings"`
	Load     *Load            `json:"load,omitempty"`
	Hardware *HardwareState   `json:"vitals,omitempty"`
	// Instances are its parts in MIG mode, and Instance is the UUID of the job's. Load is then that part's.
	Instances []Instance `json:"mig_instances,omitempty"`
	Instance  string     `json:"mig_instance,omitempty"`
}

// driverReserve is more than the memory that is in use on an idle GPU.
const driverReserve = 2 << 30

// Load is what a GPU is doing.
type Load struct {
	Utilisation       int    `json:"utilisation"`        // percent of the time with a kernel running
	MemoryUtilisation int    `json:"memory_utilisation"` // percent of the time with memory being accessed
	Watts             int    `json:"watts"`
	WattsLimit        int    `json:"watts_limit"`
	MemoryUsed        uint64 `json:"memory_used"`
	// PIDs are the processes with a CUDA context. In a container they may be the host's numbers.
	PIDs []int `json:"pids,omitempty"`
}

// Working tells computation from a kernel that spins, which also shows 100% utilisation but touches
// no memory and draws idle power.
func (l *Load) Working() bool {
	return l != nil && (l.MemoryUtilisation >= 2 || l.WattsLimit > 0 && 2*l.Watts >= l.WattsLimit)
}

// InUse reports whether some job is on the GPU. A container may hide its processes, but not its memory.
func (l *Load) InUse() bool {
	return l != nil && (len(l.PIDs) > 0 || l.MemoryUsed > driverReserve)
}

// Runs reports whether NVML lists any of pids as running on the GPU.
func (l *Load) Runs(pids []int) bool {
	return l != nil && slices.ContainsFunc(l.PIDs, func(pid int) bool { return slices.Contains(pids, pid) })
}

// Report is the health of the GPUs that a job can see.
type Report struct {
	Verdict probes.Verdict `json:"verdict"`
	GPUs    []GPU          `json:"gpus"`
	// Findings are about the driver as a whole.
	Findings []probes.Finding `json:"findings"`
}

// String names a GPU for people.
func (g GPU) String() string {
	name := "GPU"
	if g.Index >= 0 {
		name = fmt.Sprintf("GPU %d", g.Index)
	}
	if details := strings.Trim(g.Name+", "+cmp.Or(g.Instance, g.UUID), ", "); details != "" {
		name += " (" + details + ")"
	}
	if g.Host != "" {
		name = g.Host + ": " + name
	}
	return name
}

// Label is the shortest name that a person can look the GPU up by.
func (g GPU) Label() string {
	if g.Index < 0 {
		return g.UUID
	}
	return strconv.Itoa(g.Index)
}
