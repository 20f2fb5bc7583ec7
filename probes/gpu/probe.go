package gpu

import (
	"fmt"
	"slices"
	"sync"

	"stepwatch/probes"
)

const (
	// probeWords is the number of values that the kernel computes. It is enough to reach every multiprocessor of the
	// largest GPU several times.
	probeWords = 1 << 20
	probeBytes = 4 * probeWords
)

// ProbePlan says what the CUDA probe is to do.
type ProbePlan struct {
	// Known is NVML's view of the GPUs. Those that NVML shows in use are left out, because a context takes half a
	// gigabyte, which could push another job out of memory.
	Known []GPU
	// ListOnly ends the probe once it has listed the GPUs, before it creates any context.
	ListOnly bool
	// CopyPaths are the paths over which copies between GPUs may be tried.
	CopyPaths []Path
}

// ProbeUpdate is one message from the CUDA probe. The first lists the GPUs, or has the finding with which CUDA has
// failed to start. Each later message has a finding about one GPU.
type ProbeUpdate struct {
	// Listed marks the message that has GPUs.
	Listed bool
	// GPUs are the GPUs that CUDA can see, by ordinal.
	GPUs []GPU
	// Ordinal is CUDA's number for the GPU that Finding is about.
	Ordinal int
	Finding *probes.Finding
	// Provisional marks a finding that stands only if the time runs out before the GPU's next finding.
	Provisional bool
}

// probedGPU is a GPU during the probe.
type probedGPU struct {
	// ordinal is the GPU's number in CUDA.
	ordinal int
	// index is the GPU's number in NVML, or unknownIndex.
	index int
	// name is how messages refer to the GPU.
	name string
	// inUse means that NVML shows another job on the GPU.
	inUse   bool
	context cudaContext
	// result is the host's copy of the kernel's result. The result also stays in the GPU's memory.
	result []uint32
}

// RunProbe runs the CUDA probe: the test kernel on all visible GPUs at once, and then the copies between them. It
// reports as it goes, so that what it has found survives a hang. report must be safe for concurrent use.
func RunProbe(plan ProbePlan, report func(ProbeUpdate)) {
	listed, failure := startCUDA()
	if failure != nil {
		report(ProbeUpdate{Finding: failure})
		return
	}
	report(ProbeUpdate{Listed: true, GPUs: listed})
	if plan.ListOnly {
		return
	}

	passed := make([]*probedGPU, len(listed))
	var running sync.WaitGroup
	for ordinal, device := range listed {
		running.Go(func() {
			probed := newProbedGPU(ordinal, device, plan.Known)
			finding := probed.runKernel(report)
			if finding.Verdict == probes.Healthy {
				passed[ordinal] = probed
			}
			report(ProbeUpdate{Ordinal: ordinal, Finding: finding})
		})
	}
	running.Wait()
	passed = slices.DeleteFunc(passed, func(probed *probedGPU) bool { return probed == nil })
	copyAroundRing(passed, plan.CopyPaths, report)
}

// newProbedGPU matches a GPU that CUDA has listed with the GPUs that NVML knows.
func newProbedGPU(ordinal int, listed GPU, known []GPU) *probedGPU {
	i := slices.IndexFunc(known, listed.isSameDevice)
	if i < 0 {
		return &probedGPU{ordinal: ordinal, index: unknownIndex, name: listed.UUID}
	}
	index := known[i].Index
	return &probedGPU{ordinal: ordinal, index: index, name: fmt.Sprint("GPU ", index), inUse: known[i].Load.InUse()}
}

// runKernel runs the test kernel on an idle GPU, and checks every value of the result.
func (p *probedGPU) runKernel(report func(ProbeUpdate)) *probes.Finding {
	if p.inUse {
		return cudaFinding(probes.Unknown, "in-use", "not probed, since another job is using it")
	}
	words := make([]uint32, probeWords)
	for i := range words {
		words[i] = kernelInput(p.ordinal, i)
	}
	failure := p.context.launchKernel(p.ordinal, words)
	if failure != nil {
		return failure
	}
	stuck := cudaFinding(probes.Unhealthy, "timeout", "the test kernel did not finish in time on an idle GPU")
	reportIfStuck(
		func() { failure = p.context.collectResult(words) },
		func() { report(ProbeUpdate{Ordinal: p.ordinal, Finding: stuck, Provisional: true}) },
	)
	if failure != nil {
		return failure
	}
	p.result = words
	wrong := 0
	for i, got := range p.result {
		if got != kernelOutput(kernelInput(p.ordinal, i), i) {
			wrong++
		}
	}
	if wrong > 0 {
		return cudaFinding(probes.Unhealthy, "wrong-result",
			"the test kernel got %d of %d values wrong", wrong, probeWords)
	}
	return cudaFinding(probes.Healthy, "ok", "the test kernel and both copies gave the right result")
}

// kernelInput returns word i of the kernel's input. Each GPU gets other values.
func kernelInput(ordinal, i int) uint32 { return uint32(i)*2654435761 + uint32(12345+ordinal) }

// kernelOutput computes on the host what probe.ptx computes for word i.
func kernelOutput(input uint32, i int) uint32 {
	return (input*1664525 + uint32(i)) ^ ((input&4095)*3 + 1)
}
