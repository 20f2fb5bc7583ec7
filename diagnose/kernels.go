package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	"stepwatch/internal/lazy"
)

// communicationKernel matches the kernels that wait for other GPUs.
var communicationKernel = lazy.Compile(`(?i)^(?:nccl|rccl|msccl)|nvshmem|deep_ep|userbuffers|symm_mem|` +
	`cross_device_reduce|all_?(?:reduce|gather|to_?all)|reduce_?scatter`)

// WithKernels revises the diagnosis of a stall by the kernels that the ranks were running when they were killed.
//
// The host runs ahead of its GPU. So a rank whose kernel hangs still issues the next collective, and then looks just
// like the ranks that wait for it. Only the GPUs differ: those of the victims have reached the collective's kernel.
func (d Diagnosis) WithKernels(all []RankKernels) (revised Diagnosis, changed bool) {
	stuck := filter(all, func(kernels RankKernels) bool {
		return len(kernels.Names) > 0 && !slices.ContainsFunc(kernels.Names, communicationKernel.Matches)
	})
	// If the culprits are known to hang on their GPUs, and their kernels were found, the other ranks' kernels do not
	// matter.
	isCulprit := setOf(d.Culprits)
	ofCulprits := filter(stuck, func(kernels RankKernels) bool { return isCulprit[kernels.Rank] })
	if d.Cause == DeviceHang && len(ofCulprits) > 0 {
		stuck = ofCulprits
	}
	if len(stuck) == 0 || !d.Cause.MayHangOnGPU() || d.Proof != "" {
		return d, false
	}
	slices.SortStableFunc(stuck, func(a, b RankKernels) int { return cmp.Compare(a.Rank, b.Rank) })
	var culprits []int
	for _, kernels := range stuck {
		culprits = append(culprits, kernels.Rank)
	}

	revised = Diagnosis{Cause: DeviceHang, Culprits: culprits, Kernel: stuck[0].Names[0], Groups: d.Groups}
	revised.Summary = fmt.Sprintf("the kernel %s does not end on the GPU of %s", revised.Kernel, FormatRanks(culprits))
	if location := d.LocationOf(culprits[0]); location != "" {
		revised.Summary += fmt.Sprintf("; rank %d waits in %s", culprits[0], location)
	}
	if d.Cause != DeviceHang {
		revised.Notes = []string{d.asSymptomNote()}
	}
	placement := Placement{Rank: culprits[0]}
	if i := slices.IndexFunc(d.Placements, func(p Placement) bool { return p.Rank == culprits[0] }); i >= 0 {
		placement = d.Placements[i]
	}
	revised.Node = placement.Host
	if len(culprits) == 1 {
		revised.Device = deviceOrRank(placement.Device, placement.Rank)
	}
	return revised, true
}
