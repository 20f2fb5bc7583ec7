package health

import (
	"slices"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

// ownership is the evidence of which GPUs are the job's.
type ownership struct {
	// visible are the GPUs that the job can see, as they were at the baseline.
	visible []gpu.GPU
	// assigned means that CUDA_VISIBLE_DEVICES has given the visible GPUs to the job.
	assigned bool
	// used holds the UUIDs of the GPUs on which NVML has listed a process of the job. It stays empty where NVML lists
	// the host's pids, as in a container.
	used map[string]bool
}

// possibleGPUs returns the GPUs that may be the job's.
func (o ownership) possibleGPUs() []gpu.GPU {
	if o.assigned || len(o.used) == 0 {
		return o.visible
	}
	return o.usedGPUs()
}

func (o ownership) usedGPUs() []gpu.GPU {
	return slices.DeleteFunc(slices.Clone(o.visible), func(device gpu.GPU) bool { return !o.used[device.UUID] })
}

// severity says what a fault means for a job that is still running.
type severity int

const (
	// notFatal means that the job may be able to go on.
	notFatal severity = iota
	// fatal means that the job cannot go on, or cannot be trusted to.
	fatal
	// fatalIfAllGPUsAreUsed means that the GPU is unusable, and that nothing says whose the GPU is. The GPU is
	// certainly the job's only if the job has a rank with CUDA for every visible GPU.
	fatalIfAllGPUsAreUsed
)

// severityOf rates a fault of one of the possible GPUs. A fault is fatal only on a GPU that is certainly the job's,
// because ending a healthy job is the worst mistake that stepwatch can make.
func (o ownership) severityOf(device gpu.GPU, fault probes.Finding) severity {
	switch {
	case !gpu.IsFatal(fault):
		return notFatal
	case o.used[device.UUID]:
		return fatal
	case len(o.used) > 0: // NVML can see the job, and has seen it only on other GPUs.
		return notFatal
	case o.assigned:
		return fatal
	}
	return fatalIfAllGPUsAreUsed
}
