package gpu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"stepwatch/probes"
)

// Inventory is the result of a survey: NVML's view of the node's GPUs at one moment.
type Inventory struct {
	GPUs []GPU
	// Problem says why there is no list of GPUs, or is nil.
	Problem *probes.Finding
}

// FailedSurvey is the result of a survey whose child process has timed out or crashed with err.
func FailedSurvey(err error) Inventory {
	if errors.Is(err, context.DeadlineExceeded) {
		return Inventory{Problem: new(nvmlFinding(probes.Unknown, "timeout", "NVML did not answer in time"))}
	}
	return Inventory{Problem: new(nvmlFinding(probes.Unknown, "nvml-failed", "cannot ask NVML: %v", err))}
}

// driverHas reports whether the driver has all of these functions. It must guard every call into NVML, because a call
// to a function that the driver lacks ends the process.
func driverHas(symbols ...string) bool {
	for _, symbol := range symbols {
		if nvml.Extensions().LookupSymbol(symbol) != nil {
			return false
		}
	}
	return true
}

// Survey asks NVML about every GPU. It creates no CUDA context.
func Survey() Inventory {
	if problem := startNVML(); problem != nil {
		return Inventory{Problem: problem}
	}
	return surveyAll()
}

// startNVML must succeed before any other call into NVML. Without that, such a call ends the process.
func startNVML() (problem *probes.Finding) {
	switch result := nvml.Init(); {
	case result == nvml.ERROR_LIBRARY_NOT_FOUND, result == nvml.ERROR_DRIVER_NOT_LOADED:
		return new(nvmlFinding(probes.Unknown, NoDriver, "no NVIDIA driver"))
	case result != nvml.SUCCESS:
		return new(nvmlFinding(probes.Unknown, "nvml-failed", "cannot start NVML: error %d", int32(result)))
	case !driverHas("nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID"):
		return new(nvmlFinding(probes.Unknown, "old-driver", "the driver's NVML lacks basic functions"))
	}
	return nil
}

func surveyAll() Inventory {
	count, result := nvml.DeviceGetCount()
	if result != nvml.SUCCESS {
		problem := nvmlFinding(probes.Unknown, "nvml-failed", "cannot count the GPUs: NVML error %d", int32(result))
		return Inventory{Problem: &problem}
	}
	var inventory Inventory
	for index := range count {
		inventory.GPUs = append(inventory.GPUs, surveyDevice(index))
	}
	return inventory
}

func surveyDevice(index int) GPU {
	g := GPU{Index: index}
	device, result := nvml.DeviceGetHandleByIndex(index)
	if result == nvml.SUCCESS {
		g.UUID, result = device.GetUUID()
	}
	// NVML remembers handles and UUIDs, so only a question for the GPU itself shows that it is gone.
	if result == nvml.SUCCESS && driverHas("nvmlDeviceGetMemoryInfo") {
		if _, answer := device.GetMemoryInfo(); answer == nvml.ERROR_GPU_IS_LOST {
			result = answer
		}
	}
	switch result {
	case nvml.SUCCESS:
	case nvml.ERROR_GPU_IS_LOST:
		g.AddFindings(LostFinding())
		return g
	default:
		g.AddFindings(nvmlFinding(probes.Unknown, "nvml-failed", "cannot reach the GPU: NVML error %d", int32(result)))
		return g
	}
	if driverHas("nvmlDeviceGetName") {
		g.Name, _ = device.GetName()
	}
	if driverHas("nvmlDeviceGetPciInfo_v3") {
		if pci, result := device.GetPciInfo(); result == nvml.SUCCESS {
			g.Bus = fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
		}
	}
	g.Load = readLoad(device)
	g.Hardware = readHardwareState(device)
	g.Instances = readMIGInstances(device)
	g.Findings = []probes.Finding{noFault}
	g.AddFindings(g.Hardware.findings()...)
	return g
}

// readLoad reads the load of a GPU or of a MIG instance. What the driver does not report stays zero.
func readLoad(device nvml.Device) *Load {
	load := &Load{}
	if driverHas("nvmlDeviceGetUtilizationRates") {
		rates, _ := device.GetUtilizationRates()
		load.Utilisation = int(rates.Gpu)
		load.MemoryUtilisation = int(rates.Memory)
	}
	if driverHas("nvmlDeviceGetPowerUsage", "nvmlDeviceGetEnforcedPowerLimit") {
		milliwatts, _ := device.GetPowerUsage()
		limit, _ := device.GetEnforcedPowerLimit()
		load.Watts = int(milliwatts / 1000)
		load.WattsLimit = int(limit / 1000)
	}
	if driverHas("nvmlDeviceGetMemoryInfo") {
		memory, _ := device.GetMemoryInfo()
		load.MemoryUsed = memory.Used
	}
	if driverHas("nvmlDeviceGetComputeRunningProcesses_v3") || driverHas("nvmlDeviceGetComputeRunningProcesses_v2") {
		processes, _ := device.GetComputeRunningProcesses()
		for _, process := range processes {
			load.PIDs = append(load.PIDs, int(process.Pid))
		}
	}
	return load
}

func readHardwareState(device nvml.Device) *HardwareState {
	state := &HardwareState{}
	state.Recovery, _ = readField(device, nvml.FI_DEV_GET_GPU_RECOVERY_ACTION, 0)
	if driverHas("nvmlDeviceGetTotalEccErrors") {
		count, result := device.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC)
		if result == nvml.SUCCESS {
			state.UncorrectedECC = &count
		}
	}
	if driverHas("nvmlDeviceGetRemappedRows") {
		if _, _, pending, failed, result := device.GetRemappedRows(); result == nvml.SUCCESS {
			state.RemapPending = pending
			state.RemapFailed = failed
		}
	}
	state.LinksUp, state.LinksDown = readNVLinks(device)
	if driverHas("nvmlDeviceGetGpuFabricInfo") {
		fabric, result := device.GetGpuFabricInfo()
		switch {
		case result != nvml.SUCCESS, fabric.State == nvml.GPU_FABRIC_STATE_NOT_SUPPORTED:
			// The GPU has no fabric to join.
		case fabric.State != nvml.GPU_FABRIC_STATE_COMPLETED:
			state.FabricPending = true
		case nvml.Return(fabric.Status) != nvml.ERROR_NOT_SUPPORTED:
			// A node without NVSwitches completes with the status "not supported", which is no error.
			state.FabricError = int(fabric.Status)
		}
	}
	if driverHas("nvmlDeviceGetCurrentClocksEventReasons") {
		state.ClockReasons, _ = device.GetCurrentClocksEventReasons()
	} else if driverHas("nvmlDeviceGetCurrentClocksThrottleReasons") {
		state.ClockReasons, _ = device.GetCurrentClocksThrottleReasons()
	}
	return state
}

// readField returns an integer field, or 0 with the reason why there is none.
func readField(device nvml.Device, id, scope uint32) (uint32, nvml.Return) {
	if !driverHas("nvmlDeviceGetFieldValues") {
		return 0, nvml.ERROR_NOT_SUPPORTED
	}
	fields := []nvml.FieldValue{{FieldId: id, ScopeId: scope}}
	result := device.GetFieldValues(fields)
	if result == nvml.SUCCESS {
		result = nvml.Return(fields[0].NvmlReturn)
	}
	if result != nvml.SUCCESS {
		return 0, result
	}
	return binary.NativeEndian.Uint32(fields[0].Value[:]), result
}

// readNVLinks returns the numbers of the NVLinks that are up, and of those that are down. A link in any other state, or
// in an unknown state, is in neither list.
func readNVLinks(device nvml.Device) (up, down []int) {
	if !driverHas("nvmlDeviceGetNvLinkState") {
		return nil, nil
	}
	for link := range nvml.NVLINK_MAX_LINKS {
		active, result := device.GetNvLinkState(link)
		if result != nvml.SUCCESS {
			continue
		}
		state := uint32(active)
		if state == nvml.NVLINK_STATE_INACTIVE {
			// Blackwell puts idle links to sleep, and only this field tells sleep from failure. An older
			// driver lacks the field, and its links never sleep.
			state, result = readField(device, nvml.FI_DEV_NVLINK_GET_STATE, uint32(link))
			if result != nvml.SUCCESS && result != nvml.ERROR_NOT_SUPPORTED && result != nvml.ERROR_INVALID_ARGUMENT {
				continue
			}
		}
		switch state {
		case nvml.NVLINK_STATE_ACTIVE, nvml.NVLINK_STATE_SLEEP:
			up = append(up, link)
		case nvml.NVLINK_STATE_INACTIVE:
			down = append(down, link)
		}
	}
	return up, down
}

// readMIGInstances returns the parts of a GPU in MIG mode, or nil.
func readMIGInstances(device nvml.Device) (instances []Instance) {
	if !driverHas("nvmlDeviceGetMigMode", "nvmlDeviceGetMaxMigDeviceCount", "nvmlDeviceGetMigDeviceHandleByIndex",
		"nvmlDeviceGetGpuInstanceId", "nvmlDeviceGetComputeInstanceId") {
		return nil
	}
	if mode, _, result := device.GetMigMode(); result != nvml.SUCCESS || mode != nvml.DEVICE_MIG_ENABLE {
		return nil
	}
	count, _ := device.GetMaxMigDeviceCount()
	for index := range count {
		part, result := device.GetMigDeviceHandleByIndex(index)
		if result != nvml.SUCCESS { // The indices have gaps.
			continue
		}
		uuid, _ := part.GetUUID()
		gpuInstance, _ := part.GetGpuInstanceId()
		computeInstance, _ := part.GetComputeInstanceId()
		path := fmt.Sprintf("%d/%d", gpuInstance, computeInstance)
		instances = append(instances, Instance{UUID: uuid, Path: path, Load: readLoad(part)})
	}
	return instances
}
