package gpu

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Visible returns the GPUs that a value of CUDA_VISIBLE_DEVICES selects. isSet says whether the variable exists at all.
// As in CUDA, the list ends at the first entry that names no GPU, or several. Indices are read in NVML's order, which
// can differ from CUDA's on a node with mixed models.
func Visible(all []GPU, visibleDevices string, isSet bool) []GPU {
	if !isSet {
		return all
	}
	var visible []GPU
	for entry := range strings.SplitSeq(visibleDevices, ",") {
		matches := namedBy(all, strings.TrimSpace(entry))
		if len(matches) != 1 {
			break
		}
		if !slices.ContainsFunc(visible, func(device GPU) bool { return device.Index == matches[0].Index }) {
			visible = append(visible, matches[0])
		}
	}
	return visible
}

// namedBy returns the GPUs and MIG instances that one entry of CUDA_VISIBLE_DEVICES can mean.
func namedBy(all []GPU, entry string) []GPU {
	index, err := strconv.Atoi(entry)
	isIndex := err == nil
	abbreviates := func(kind, uuid string) bool {
		return strings.HasPrefix(entry, kind) && strings.HasPrefix(uuid, entry)
	}
	var matches []GPU
	for _, device := range all {
		if isIndex && index == device.Index || abbreviates("GPU-", device.UUID) {
			matches = append(matches, device)
		}
		for _, instance := range device.Instances {
			if abbreviates("MIG-", instance.UUID) || entry == fmt.Sprintf("MIG-%s/%s", device.UUID, instance.Path) {
				matches = append(matches, device.narrowedTo(instance.UUID))
			}
		}
	}
	return matches
}

// OrderMayDiffer reports whether the indices in CUDA_VISIBLE_DEVICES may mean other GPUs to CUDA than to NVML. CUDA
// counts the fastest model first, unless deviceOrder, the value of CUDA_DEVICE_ORDER, says otherwise.
func OrderMayDiffer(all []GPU, visibleDevices, deviceOrder string) bool {
	hasIndex := slices.ContainsFunc(strings.Split(visibleDevices, ","), func(entry string) bool {
		_, err := strconv.ParseUint(strings.TrimSpace(entry), 10, 31)
		return err == nil
	})
	models := map[string]bool{}
	for _, device := range all {
		if device.Name != "" {
			models[device.Name] = true
		}
	}
	return hasIndex && deviceOrder != "PCI_BUS_ID" && len(models) > 1
}

// ListedByBoth returns those of NVML's GPUs that CUDA has listed too.
func ListedByBoth(fromNVML, fromCUDA []GPU) []GPU {
	return slices.DeleteFunc(slices.Clone(fromNVML), func(device GPU) bool {
		return !slices.ContainsFunc(fromCUDA, device.isSameDevice)
	})
}
