package gpu

import (
	"slices"

	"stepwatch/probes"
)

// CompareWith returns a GPU of an earlier survey as this inventory shows it, with findings for what has got worse. Old
// errors, and links that were never up, say nothing about a job.
func (inventory Inventory) CompareWith(before GPU) GPU {
	current, listed := inventory.find(before)
	if listed && current.Hardware != nil && before.Hardware != nil {
		current = current.narrowedTo(before.Instance)
		current.addNewFaults(before.Hardware)
		return current
	}

	// One of the two surveys has no hardware state, so there is nothing to compare.
	device := GPU{UUID: before.UUID, Index: before.Index, Name: before.Name, Bus: before.Bus, Instance: before.Instance}
	switch {
	case listed:
		device.Findings = slices.Clone(current.Findings)
		device.Load = current.Load
	case inventory.Problem != nil:
		device.Findings = []probes.Finding{*inventory.Problem}
	case len(inventory.GPUs) == 0 || before.UUID == "":
		device.Findings = []probes.Finding{nvmlFinding(probes.Unknown, "no-gpu",
			"NVML does not list the GPU; has the container lost its access to the devices?")}
	default:
		device.Findings = []probes.Finding{LostFinding()}
	}
	return device
}

// find looks a GPU up by its UUID or address. A GPU that does not answer, in either survey, has neither of those, and
// is looked up by its index.
func (inventory Inventory) find(wanted GPU) (device GPU, listed bool) {
	i := slices.IndexFunc(inventory.GPUs, wanted.isSameDevice)
	if i < 0 {
		i = slices.IndexFunc(inventory.GPUs, func(other GPU) bool {
			return (other.UUID == "" || wanted.UUID == "") && other.Index == wanted.Index
		})
	}
	if i < 0 {
		return GPU{}, false
	}
	return inventory.GPUs[i], true
}

// addNewFaults adds findings for the ECC errors that have occurred, and the NVLinks that have gone down, since before.
func (g *GPU) addNewFaults(before *HardwareState) {
	now := g.Hardware
	if now.UncorrectedECC != nil && before.UncorrectedECC != nil && *now.UncorrectedECC > *before.UncorrectedECC {
		count := *now.UncorrectedECC - *before.UncorrectedECC
		finding := nvmlFinding(probes.Unhealthy, "ecc", "%d uncorrected ECC errors since the launch", count)
		if len(g.Instances) > 0 {
			finding = perhapsAnotherInstance(finding)
		}
		g.AddFindings(finding)
	}
	var goneDown []int
	for _, link := range before.LinksUp {
		if slices.Contains(now.LinksDown, link) {
			goneDown = append(goneDown, link)
		}
	}
	if len(goneDown) > 0 {
		g.AddFindings(nvmlFinding(probes.Unhealthy, "nvlink",
			"NVLink %d has gone down since the launch (%d in all)", goneDown[0], len(goneDown)))
	}
}
