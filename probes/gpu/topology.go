package gpu

import "github.com/NVIDIA/go-nvml/pkg/nvml"

// PathType says how two GPUs are connected. The types are NCCL's, from the nearest to the farthest.
type PathType int

// The path types, under the names that NCCL_P2P_LEVEL takes.
const (
	PathLOC PathType = iota // the same GPU
	PathNVL                 // NVLink
	PathPIX                 // one PCIe switch
	PathPXB                 // several PCIe switches
	PathPHB                 // a CPU's host bridge
	PathSYS                 // the interconnect between NUMA nodes
)

// Path is the connection between two GPUs.
type Path struct {
	// Low and High are the indices of the two GPUs in NVML. Low is less than High.
	Low, High int
	Type      PathType
}

// Connects reports whether the path lies between the GPUs with these indices, in either order.
func (p Path) Connects(first, second int) bool {
	return p.Low == min(first, second) && p.High == max(first, second)
}

// pciePaths translates the nearest common ancestor of two GPUs in the PCIe tree.
var pciePaths = map[nvml.GpuTopologyLevel]PathType{
	nvml.TOPOLOGY_INTERNAL:   PathPIX,
	nvml.TOPOLOGY_SINGLE:     PathPIX,
	nvml.TOPOLOGY_MULTIPLE:   PathPXB,
	nvml.TOPOLOGY_HOSTBRIDGE: PathPHB,
	nvml.TOPOLOGY_NODE:       PathPHB,
	nvml.TOPOLOGY_SYSTEM:     PathSYS,
}

// Topology returns the path between each pair of GPUs, as "nvidia-smi topo -m" shows it. A pair about which
// NVML says nothing is left out.
func Topology() (paths []Path) {
	if startNVML() != nil {
		return nil
	}
	count, _ := nvml.DeviceGetCount()
	for high := range count {
		for low := range high {
			if pathType, known := pathBetween(low, high); known {
				paths = append(paths, Path{Low: low, High: high, Type: pathType})
			}
		}
	}
	return paths
}

func pathBetween(low, high int) (pathType PathType, known bool) {
	first, firstResult := nvml.DeviceGetHandleByIndex(low)
	second, secondResult := nvml.DeviceGetHandleByIndex(high)
	if firstResult != nvml.SUCCESS || secondResult != nvml.SUCCESS {
		return 0, false
	}
	if driverHas("nvmlDeviceGetP2PStatus") {
		status, result := first.GetP2PStatus(second, nvml.P2P_CAPS_INDEX_NVLINK)
		if result == nvml.SUCCESS && status == nvml.P2P_STATUS_OK {
			return PathNVL, true
		}
	}
	if driverHas("nvmlDeviceGetTopologyCommonAncestor") {
		level, result := first.GetTopologyCommonAncestor(second)
		if result == nvml.SUCCESS {
			pathType, known = pciePaths[level]
			return pathType, known
		}
	}
	// Where NVML has no topology to give, assume NVLink if both GPUs have an NVLink that is up.
	firstUp, _ := readNVLinks(first)
	secondUp, _ := readNVLinks(second)
	return PathNVL, len(firstUp) > 0 && len(secondUp) > 0
}
