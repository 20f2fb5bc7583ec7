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

	"stepwatch/probes/gpu"
	"stepwatch/supervisor/proc"
)

const (
	surveyRole   = "sw-nvml"
	watchRole    = "sw-watch"
	exerciseRole = "sw-cuda"

	// SelectionVariable selects a job's GPUs.
	SelectionVariable = "CUDA_VISIBLE_DEVICES"
)

// MayHaveDriver is false on a node that certainly has no NVIDIA driver, which spares its jobs a child.
func MayHaveDriver() bool {
	signs := []string{"/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg"}
	for _, dir := range filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")) {
		signs = append(signs, filepath.Join(dir, "libnvidia-ml.so.1"))
	}
	return slices.ContainsFunc(signs, func(path string) bool { _, err := os.Stat(path); return err == nil })
}

// Survey asks NVML about the node's GPUs.
func Survey(ctx context.Context) gpu.Inventory {
	answers, err := ask[gpu.Inventory](ctx, proc.Helper{Name: surveyRole}, nil)
	if len(answers) > 0 {
		return answers[0]
	}
	return gpu.Unanswered(err)
}

func survey() error { return answer(gpu.Survey()) }

// Watch passes on the news of gpu.Watch until ctx or the child ends.
func Watch(ctx context.Context, use func(gpu.News)) error {
	output, input := io.Pipe()
	go func() {
		_, err := proc.Helper{Name: watchRole, Stdout: input}.Run(ctx)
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
	helper := proc.Helper{Name: exerciseRole}
	if selection != "" {
		helper.Env = []string{SelectionVariable + "=" + selection}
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
