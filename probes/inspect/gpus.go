package inspect

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/probes/gpu"
)

const (
	// libraryPathTimeout bounds the search of LD_LIBRARY_PATH, whose folders may be on a stalled file system.
	libraryPathTimeout = 2 * time.Second

	// SelectionVariable is the variable that selects a job's GPUs.
	SelectionVariable = "CUDA_VISIBLE_DEVICES"
)

// MayHaveDriver is false on a node that certainly has no NVIDIA driver. No child is started to ask NVML there.
func MayHaveDriver() bool {
	exists := func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	}
	if exists("/dev/nvidiactl") || procfs.HasNVIDIADriver() || exists("/dev/dxg") { // WSL has /dev/dxg.
		return true
	}
	return guard.WithTimeout(libraryPathTimeout, false, func() bool {
		return slices.ContainsFunc(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), func(dir string) bool {
			return exists(filepath.Join(dir, "libnvidia-ml.so.1"))
		})
	})
}

// nvmlRequest asks the child for the Topology, or else for a Survey.
type nvmlRequest struct{ Topology bool }

// Survey asks NVML about the node's GPUs.
func Survey(ctx context.Context) gpu.Inventory {
	replies, err := callChild[gpu.Inventory](ctx, proc.Helper{Name: surveyRole}, nvmlRequest{})
	if len(replies) > 0 {
		return replies[0]
	}
	return gpu.FailedSurvey(err)
}

// Topology asks NVML how the node's GPUs are connected. The result is empty if NVML does not say.
func Topology(ctx context.Context) []gpu.Path {
	replies, _ := callChild[[]gpu.Path](ctx, proc.Helper{Name: surveyRole}, nvmlRequest{Topology: true})
	return slices.Concat(replies...)
}

// surveyMain is the child's half of Survey and of Topology.
func surveyMain() error {
	request, err := readRequest[nvmlRequest]()
	if err != nil {
		return err
	}
	if request.Topology {
		return writeReply(gpu.Topology())
	}
	return writeReply(gpu.Survey())
}

// Watch runs gpu.Watch in a child, and calls use for each of its updates, until ctx or the child ends.
func Watch(ctx context.Context, use func(gpu.WatchUpdate)) error {
	replies, childOutput := io.Pipe()
	go func() {
		var err error
		guard.Run("watching the GPUs", func() { _, err = proc.Helper{Name: watchRole, Stdout: childOutput}.Run(ctx) })
		childOutput.CloseWithError(err)
	}()
	lines := bufio.NewReader(replies)
	for {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return err
		}
		if update, ok := parseReply[gpu.WatchUpdate](line); ok {
			use(update)
		}
	}
}

// watchMain is the child's half of Watch.
func watchMain() error {
	proc.DropAllMappedPages() // This child lives as long as the job, and NVML alone takes 20 MiB.
	var afterFirstUpdate sync.Once
	gpu.Watch(func(update gpu.WatchUpdate) {
		_ = writeReply(update)
		afterFirstUpdate.Do(proc.DropAllMappedPages)
	})
	return errors.New("there is nothing to watch")
}

// SelectedGPUs returns the GPUs of an inventory that our CUDA_VISIBLE_DEVICES names. If CUDA may number the GPUs in
// another order than NVML, a child asks CUDA.
func SelectedGPUs(ctx context.Context, inventory gpu.Inventory) []gpu.GPU {
	selection, isSet := os.LookupEnv(SelectionVariable)
	if !gpu.OrderMayDiffer(inventory.GPUs, selection, os.Getenv("CUDA_DEVICE_ORDER")) {
		return gpu.Visible(inventory.GPUs, selection, isSet)
	}
	if updates, _ := RunCUDAProbe(ctx, gpu.ProbePlan{ListOnly: true}, ""); len(updates) > 0 {
		return gpu.ListedByBoth(inventory.GPUs, updates[0].GPUs)
	}
	return nil
}

// RunCUDAProbe runs the CUDA probe. A selection that is not empty replaces our CUDA_VISIBLE_DEVICES.
func RunCUDAProbe(ctx context.Context, plan gpu.ProbePlan, selection string) ([]gpu.ProbeUpdate, error) {
	child := proc.Helper{Name: cudaProbeRole, Env: []string{
		// The driver would keep the compiled kernel below $HOME/.nv, on a file system that can stall.
		"CUDA_CACHE_DISABLE=1",
		// cuLaunchKernel must return before the CUDA kernel has finished, or a stuck kernel would look like
		// a slow start.
		"CUDA_LAUNCH_BLOCKING=0",
	}}
	if selection != "" {
		child.Env = append(child.Env, SelectionVariable+"="+selection)
	}
	return callChild[gpu.ProbeUpdate](ctx, child, plan)
}

// cudaProbeMain is the child's half of RunCUDAProbe.
func cudaProbeMain() error {
	plan, err := readRequest[gpu.ProbePlan]()
	if err == nil {
		gpu.RunProbe(plan, func(update gpu.ProbeUpdate) { _ = writeReply(update) })
	}
	return err
}
