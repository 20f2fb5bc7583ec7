package gpu

import (
	"fmt"
	"slices"

	"stepwatch/probes"
)

// failsWholeFabric reports whether NVIDIA's Fabric Manager guide lists an SXid as fatal to all GPUs.
func failsWholeFabric(code int) bool {
	return slices.Contains([]int{10003, 12020, 22003, 22011}, code) || 23001 <= code && code <= 23017
}

// InterpretSXid interprets an error that an NVSwitch has logged as fatal. The line does not say which GPU is on a port
// that has failed. The port may be that of another job, so the failure of one port does not end a running job.
func InterpretSXid(code int) probes.Finding {
	finding := probes.Finding{Check: XidCheck, Verdict: probes.Unhealthy}
	if failsWholeFabric(code) {
		finding.Reason = SwitchFailed
		finding.Message = fmt.Sprintf("SXid %d: an NVSwitch has failed, and the NVLink fabric with it", code)
	} else {
		finding.Reason = SwitchPortFailed
		finding.Message = fmt.Sprintf("SXid %d: a fatal error on a port of an NVSwitch", code)
	}
	return finding
}
