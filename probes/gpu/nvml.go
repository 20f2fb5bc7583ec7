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

// NoDriver is the reason given on a node without NVIDIA's driver, which is no fault.
const NoDriver = "no-driver"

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
	unknown := func(reason, format string, args ...any) Inventory {
		return Inventory{Problem: new(nvmlFinding(probes.Unknown, reason, format, args...))}
	}
	switch result := nvml.Init(); result {
	case nvml.SUCCESS:
	case nvml.ERROR_LIBRARY_NOT_FOUND, nvml.ERROR_DRIVER_NOT_LOADED:
		return unknown(NoDriver, "no NVIDIA driver")
	default:
		return unknown("nvml-failed", "cannot start NVML: error %d", int32(result))
	}
	if !has("nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID") {
		return unknown("old-driver", "the driver's NVML lacks basic functions")
	}
	count, result := nvml.DeviceGetCount()
	if result != nvml.SUCCESS {
		return unknown("nvml-failed", "cannot count the GPUs: NVML error %d", int32(result))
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
	switch result {
	case nvml.SUCCESS:
	case nvml.ERROR_GPU_IS_LOST:
		g.Findings = append(g.Findings, nvmlFinding(probes.Unhealthy, "gpu-lost", "the GPU has fallen off the bus"))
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
	g.Load = readLoad(device)
	g.Findings = append(g.Findings, readHealth(device))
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

// recoveryActions are the values of NVML's recovery field that leave a GPU unfit for a new job.
var recoveryActions = map[nvml.DeviceGpuRecoveryAction]string{
	nvml.GPU_RECOVERY_ACTION_GPU_RESET:       "a reset of the GPU",
	nvml.GPU_RECOVERY_ACTION_NODE_REBOOT:     "a reboot of the node",
	nvml.GPU_RECOVERY_ACTION_DRAIN_AND_RESET: "draining and resetting the GPU",
}

func readHealth(device nvml.Device) probes.Finding {
	if has("nvmlDeviceGetFieldValues") {
		fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
		if device.GetFieldValues(fields) == nvml.SUCCESS && nvml.Return(fields[0].NvmlReturn) == nvml.SUCCESS {
			action := nvml.DeviceGpuRecoveryAction(binary.NativeEndian.Uint32(fields[0].Value[:]))
			if remedy, bad := recoveryActions[action]; bad {
				return nvmlFinding(probes.Unhealthy, "needs-recovery", "the driver asks for %s", remedy)
			}
		}
	}
	return nvmlFinding(probes.Healthy, "ok", "the driver reports no fault")
}
