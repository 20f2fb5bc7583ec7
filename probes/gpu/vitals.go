package gpu

import (
	"slices"

	"stepwatch/probes"
)

// HardwareState is the state of a GPU's hardware, as the driver tells it. What it does not tell stays zero.
type HardwareState struct {
	// UncorrectedECC counts the errors since the driver was loaded.
	UncorrectedECC *uint64 `json:"uncorrected_ecc,omitempty"`
	RemapPending   bool    `json:"remap_pending,omitempty"`
	RemapFailed    bool    `json:"remap_failed,omitempty"`
	// Recovery is an nvmlDeviceGpuRecoveryAction_t.
	Recovery uint32 `json:"recovery_action,omitempty"`
	// LinksUp includes the links that sleep.
	LinksUp   []int `json:"links_up,omitempty"`
	LinksDown []int `json:"links_down,omitempty"`
	// FabricError is the NVML error with which the GPU has failed to join the NVLink fabric.
	FabricError   int  `json:"fabric_error,omitempty"`
	FabricPending bool `json:"fabric_pending,omitempty"`
	// ClockReasons is the mask of the reasons for which the clocks are lowered.
	ClockReasons uint64 `json:"clock_reasons,omitempty"`
}

// The reasons of findings that other packages tell apart.
const (
	// NoDriver is given on a node without NVIDIA's driver, which is no fault.
	NoDriver = "no-driver"
	// Slowdown comes and goes, so one sample of it means little.
	Slowdown = "slowdown"
	// SwitchFailed is a fatal error of a whole NVSwitch, and SwitchPortFailed that of one port.
	SwitchFailed     = "nvswitch"
	SwitchPortFailed = "nvswitch-port"
	// MemoryHeld is only a finding while the job is not running.
	MemoryHeld = "memory-held"
)

// IsFatal reports whether a finding means that a running job cannot go on, or cannot be trusted to. With
// any other fault a job that still advances is left alone.
func IsFatal(f probes.Finding) bool {
	if f.Verdict != probes.Unhealthy || f.Reason == SwitchPortFailed {
		return false
	}
	return f.Check == XidCheck || slices.Contains([]string{"gpu-lost", "ecc", "needs-recovery"}, f.Reason)
}

type recovery struct {
	verdict        probes.Verdict
	reason, remedy string
}

var recoveries = map[uint32]recovery{
	1: {probes.Unhealthy, "needs-recovery", "a reset of the GPU"},
	2: {probes.Unhealthy, "needs-recovery", "a reboot of the node"},
	3: {probes.Unknown, "needs-drain", "a pause in all traffic between the GPUs"},
	4: {probes.Unhealthy, "needs-drain", "a reset of the GPU once its work is done"},
	5: {probes.Unknown, "needs-drain", "a recovery of the IMEX domain"},
	6: {probes.Unhealthy, "needs-recovery", "a reset of the GPU's bus"},
	7: {probes.Unhealthy, "needs-recovery", "a reboot of the system"},
}

var slowdowns = []struct {
	mask  uint64
	cause string
}{{0x40, "the GPU is too hot"}, {0x80, "the power supply has pulled the brake"}, {0x8, "heat or power is at its limit"}}

// Lost is the finding for a GPU that has fallen off the bus.
func Lost() probes.Finding {
	return nvmlFinding(probes.Unhealthy, "gpu-lost", "the GPU has fallen off the bus")
}

// assess returns what is wrong in the vitals by themselves.
func (v *HardwareState) assess() (findings []probes.Finding) {
	add := func(verdict probes.Verdict, reason, format string, args ...any) {
		findings = append(findings, nvmlFinding(verdict, reason, format, args...))
	}
	if r, known := recoveries[v.Recovery]; known {
		add(r.verdict, r.reason, "the driver asks for %s", r.remedy)
	}
	if v.RemapFailed {
		add(probes.Unhealthy, "remap-failed", "a bad row of memory could not be replaced")
	} else if v.RemapPending {
		add(probes.Unknown, "remap-pending", "a bad row of memory will be replaced at the next reset")
	}
	if v.FabricError != 0 {
		add(probes.Unhealthy, "fabric", "the GPU has failed to join the NVLink fabric: NVML error %d", v.FabricError)
	} else if v.FabricPending {
		add(probes.Unknown, "fabric", "the GPU has not joined the NVLink fabric; is the fabric manager running?")
	}
	for _, slowdown := range slowdowns {
		if v.ClockReasons&slowdown.mask != 0 {
			add(probes.Unknown, Slowdown, "the hardware has lowered the clocks: %s", slowdown.cause)
			break
		}
	}
	return findings
}

// CompareWith finds a GPU of an earlier inventory in this one, and adds what has got worse. Old errors, and
// links that were never up, say nothing about a job.
func (inventory Inventory) CompareWith(before GPU) GPU {
	i := slices.IndexFunc(inventory.GPUs, func(g GPU) bool { return g.same(before) })
	if i < 0 { // a GPU that does not answer, now or in the baseline, has no UUID, so match by index
		i = slices.IndexFunc(inventory.GPUs, func(g GPU) bool { return (g.UUID == "" || before.UUID == "") && g.Index == before.Index })
	}
	if i < 0 || inventory.GPUs[i].Hardware == nil || before.Hardware == nil {
		g := GPU{UUID: before.UUID, Index: before.Index, Name: before.Name, Bus: before.Bus, Instance: before.Instance}
		switch {
		case i >= 0:
			g.Findings, g.Load = slices.Clone(inventory.GPUs[i].Findings), inventory.GPUs[i].Load
		case inventory.Problem != nil:
			g.Findings = []probes.Finding{*inventory.Problem}
		case len(inventory.GPUs) == 0 || before.UUID == "":
			g.Findings = []probes.Finding{nvmlFinding(probes.Unknown, "no-gpu", "NVML does not list the GPU; has the container lost its access to the devices?")}
		default:
			g.Findings = []probes.Finding{Lost()}
		}
		return g
	}
	g := inventory.GPUs[i].narrowed(before.Instance)
	now, then := g.Hardware, before.Hardware
	if now.UncorrectedECC != nil && then.UncorrectedECC != nil && *now.UncorrectedECC > *then.UncorrectedECC {
		finding := nvmlFinding(probes.Unhealthy, "ecc", "%d uncorrected ECC errors since the launch", *now.UncorrectedECC-*then.UncorrectedECC)
		if len(g.Instances) > 0 {
			finding = perhapsAnotherInstance(finding)
		}
		g.AddFindings(finding)
	}
	if down := slices.DeleteFunc(slices.Clone(then.LinksUp), func(link int) bool { return !slices.Contains(now.LinksDown, link) }); len(down) > 0 {
		g.AddFindings(nvmlFinding(probes.Unhealthy, "nvlink", "NVLink %d has gone down since the launch (%d in all)", down[0], len(down)))
	}
	return g
}

// WithHeldMemoryFinding adds a finding if memory is held on a GPU on which the job is not running.
func (g GPU) WithHeldMemoryFinding() GPU {
	if g.Load != nil && g.Load.MemoryUsed > driverReserve {
		g.AddFindings(nvmlFinding(probes.Unknown, MemoryHeld, "other processes hold %.1f GiB of its memory", float64(g.Load.MemoryUsed)/(1<<30)))
	}
	return g
}

// AddFindings adds findings, which replace the driver's word that all is well. Copies of g do not change.
func (g *GPU) AddFindings(findings ...probes.Finding) {
	for _, finding := range findings {
		g.Findings = append(slices.DeleteFunc(slices.Clone(g.Findings), func(f probes.Finding) bool {
			return f == finding || f == noFault && finding.Verdict != probes.Healthy
		}), finding)
	}
}
