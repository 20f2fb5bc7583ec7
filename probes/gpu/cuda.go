package gpu

// #cgo LDFLAGS: -ldl
// #include "cuda.h"
import "C"

import (
	_ "embed"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"stepwatch/probes"
)

//go:embed probe.ptx
var kernel string

// probeWords is enough to reach every multiprocessor of the largest GPU several times.
const probeWords = 1 << 20

// Trial is one piece of news from Exercise.
type Trial struct {
	// Listed is set in the first, together with the GPUs that CUDA can see.
	Listed bool
	GPUs   []GPU
	// Finding is about the GPU with the given ordinal, or before Listed about the driver.
	Ordinal int
	Finding *probes.Finding
	// Provisional marks a finding that stands only if the time runs out before the next.
	Provisional bool
}

// Plan says what Exercise is to do.
type Plan struct {
	// Known is NVML's view. The GPUs that it shows in use are left out: a context takes half a gigabyte,
	// which could push another job out of memory.
	Known []GPU
	// ListOnly creates no context at all.
	ListOnly bool
	// CopyPaths are the paths over which copies between GPUs may be tried.
	CopyPaths []Path
}

// trialGPU is a GPU that has run the kernel. words is the result, which is still in its memory.
type trialGPU struct {
	ordinal int
	index   int // in NVML, or -1
	name    string
	state   C.sw_gpu
	words   []uint32
}

type cudaError struct {
	verdict        probes.Verdict
	reason, detail string
}

// cudaErrors interprets the driver's error codes. Any other is unknown.
var cudaErrors = map[int]cudaError{
	C.SW_NO_LIBRARY: {probes.Unknown, NoDriver, "no CUDA driver"},
	C.SW_NO_SYMBOL:  {probes.Unknown, "old-driver", "the driver lacks this function"},
	2:               {probes.Unknown, "memory-full", "the GPU's memory is full"},
	34:              {probes.Unknown, NoDriver, "only the toolkit's stub of the driver is installed"},
	46:              {probes.Unknown, "exclusive-mode", "the GPU is busy or in exclusive mode"},
	100:             {probes.Unknown, "no-gpu", "no GPU is visible"},
	221:             {probes.Unknown, "no-jit", "the driver's PTX compiler is missing"},
	222:             {probes.Unknown, "no-jit", "the driver cannot compile this PTX"},
	223:             {probes.Unknown, "no-jit", "compiling PTX is switched off"},
	805:             {probes.Unknown, "mps", "cannot reach the MPS server"},
	214:             {probes.Unhealthy, "ecc", "an uncorrectable ECC error"},
	220:             {probes.Unhealthy, "nvlink", "an uncorrectable NVLink error"},
	802:             {probes.Unhealthy, "fabric", "the system is not ready; is the fabric manager running?"},
	// A container image or LD_LIBRARY_PATH can bring its own libcuda, which then fails on every node.
	803: {probes.Unknown, "driver-mismatch", "libcuda does not match the kernel's driver; does the container image or LD_LIBRARY_PATH bring its own?"},
	804: {probes.Unknown, "driver-mismatch", "this GPU cannot use the forward-compatible libcuda of a cuda-compat package"},
}

func cudaFinding(verdict probes.Verdict, reason, format string, args ...any) *probes.Finding {
	return &probes.Finding{Check: "cuda", Verdict: verdict, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func failure(result C.sw_result) *probes.Finding {
	known, ok := cudaErrors[int(result.code)]
	if !ok {
		known = cudaError{probes.Unknown, "cuda-failed", "the probe failed"}
	}
	return cudaFinding(known.verdict, known.reason, "%s (%s gave %d)", known.detail, C.GoString(result.call), result.code)
}

// Exercise runs the kernel on all visible GPUs at once, and reports as it goes, so that what it has
// found survives a hang. report must be safe for concurrent use.
func Exercise(plan Plan, report func(Trial)) {
	var count C.int
	if result := C.sw_start(&count); result.code != 0 {
		report(Trial{Finding: failure(result)})
		return
	}
	gpus := make([]GPU, count)
	for ordinal := range gpus {
		var device C.sw_device
		if result := C.sw_describe(C.int(ordinal), &device); result.code != 0 {
			report(Trial{Finding: failure(result)})
			return
		}
		id := *(*[16]byte)(unsafe.Pointer(&device.uuid))
		gpus[ordinal] = GPU{
			UUID:  fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
			Index: -1, Name: C.GoString(&device.name[0]), Bus: strings.ToLower(C.GoString(&device.bus[0])),
		}
	}
	if report(Trial{Listed: true, GPUs: gpus}); plan.ListOnly {
		return
	}

	passed := make([]*trialGPU, count)
	var running sync.WaitGroup
	for ordinal, g := range gpus {
		running.Go(func() {
			trial := &trialGPU{ordinal: ordinal, index: -1, name: g.UUID}
			if i := slices.IndexFunc(plan.Known, g.same); i >= 0 {
				g = plan.Known[i]
				trial.index = g.Index
				trial.name = fmt.Sprint("GPU ", g.Index)
			}
			finding := cudaFinding(probes.Unknown, "in-use", "not probed, since another job is using it")
			if !g.Load.InUse() {
				finding = trial.runKernel(report)
			}
			if finding.Verdict == probes.Healthy {
				passed[ordinal] = trial
			}
			report(Trial{Ordinal: ordinal, Finding: finding})
		})
	}
	running.Wait()
	passed = slices.DeleteFunc(passed, func(t *trialGPU) bool { return t == nil })
	copyAround(passed, plan.CopyPaths, report)
}

func (t *trialGPU) runKernel(report func(Trial)) *probes.Finding {
	input := func(i int) uint32 { return uint32(i)*2654435761 + uint32(12345+t.ordinal) }
	t.words = make([]uint32, probeWords)
	for i := range t.words {
		t.words[i] = input(i)
	}
	source := append([]byte(kernel), 0)
	result := C.sw_launch(C.int(t.ordinal), &t.state, (*C.char)(unsafe.Pointer(&source[0])), (*C.uint32_t)(&t.words[0]), probeWords)
	if result.code != 0 {
		return failure(result)
	}
	stuck := cudaFinding(probes.Unhealthy, "timeout", "the test kernel did not finish in time on an idle GPU")
	reportIfStuck(
		func() { result = C.sw_collect(&t.state, (*C.uint32_t)(&t.words[0])) },
		func() { report(Trial{Ordinal: t.ordinal, Finding: stuck, Provisional: true}) },
	)
	if result.code != 0 {
		return failure(result)
	}
	wrong := 0
	for i, got := range t.words {
		if in := input(i); got != (in*1664525+uint32(i))^(in&4095*3+1) {
			wrong++
		}
	}
	if wrong > 0 {
		return cudaFinding(probes.Unhealthy, "wrong-result", "the test kernel got %d of %d values wrong", wrong, probeWords)
	}
	return cudaFinding(probes.Healthy, "ok", "the test kernel and both copies gave the right result")
}
