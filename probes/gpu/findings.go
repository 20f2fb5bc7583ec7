package gpu

import (
	"fmt"
	"slices"

	"stepwatch/probes"
)

// These are the values of Finding.Check that other packages tell apart.
const (
	// XidCheck marks a finding that comes from an event of the driver.
	XidCheck = "xid"
	// CopyCheck marks a finding about a copy between GPUs, which CUDA calls a peer-to-peer copy.
	CopyCheck = "peer"
)

// These are the values of Finding.Reason that other packages tell apart.
const (
	// NoDriver is given on a node without NVIDIA's driver, which is no fault.
	NoDriver = "no-driver"
	// Slowdown means that the hardware has lowered the clocks. That comes and goes, so one survey of it means little.
	Slowdown = "slowdown"
	// SwitchFailed is a fatal error of a whole NVSwitch.
	SwitchFailed = "nvswitch"
	// SwitchPortFailed is a fatal error of one port of an NVSwitch.
	SwitchPortFailed = "nvswitch-port"
)

// noFault is the finding of a GPU in which a survey has found nothing wrong.
var noFault = probes.Finding{
	Check: "nvml", Verdict: probes.Healthy, Reason: "ok", Message: "the driver reports no fault",
}

// LostFinding is the finding for a GPU that has fallen off the bus.
func LostFinding() probes.Finding {
	return nvmlFinding(probes.Unhealthy, "gpu-lost", "the GPU has fallen off the bus")
}

// IsFatal reports whether a finding means that a job on that GPU cannot go on, or cannot be trusted to. With any other
// fault, a job that still advances is left alone.
func IsFatal(finding probes.Finding) bool {
	if finding.Verdict != probes.Unhealthy || finding.Reason == SwitchPortFailed {
		return false
	}
	return finding.Check == XidCheck || slices.Contains([]string{"gpu-lost", "ecc", "needs-recovery"}, finding.Reason)
}

func nvmlFinding(verdict probes.Verdict, reason, format string, args ...any) probes.Finding {
	return probes.Finding{Check: "nvml", Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func cudaFinding(verdict probes.Verdict, reason, format string, args ...any) *probes.Finding {
	return &probes.Finding{Check: "cuda", Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func copyFinding(verdict probes.Verdict, reason, format string, args ...any) *probes.Finding {
	return &probes.Finding{Check: CopyCheck, Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}
