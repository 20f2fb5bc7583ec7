// Package gpu checks NVIDIA GPUs in two ways: it asks NVML, and it runs a small CUDA kernel whose result is known.
//
// These files call the driver. The driver can hang or crash, so package inspect runs their code in a child process:
//
//	nvml.go      a survey, which is one reading of all GPUs through NVML
//	watch.go     repeated surveys, and Xid events as they come
//	topology.go  how the GPUs are connected
//	probe.go     the CUDA probe; copies.go tests copies between GPUs, and cuda.go and cuda.c make the calls
//
// The other files are pure, and turn what the driver has said into findings. Begin with the type GPU, and then read
// hardware.go (faults in a survey), compare.go (what has got worse since the launch), xid.go (events) and report.go.
package gpu

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepwatch/probes"
)

// unknownIndex is the Index of a GPU that NVML does not know.
const unknownIndex = -1

// GPU is one device, and what was found out about that device.
type GPU struct {
	// Host is the GPU's node. It is set only in a job of many nodes.
	Host string `json:"host,omitempty"`
	UUID string `json:"uuid"`
	// Index is the number that nvidia-smi shows, or -1 if NVML does not know the GPU.
	Index int    `json:"index"`
	Name  string `json:"name,omitempty"`
	// Bus is the PCI address, such as "0000:3b:00.0".
	Bus      string           `json:"bus,omitempty"`
	Verdict  probes.Verdict   `json:"verdict"`
	Findings []probes.Finding `json:"findings"`
	// Load is nil if the GPU has not answered. If Instance is set, Load is the load of that MIG instance.
	Load *Load `json:"load,omitempty"`
	// Hardware is nil if the GPU has not answered.
	Hardware *HardwareState `json:"vitals,omitempty"`
	// Instances are the parts of a GPU in MIG mode.
	Instances []Instance `json:"mig_instances,omitempty"`
	// Instance is the UUID of the MIG instance that was selected for the job.
	Instance string `json:"mig_instance,omitempty"`
}

// String names a GPU for people, as in "gpu07: GPU 3 (NVIDIA H100, GPU-8c3a...)".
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

// Label is the shortest name by which a person can look the GPU up: its index, or else its UUID.
func (g GPU) Label() string {
	if g.Index < 0 {
		return g.UUID
	}
	return strconv.Itoa(g.Index)
}

// isSameDevice compares bus addresses too, because a MIG instance has a UUID of its own but the address of its GPU.
func (g GPU) isSameDevice(other GPU) bool {
	return g.UUID != "" && g.UUID == other.UUID || g.Bus != "" && g.Bus == other.Bus
}

// AddFindings appends findings without repeating any. A finding that is not healthy replaces NVML's finding that all is
// well. Copies of g do not change.
func (g *GPU) AddFindings(findings ...probes.Finding) {
	for _, finding := range findings {
		kept := slices.DeleteFunc(slices.Clone(g.Findings), func(old probes.Finding) bool {
			return old == finding || old == noFault && finding.Verdict != probes.Healthy
		})
		kept = append(kept, finding)
		g.Findings = kept
	}
}

// WithHeldMemoryFinding adds a finding if memory is in use on the GPU. Call it only while the job is not running.
func (g GPU) WithHeldMemoryFinding() GPU {
	if g.Load != nil && g.Load.MemoryUsed > maxIdleMemory {
		gibibytes := float64(g.Load.MemoryUsed) / (1 << 30)
		g.AddFindings(nvmlFinding(probes.Unknown, "memory-held",
			"other processes hold %.1f GiB of its memory", gibibytes))
	}
	return g
}
