package inspect

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"time"

	"stepwatch/probes/gpu"
	"stepwatch/supervisor/proc"
)

const (
	surveyRole   = "sw-nvml"
	exerciseRole = "sw-cuda"
	// answerMark keeps the answers apart from whatever a driver prints.
	answerMark = "\x1estepwatch "
)

// Survey asks NVML about the node's GPUs.
func Survey(ctx context.Context) gpu.Inventory {
	output, err := proc.Helper{Name: surveyRole}.Run(ctx)
	if answers := answersIn[gpu.Inventory](output); len(answers) > 0 {
		return answers[0]
	}
	return gpu.Unanswered(err)
}

func survey() error { return answer(gpu.Survey()) }

// Selected returns the GPUs of an inventory that our CUDA_VISIBLE_DEVICES names.
func Selected(inventory gpu.Inventory) []gpu.GPU {
	selection, set := os.LookupEnv("CUDA_VISIBLE_DEVICES")
	return gpu.Visible(inventory.GPUs, selection, set)
}

// Probe checks the GPUs that the job can see. NVML and CUDA each get timeout, unless that is 0.
func Probe(ctx context.Context, timeout time.Duration) gpu.Report {
	surveyCtx, cancel := Within(ctx, timeout)
	defer cancel()
	inventory := Survey(surveyCtx)

	exerciseCtx, cancel := Within(ctx, timeout)
	defer cancel()
	input, _ := json.Marshal(inventory)
	output, err := proc.Helper{Name: exerciseRole, Stdin: bytes.NewReader(input)}.Run(exerciseCtx)
	return gpu.Judge(inventory, Selected(inventory), answersIn[gpu.Trial](output), err)
}

func exercise() error {
	var inventory gpu.Inventory
	if err := json.NewDecoder(os.Stdin).Decode(&inventory); err != nil {
		return err
	}
	gpu.Exercise(inventory, func(trial gpu.Trial) { _ = answer(trial) })
	return nil
}

// Within is context.WithTimeout, but for a timeout of 0, which is none.
func Within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

func answer(value any) error {
	data, err := json.Marshal(value)
	if err == nil {
		_, err = os.Stdout.WriteString(answerMark + string(data) + "\n")
	}
	return err
}

func answersIn[T any](output []byte) (values []T) {
	for line := range bytes.Lines(output) {
		var value T
		if _, data, marked := bytes.Cut(line, []byte(answerMark)); marked && json.Unmarshal(data, &value) == nil {
			values = append(values, value)
		}
	}
	return values
}
