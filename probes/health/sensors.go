package health

import (
	"context"

	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
	"stepwatch/probes/inspect"
)

// gpuSensor asks NVIDIA's driver about the GPUs. Every method that takes a context returns when the context ends.
type gpuSensor interface {
	// mayHaveDriver is false on a node that certainly has no driver.
	mayHaveDriver() bool
	// survey returns NVML's view of all GPUs.
	survey(ctx context.Context) gpu.Inventory
	// watch passes surveys and Xid events to use, and returns the reason why they have ended.
	watch(ctx context.Context, use func(gpu.WatchUpdate)) error
	// visible returns the GPUs of the inventory that CUDA_VISIBLE_DEVICES lets the job see.
	visible(ctx context.Context, inventory gpu.Inventory) []gpu.GPU
	// topology returns the paths between the GPUs.
	topology(ctx context.Context) []gpu.Path
	// runProbe runs the CUDA probe. Unless visibleDevices is empty, it replaces CUDA_VISIBLE_DEVICES.
	runProbe(ctx context.Context, plan gpu.ProbePlan, visibleDevices string) ([]gpu.ProbeUpdate, error)
}

// hostSensor reads the rest of the node.
type hostSensor interface {
	// openKernelLog opens the log at its end, or at its oldest line. A log that has a problem is always empty.
	openKernelLog(fromOldest bool) (log kernelLog, problem *probes.Finding)
	// oomKills counts the processes in stepwatch's control group that were killed for lack of memory.
	oomKills() int
	hasAMDProcessor() bool
	// links reads the InfiniBand ports, and the PCIe routing between the GPUs at these bus addresses.
	links(ctx context.Context, buses []string) (inspect.Links, error)
	// settings reads the variables that decide which links the processes can use.
	settings(ctx context.Context, processes []proc.Process) []inspect.ProcessSettings
	// runCheck runs one --check command.
	runCheck(ctx context.Context, command string) probes.Finding
}

// kernelLog is the kernel's log, opened for reading. No method blocks.
type kernelLog interface {
	// Read returns the entries since the last call.
	Read() []host.LogEntry
	Close()
}

// driverSensor is the gpuSensor of a real node. It calls the driver in child processes.
type driverSensor struct{}

func (driverSensor) mayHaveDriver() bool { return inspect.MayHaveDriver() }

func (driverSensor) survey(ctx context.Context) gpu.Inventory { return inspect.Survey(ctx) }

func (driverSensor) watch(ctx context.Context, use func(gpu.WatchUpdate)) error {
	return inspect.Watch(ctx, use)
}

func (driverSensor) visible(ctx context.Context, inventory gpu.Inventory) []gpu.GPU {
	return inspect.SelectedGPUs(ctx, inventory)
}

func (driverSensor) topology(ctx context.Context) []gpu.Path { return inspect.Topology(ctx) }

func (driverSensor) runProbe(
	ctx context.Context, plan gpu.ProbePlan, visibleDevices string,
) ([]gpu.ProbeUpdate, error) {
	return inspect.RunCUDAProbe(ctx, plan, visibleDevices)
}

// systemSensor is the hostSensor of a real node.
type systemSensor struct {
	root host.Root
	// inspector is not shared with the rest of stepwatch, so that reading the settings never makes a look wait.
	inspector inspect.Inspector
}

func (s *systemSensor) openKernelLog(fromOldest bool) (kernelLog, *probes.Finding) {
	log := s.root.OpenKernelLog(fromOldest)
	return log, log.Problem
}

func (s *systemSensor) oomKills() int { return s.root.OOMKills() }

func (s *systemSensor) hasAMDProcessor() bool { return s.root.HasAMDProcessor() }

func (s *systemSensor) links(ctx context.Context, buses []string) (inspect.Links, error) {
	return inspect.ReadLinks(ctx, buses)
}

func (s *systemSensor) settings(ctx context.Context, processes []proc.Process) []inspect.ProcessSettings {
	return s.inspector.Settings(ctx, processes)
}

func (s *systemSensor) runCheck(ctx context.Context, command string) probes.Finding {
	return inspect.RunUserCheck(ctx, command)
}
