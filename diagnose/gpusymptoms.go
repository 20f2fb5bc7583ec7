package diagnose

import (
	"slices"

	"stepwatch/internal/lazy"
	"stepwatch/probes"
)

var (
	// gpuCopyError matches what NCCL and CUDA print when a copy between GPUs hangs or fails.
	gpuCopyError = lazy.Compile(`Watchdog caught collective operation timeout|NCCL error|nccl\w+Error|` +
		`illegal memory access|unspecified launch failure`)
	gpuMemoryError = lazy.Compile(`out of memory`)
)

// SymptomsOf tells the check of a node how an attempt has failed. stepped means that the attempt has made a
// step. errorLines are the job's last lines that speak of a failure.
//
// Broken copies between GPUs hang, or make NCCL or CUDA fail. A job that has made a step has shown that its
// copies worked, so after a step only a hang casts doubt on the copies.
func SymptomsOf(cause Cause, stepped bool, errorLines []ErrorLine) probes.Symptoms {
	printed := func(pattern lazy.Pattern) bool {
		return slices.ContainsFunc(errorLines, func(line ErrorLine) bool { return pattern.Matches(line.Text) })
	}
	switch {
	case cause == CollectiveHang, cause == DeviceHang, cause == GPUFault:
		return probes.Symptoms{HungOnGPU: true, SuspectCopies: true}
	case stepped, cause == OOM, printed(gpuMemoryError):
		return probes.Symptoms{}
	case cause == Crash, cause == RankDied:
		return probes.Symptoms{SuspectCopies: printed(gpuCopyError)}
	case cause == Dataloader, cause == Storage, cause == InputWait, cause == OutputBlocked:
		return probes.Symptoms{}
	}
	return probes.Symptoms{SuspectCopies: true}
}
