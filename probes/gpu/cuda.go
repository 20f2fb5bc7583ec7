package gpu

// #cgo LDFLAGS: -ldl
// #include "cuda.h"
import "C"

import (
	_ "embed"
	"fmt"
	"strings"
	"unsafe"

	"stepwatch/probes"
)

// This file wraps the functions of cuda.h. Each wrapper returns nil, or a finding that describes the driver's error.

//go:embed probe.ptx
var kernelPTX string

type cudaError struct {
	verdict probes.Verdict
	reason  string
	detail  string
}

// cudaErrors interprets the driver's error codes. Any other code gets the verdict Unknown.
var cudaErrors = map[int]cudaError{
	C.SW_NO_LIBRARY: {probes.Unknown, NoDriver, "no CUDA driver"},
	C.SW_NO_SYMBOL:  {probes.Unknown, "old-driver", "the driver lacks this function"},

	2:   {probes.Unknown, "memory-full", "the GPU's memory is full"},
	34:  {probes.Unknown, NoDriver, "only the toolkit's stub of the driver is installed"},
	46:  {probes.Unknown, "exclusive-mode", "the GPU is busy or in exclusive mode"},
	100: {probes.Unknown, "no-gpu", "no GPU is visible"},
	221: {probes.Unknown, "no-jit", "the driver's PTX compiler is missing"},
	222: {probes.Unknown, "no-jit", "the driver cannot compile this PTX"},
	223: {probes.Unknown, "no-jit", "compiling PTX is switched off"},
	805: {probes.Unknown, "mps", "cannot reach the MPS server"},
	214: {probes.Unhealthy, "ecc", "an uncorrectable ECC error"},
	220: {probes.Unhealthy, "nvlink", "an uncorrectable NVLink error"},
	802: {probes.Unhealthy, "fabric", "the system is not ready; is the fabric manager running?"},
	// A container image or LD_LIBRARY_PATH can bring its own libcuda, which then fails on every node.
	803: {probes.Unknown, "driver-mismatch",
		"libcuda does not match the kernel's driver; does the container image or LD_LIBRARY_PATH bring its own?"},
	804: {probes.Unknown, "driver-mismatch",
		"this GPU cannot use the forward-compatible libcuda of a cuda-compat package"},
}

// failureOf describes the error in a result, or returns nil if the call has succeeded.
func failureOf(result C.sw_result) *probes.Finding {
	if result.code == 0 {
		return nil
	}
	meaning, known := cudaErrors[int(result.code)]
	if !known {
		meaning = cudaError{probes.Unknown, "cuda-failed", "the probe failed"}
	}
	call := C.GoString(result.call)
	return cudaFinding(meaning.verdict, meaning.reason, "%s (%s gave %d)", meaning.detail, call, result.code)
}

// startCUDA loads the driver, and lists the GPUs that CUDA can see, by ordinal. It creates no context.
func startCUDA() (gpus []GPU, failure *probes.Finding) {
	var count C.int
	if failure := failureOf(C.sw_start(&count)); failure != nil {
		return nil, failure
	}
	gpus = make([]GPU, count)
	for ordinal := range gpus {
		var device C.sw_device
		if failure := failureOf(C.sw_describe(C.int(ordinal), &device)); failure != nil {
			return nil, failure
		}
		id := *(*[16]byte)(unsafe.Pointer(&device.uuid))
		gpus[ordinal] = GPU{
			UUID:  fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
			Index: unknownIndex,
			Name:  C.GoString(&device.name[0]),
			Bus:   strings.ToLower(C.GoString(&device.bus[0])),
		}
	}
	return gpus, nil
}

// cudaContext is the probe's context and memory on one GPU. launchKernel must be its first call. Every slice that its
// methods are given must have the same length.
type cudaContext struct{ state C.sw_gpu }

// launchKernel creates the context, copies words to the GPU, and starts the kernel on them. It does not wait.
func (c *cudaContext) launchKernel(ordinal int, words []uint32) *probes.Finding {
	source := append([]byte(kernelPTX), 0)
	ptx := (*C.char)(unsafe.Pointer(&source[0]))
	return failureOf(C.sw_launch(C.int(ordinal), &c.state, ptx, (*C.uint32_t)(&words[0]), C.size_t(len(words))))
}

// collectResult waits for the kernel, and copies the kernel's result into words.
func (c *cudaContext) collectResult(words []uint32) *probes.Finding {
	return failureOf(C.sw_collect(&c.state, (*C.uint32_t)(&words[0])))
}

// connectTo opens the direct path to another GPU, and reports whether there is such a path.
func (c *cudaContext) connectTo(other *cudaContext) (direct bool, failure *probes.Finding) {
	var canAccess C.int
	failure = failureOf(C.sw_connect(&c.state, &other.state, &canAccess))
	return canAccess != 0, failure
}

// sendResultTo copies the kernel's result to a connected GPU, and waits for the copy.
func (c *cudaContext) sendResultTo(other *cudaContext) *probes.Finding {
	return failureOf(C.sw_send(&c.state, &other.state))
}

// fetchReceived copies what another GPU has sent into words.
func (c *cudaContext) fetchReceived(words []uint32) *probes.Finding {
	return failureOf(C.sw_fetch(&c.state, (*C.uint32_t)(&words[0])))
}
