package health

import (
	"errors"
	"fmt"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// The keys of the warnings that are about no single GPU.
const (
	unwatchedWarning  = "unwatched"
	silentNVMLWarning = "silent-nvml"
)

// warnings gives each warning once in a run.
type warnings struct {
	warn func(error)
	// given holds the keys of the warnings that the user has had.
	given map[string]bool
}

// once gives a warning, unless one with the same key was given before.
func (w *warnings) once(key, message string) {
	if !w.given[key] {
		w.given[key] = true
		w.warn(errors.New("warning: " + message))
	}
}

func (w *warnings) aboutGPU(device gpu.GPU, finding probes.Finding) {
	w.once(gpuWarningKey(device, finding), fmt.Sprintf("GPU %s: %s", device.Label(), finding.Message))
}

func (w *warnings) wasGivenAboutGPU(device gpu.GPU, finding probes.Finding) bool {
	return w.given[gpuWarningKey(device, finding)]
}

// gpuWarningKey is the same for all GPUs if the fault is that of an NVSwitch, so that the user is told once.
func gpuWarningKey(device gpu.GPU, finding probes.Finding) string {
	if finding.Reason == gpu.SwitchFailed || finding.Reason == gpu.SwitchPortFailed {
		return finding.Reason
	}
	return device.UUID + finding.Reason
}
