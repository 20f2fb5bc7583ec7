// Package gpu checks NVIDIA GPUs: through NVML, and by running a tiny kernel whose result is known.
//
// Survey and Exercise call into the driver, which can hang or crash, so they belong in a child.
// Judge is pure, and turns whatever they managed to say into verdicts.
package gpu

import (
	"slices"
	"strconv"
	"strings"

	"stepwatch/probes"
)

// GPU is one device and what was found out about it.
type GPU struct {
	UUID     string           `json:"uuid"`
	Index    int              `json:"index"` // as in nvidia-smi; -1 if NVML does not know it
	Name     string           `json:"name,omitempty"`
	Bus      string           `json:"bus,omitempty"`
	Verdict  probes.Verdict   `json:"verdict"`
	Findings []probes.Finding `json:"findings"`
	Load     *Load            `json:"load,omitempty"`
}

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
	const driverReserve = 2 << 30
	return l != nil && (len(l.PIDs) > 0 || l.MemoryUsed > driverReserve)
}

// Report is the health of the GPUs that a job can see.
type Report struct {
	Verdict probes.Verdict `json:"verdict"`
	GPUs    []GPU          `json:"gpus"`
	// Findings are about the driver as a whole.
	Findings []probes.Finding `json:"findings"`
}

// Visible returns the GPUs that CUDA_VISIBLE_DEVICES selects; set says whether it exists. As in CUDA,
// the list ends at the first entry that names nothing. Indices are read in NVML's order, which is
// CUDA's unless the node mixes models, so CUDA's own list is preferred where there is one.
func Visible(all []GPU, selection string, set bool) (visible []GPU) {
	if !set {
		return all
	}
	for entry := range strings.SplitSeq(selection, ",") {
		entry = strings.TrimSpace(entry)
		i := slices.IndexFunc(all, func(g GPU) bool {
			return entry == strconv.Itoa(g.Index) || strings.HasPrefix(entry, "GPU-") && strings.HasPrefix(g.UUID, entry)
		})
		if i < 0 {
			break
		}
		visible = append(visible, all[i])
	}
	return visible
}

func (g GPU) same(other GPU) bool {
	// A MIG instance has a UUID of its own, but the bus address of its GPU.
	return g.UUID != "" && g.UUID == other.UUID || g.Bus != "" && g.Bus == other.Bus
}
