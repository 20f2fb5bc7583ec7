package gpu

import (
	"encoding/binary"
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"stepwatch/probes"
)

// Inventory is NVML's view of the node.
type Inventory struct {
	GPUs []GPU
	// Problem says why there is no list.
	Problem *probes.Finding
}

var noFault = nvmlFinding(probes.Healthy, "ok", "the driver reports no fault")

func nvmlFinding(verdict probes.Verdict, reason, format string, args ...any) probes.Finding {
	return probes.Finding{Check: "nvml", Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// has must guard every call: one to a symbol that the driver lacks ends the process.
func has(symbols ...string) bool {
	for _, symbol := range symbols {
		if nvml.Extensions().LookupSymbol(symbol) != nil {
			return false
		}
	}
	return true
}

// Survey asks NVML about every GPU. It creates no CUDA context.
func Survey() Inventory {
	if problem := start(); problem != nil {
		return Inventory{Problem: problem}
	}
	return surveyAll()
}

// start must succeed before any other call, or that would end the process.
func start() (problem *probes.Finding) {
	switch result := nvml.Init(); {
	case result == nvml.ERROR_LIBRARY_NOT_FOUND, result == nvml.ERROR_DRIVER_NOT_LOADED:
		return new(nvmlFinding(probes.Unknown, NoDriver, "no NVIDIA driver"))
	case result != nvml.SUCCESS:
		return new(nvmlFinding(probes.Unknown, "nvml-failed", "cannot start NVML: error %d", int32(result)))
	case !has("nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID"):
		return new(nvmlFinding(probes.Unknown, "old-driver", "the driver's NVML lacks basic functions"))
	}
	return nil
}

func surveyAll() Inventory {
	count, result := nvml.DeviceGetCount()
	if result != nvml.SUCCESS {
		return Inventory{Problem: new(nvmlFinding(probes.Unknown, "nvml-failed", "cannot count the GPUs: NVML error %d", int32(result)))}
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
	if result == nvml.SUCCESS && has("nvmlDeviceGetMemoryInfo") {
		if _, answer := device.GetMemoryInfo(); answer == nvml.ERROR_GPU_IS_LOST {
			result = answer
		}
	}
	switch result {
	case nvml.SUCCESS:
	case nvml.ERROR_GPU_IS_LOST:
		g.Findings = append(g.Findings, Lost())
		return g
	default:
		g.Findings = append(g.Findings, nvmlFinding(probes.Unknown, "nvml-failed", "cannot reach the GPU: NVML error %d", int32(result)))
		return g
	}
	if has("nvmlDeviceGetName") {
		g.Name, _ = device.GetName()
	}
	if has("nvmlDeviceGetPciInfo_v3") {
		if pci, result := device.GetPciInfo(); result == nvml.SUCCESS {
			g.Bus = fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
		}
	}
	g.Load, g.Hardware, g.Instances = readLoad(device), readVitals(device), readInstances(device)
	g.Findings = []probes.Finding{noFault}
	g.AddFindings(g.Hardware.assess()...)
	return g
}

func readLoad(device nvml.Device) *Load {
	load := &Load{}
	if has("nvmlDeviceGetUtilizationRates") {
		rates, _ := device.GetUtilizationRates()
		load.Utilisation, load.MemoryUtilisation = int(rates.Gpu), int(rates.Memory)
	}
	if has("nvmlDeviceGetPowerUsage", "nvmlDeviceGetEnforcedPowerLimit") {
		milliwatts, _ := device.GetPowerUsage()
		limit, _ := device.GetEnforcedPowerLimit()
		load.Watts, load.WattsLimit = int(milliwatts/1000), int(limit/1000)
	}
	if has("nvmlDeviceGetMemoryInfo") {
		memory, _ := device.GetMemoryInfo()
		load.MemoryUsed = memory.Used
	}
	if has("nvmlDeviceGetComputeRunningProcesses_v3") || has("nvmlDeviceGetComputeRunningProcesses_v2") {
		processes, _ := device.GetComputeRunningProcesses()
		for _, process := range processes {
			load.PIDs = append(load.PIDs, int(process.Pid))
		}
	}
	return load
}

func readVitals(device nvml.Device) *HardwareState {
	v := &HardwareState{}
	v.Recovery, _ = readField(device, nvml.FI_DEV_GET_GPU_RECOVERY_ACTION, 0)
	if has("nvmlDeviceGetTotalEccErrors") {
		if count, result := device.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC); result == nvml.SUCCESS {
			v.UncorrectedECC = &count
		}
	}
	if has("nvmlDeviceGetRemappedRows") {
		if _, _, pending, failed, result := device.GetRemappedRows(); result == nvml.SUCCESS {
			v.RemapPending, v.RemapFailed = pending, failed
		}
	}
	v.LinksUp, v.LinksDown = readLinks(device)
	if has("nvmlDeviceGetGpuFabricInfo") {
		switch fabric, result := device.GetGpuFabricInfo(); {
		case result != nvml.SUCCESS, fabric.State == nvml.GPU_FABRIC_STATE_NOT_SUPPORTED:
		case fabric.State != nvml.GPU_FABRIC_STATE_COMPLETED:
			v.FabricPending = true
		case nvml.Return(fabric.Status) != nvml.ERROR_NOT_SUPPORTED: // which is how a node without switches completes
			v.FabricError = int(fabric.Status)
		}
	}
	if has("nvmlDeviceGetCurrentClocksEventReasons") {
		v.ClockReasons, _ = device.GetCurrentClocksEventReasons()
	} else if has("nvmlDeviceGetCurrentClocksThrottleReasons") {
		v.ClockReasons, _ = device.GetCurrentClocksThrottleReasons()
	}
	return v
}

// readField returns an integer field, or 0 with the reason why there is none.
func readField(device nvml.Device, id, scope uint32) (uint32, nvml.Return) {
	if !has("nvmlDeviceGetFieldValues") {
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

// readLinks sorts the NVLinks of a GPU. A link in any other state, or in an unknown one, is in neither list.
func readLinks(device nvml.Device) (up, down []int) {
	if !has("nvmlDeviceGetNvLinkState") {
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

func readInstances(device nvml.Device) (instances []Instance) {
	if !has("nvmlDeviceGetMigMode", "nvmlDeviceGetMaxMigDeviceCount", "nvmlDeviceGetMigDeviceHandleByIndex",
		"nvmlDeviceGetGpuInstanceId", "nvmlDeviceGetComputeInstanceId") {
		return nil
	}
	if mode, _, result := device.GetMigMode(); result != nvml.SUCCESS || mode != nvml.DEVICE_MIG_ENABLE {
		return nil
	}
	count, _ := device.GetMaxMigDeviceCount()
	for index := range count {
		if part, result := device.GetMigDeviceHandleByIndex(index); result == nvml.SUCCESS { // the indices have gaps
			uuid, _ := part.GetUUID()
			gpuInstance, _ := part.GetGpuInstanceId()
			computeInstance, _ := part.GetComputeInstanceId()
			instances = append(instances, Instance{UUID: uuid, Path: fmt.Sprintf("%d/%d", gpuInstance, computeInstance), Load: readLoad(part)})
		}
	}
	return instances
}
