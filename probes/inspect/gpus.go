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
	"stepwatch/probes/gpu"
)

const (
	surveyRole   = "sw-nvml"
	watchRole    = "sw-watch"
	exerciseRole = "sw-cuda"

	libraryPathPatience = 2 * time.Second

	// SelectionVariable selects a job's GPUs.
	SelectionVariable = "CUDA_VISIBLE_DEVICES"
)

// MayHaveDriver is false on a node that certainly has no NVIDIA driver, which spares its jobs a child.
func MayHaveDriver() bool {
	exists := func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	}
	if slices.ContainsFunc([]string{"/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg"}, exists) {
		return true
	}
	// These folders may be on a file system that is stalled.
	return guard.WithTimeout(libraryPathPatience, false, func() bool {
		return slices.ContainsFunc(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), func(dir string) bool {
			return exists(filepath.Join(dir, "libnvidia-ml.so.1"))
		})
	})
}

// nvmlQuestion asks the child for the Topology, or else for a Survey.
type nvmlQuestion struct{ Topology bool }

// Survey asks NVML about the node's GPUs.
func Survey(ctx context.Context) gpu.Inventory {
	answers, err := ask[gpu.Inventory](ctx, proc.Helper{Name: surveyRole}, nvmlQuestion{})
	if len(answers) > 0 {
		return answers[0]
	}
	return gpu.Unanswered(err)
}

// Topology asks NVML how the node's GPUs are connected. It is empty if NVML does not say.
func Topology(ctx context.Context) []gpu.Path {
	answers, _ := ask[[]gpu.Path](ctx, proc.Helper{Name: surveyRole}, nvmlQuestion{Topology: true})
	return slices.Concat(answers...)
}

func survey() error {
	asked, err := question[nvmlQuestion]()
	if err != nil {
		return err
	}
	if asked.Topology {
		return answer(gpu.Topology())
	}
	return answer(gpu.Survey())
}

// Watch passes on the news of gpu.Watch until ctx or the child ends.
func Watch(ctx context.Context, use func(gpu.News)) error {
	output, input := io.Pipe()
	go func() {
		var err error
		guard.Run("watching the GPUs", func() { _, err = proc.Helper{Name: watchRole, Stdout: input}.Run(ctx) })
		input.CloseWithError(err)
	}()
	for lines := bufio.NewReader(output); ; {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return err
		}
		if news, ok := answerIn[gpu.News](line); ok {
			use(news)
		}
	}
}

func watch() error {
	proc.ShedLibraries() // NVML alone takes 20 MiB
	var started sync.Once
	gpu.Watch(func(news gpu.News) {
		_ = answer(news)
		started.Do(proc.ShedLibraries)
	})
	return errors.New("there is nothing to watch")
}

// Selected returns the GPUs of an inventory that our CUDA_VISIBLE_DEVICES names.
func Selected(ctx context.Context, inventory gpu.Inventory) []gpu.GPU {
	selection, set := os.LookupEnv(SelectionVariable)
	if !gpu.Reordered(inventory.GPUs, selection, os.Getenv("CUDA_DEVICE_ORDER")) {
		return gpu.Visible(inventory.GPUs, selection, set)
	}
	if trials, _ := Exercise(ctx, gpu.Plan{ListOnly: true}, ""); len(trials) > 0 {
		return gpu.Among(inventory.GPUs, trials[0].GPUs)
	}
	return nil
}

// Exercise runs the CUDA probe. A selection that is not empty replaces our own.
func Exercise(ctx context.Context, plan gpu.Plan, selection string) ([]gpu.Trial, error) {
	helper := proc.Helper{Name: exerciseRole, Env: []string{
		// The driver would keep the compiled kernel below $HOME/.nv, on a file system that can stall.
		"CUDA_CACHE_DISABLE=1",
		// cuLaunchKernel must return before the CUDA kernel has finished, or a stuck kernel would look like
		// a slow start.
		"CUDA_LAUNCH_BLOCKING=0",
	}}
	if selection != "" {
		helper.Env = append(helper.Env, SelectionVariable+"="+selection)
	}
	return ask[gpu.Trial](ctx, helper, plan)
}

func exercise() error {
	plan, err := question[gpu.Plan]()
	if err == nil {
		gpu.Exercise(plan, func(trial gpu.Trial) { _ = answer(trial) })
	}
	return err
}
