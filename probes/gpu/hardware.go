package gpu

import "stepwatch/probes"

// HardwareState is the state of a GPU's hardware, as the driver reports it. What the driver does not report stays zero.
type HardwareState struct {
	// UncorrectedECC counts the uncorrected memory errors since the driver was loaded.
	UncorrectedECC *uint64 `json:"uncorrected_ecc,omitempty"`
	// RemapPending means that a bad row of memory will be replaced at the next reset.
	RemapPending bool `json:"remap_pending,omitempty"`
	// RemapFailed means that a bad row of memory could not be replaced.
	RemapFailed bool `json:"remap_failed,omitempty"`
	// Recovery is the action that the driver asks for, as an nvmlDeviceGpuRecoveryAction_t.
	Recovery uint32 `json:"recovery_action,omitempty"`
	// LinksUp has the numbers of the NVLinks that are active or asleep.
	LinksUp []int `json:"links_up,omitempty"`
	// LinksDown has the numbers of the NVLinks that are inactive.
	LinksDown []int `json:"links_down,omitempty"`
	// FabricError is the NVML error with which the GPU has failed to join the NVLink fabric.
	FabricError int `json:"fabric_error,omitempty"`
	// FabricPending means that the GPU has not joined the NVLink fabric yet.
	FabricPending bool `json:"fabric_pending,omitempty"`
	// ClockReasons is the mask of the reasons for which the clocks are lowered.
	ClockReasons uint64 `json:"clock_reasons,omitempty"`
}

type recoveryAction struct {
	verdict probes.Verdict
	reason  string
	remedy  string
}

// recoveryActions interprets the values of HardwareState.Recovery.
var recoveryActions = map[uint32]recoveryAction{
	1: {probes.Unhealthy, "needs-recovery", "a reset of the GPU"},
	2: {probes.Unhealthy, "needs-recovery", "a reboot of the node"},
	3: {probes.Unknown, "needs-drain", "a pause in all traffic between the GPUs"},
	4: {probes.Unhealthy, "needs-drain", "a reset of the GPU once its work is done"},
	5: {probes.Unknown, "needs-drain", "a recovery of the IMEX domain"},
	6: {probes.Unhealthy, "needs-recovery", "a reset of the GPU's bus"},
	7: {probes.Unhealthy, "needs-recovery", "a reboot of the system"},
}

// hardwareSlowdowns interprets the bits of HardwareState.ClockReasons, the most specific first.
var hardwareSlowdowns = []struct {
	mask  uint64
	cause string
}{
	{0x40, "the GPU is too hot"},
	{0x80, "the power supply has triggered the GPU's power brake"},
	{0x8, "the temperature or the power draw is at its limit"},
}

// findings returns what is wrong in this state, without a comparison with any earlier state.
func (h *HardwareState) findings() []probes.Finding {
	var findings []probes.Finding
	add := func(verdict probes.Verdict, reason, format string, args ...any) {
		findings = append(findings, nvmlFinding(verdict, reason, format, args...))
	}
	if action, known := recoveryActions[h.Recovery]; known {
		add(action.verdict, action.reason, "the driver asks for %s", action.remedy)
	}
	if h.RemapFailed {
		add(probes.Unhealthy, "remap-failed", "a bad row of memory could not be replaced")
	} else if h.RemapPending {
		add(probes.Unknown, "remap-pending", "a bad row of memory will be replaced at the next reset")
	}
	if h.FabricError != 0 {
		add(probes.Unhealthy, "fabric", "the GPU has failed to join the NVLink fabric: NVML error %d", h.FabricError)
	} else if h.FabricPending {
		add(probes.Unknown, "fabric", "the GPU has not joined the NVLink fabric; is the fabric manager running?")
	}
	for _, slowdown := range hardwareSlowdowns {
		if h.ClockReasons&slowdown.mask != 0 {
			add(probes.Unknown, Slowdown, "the hardware has lowered the clocks: %s", slowdown.cause)
			break
		}
	}
	return findings
}
