package gpu

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Instance is a part of a GPU in MIG mode.
type Instance struct {
	UUID string `json:"uuid"`
	// Path is "GI/CI", by which drivers before 470 name it.
	Path string `json:"path"`
	Load *Load  `json:"load,omitempty"`
}

// Visible returns the GPUs that CUDA_VISIBLE_DEVICES selects; set says whether it exists. As in CUDA,
// the list ends at the first entry that names nothing or is ambiguous. Indices are read in NVML's
// order; see Reordered.
func Visible(all []GPU, selection string, set bool) (visible []GPU) {
	if !set {
		return all
	}
	for entry := range strings.SplitSeq(selection, ",") {
		named := named(all, strings.TrimSpace(entry))
		if len(named) != 1 {
			break
		}
		if !slices.ContainsFunc(visible, func(g GPU) bool { return g.Index == named[0].Index }) {
			visible = append(visible, named[0])
		}
	}
	return visible
}

func named(all []GPU, entry string) (found []GPU) {
	index, err := strconv.Atoi(entry)
	for _, g := range all {
		if err == nil && index == g.Index || strings.HasPrefix(entry, "GPU-") && strings.HasPrefix(g.UUID, entry) {
			found = append(found, g)
		}
		for _, instance := range g.Instances {
			if strings.HasPrefix(entry, "MIG-") && strings.HasPrefix(instance.UUID, entry) || entry == fmt.Sprintf("MIG-%s/%s", g.UUID, instance.Path) {
				found = append(found, g.narrowed(instance.UUID))
			}
		}
	}
	return found
}

// narrowed leaves out the load of the other MIG instances, which belong to other jobs.
func (g GPU) narrowed(uuid string) GPU {
	if i := slices.IndexFunc(g.Instances, func(instance Instance) bool { return instance.UUID == uuid }); i >= 0 {
		load := *g.Instances[i].Load
		load.Watts, load.WattsLimit = g.Load.Watts, g.Load.WattsLimit // only the whole has them
		g.Instance, g.Load = uuid, &load
	}
	return g
}

// Reordered reports whether the indices in a selection may mean other GPUs to CUDA than to NVML. CUDA
// counts the fastest first, unless CUDA_DEVICE_ORDER says otherwise.
func Reordered(all []GPU, selection, order string) bool {
	indexed := slices.ContainsFunc(strings.Split(selection, ","), func(entry string) bool {
		_, err := strconv.ParseUint(strings.TrimSpace(entry), 10, 31)
		return err == nil
	})
	models := map[string]bool{}
	for _, g := range all {
		if g.Name != "" {
			models[g.Name] = true
		}
	}
	return indexed && order != "PCI_BUS_ID" && len(models) > 1
}

// Among returns the GPUs of all that CUDA has listed.
func Among(all, listed []GPU) []GPU {
	return slices.DeleteFunc(slices.Clone(all), func(g GPU) bool { return !slices.ContainsFunc(listed, g.same) })
}

func (g GPU) same(other GPU) bool {
	// A MIG instance has a UUID of its own, but the bus address of its GPU.
	return g.UUID != "" && g.UUID == other.UUID || g.Bus != "" && g.Bus == other.Bus
}
