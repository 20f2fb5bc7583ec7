package diagnose_test

import (
	"maps"
	"testing"

	"stepwatch/diagnose"
	"stepwatch/probes/gpu"
	"stepwatch/probes/stacks"
)

// gpusWithLoads returns one GPU for each load, numbered from 0.
func gpusWithLoads(loads ...*gpu.Load) []gpu.GPU {
	gpus := make([]gpu.GPU, len(loads))
	for index, load := range loads {
		gpus[index] = gpu.GPU{Index: index, Load: load}
	}
	return gpus
}

func TestDescribeGPUWork(t *testing.T) {
	spinning := &gpu.Load{Utilisation: 100, Watts: 120, WattsLimit: 700, PIDs: []int{10}}
	computing := &gpu.Load{Utilisation: 100, MemoryUtilisation: 40, Watts: 500, WattsLimit: 700, PIDs: []int{10}}
	anotherJob := &gpu.Load{Utilisation: 100, MemoryUtilisation: 40, PIDs: []int{99}}
	for _, test := range []struct {
		name string
		gpus []gpu.GPU
		want string
	}{
		{"no GPU", nil, ""},
		{"a GPU that does not answer", gpusWithLoads(nil), ""},
		{"a kernel that spins", gpusWithLoads(spinning), ""},
		{"another job computes", gpusWithLoads(spinning, anotherJob), ""},
		{"the second GPU computes", gpusWithLoads(spinning, computing), "GPU 1 draws 500 W, with its memory 40% busy"},
	} {
		jobGPUs := diagnose.GPUsRunning(test.gpus, stacks.Process{PID: 10})
		if got := diagnose.DescribeGPUWork(jobGPUs); got != test.want {
			t.Errorf("%s: got %q, want %q", test.name, got, test.want)
		}
	}
}

func TestAwaitedGPUs(t *testing.T) {
	busy := func(pids ...int) *gpu.Load { return &gpu.Load{Utilisation: 100, PIDs: pids} }
	idle := func(pids ...int) *gpu.Load { return &gpu.Load{PIDs: pids} }
	processes := []stacks.Process{{PID: 9}, {PID: 10, CUDA: true}, {PID: 11, CUDA: true}}
	eachItsOwn := map[int]string{10: "GPU 0", 11: "GPU 1"}
	for _, test := range []struct {
		name string
		gpus []gpu.GPU
		// jobGPUs counts the GPUs, from the first on, that are the job's.
		jobGPUs int
		want    map[int]string
	}{
		{"a GPU for each rank", gpusWithLoads(idle(10), busy(11)), 2, eachItsOwn},
		{"a stray context on an idle GPU", gpusWithLoads(idle(10, 11), busy(11)), 2, eachItsOwn},
		{"a stray context on a busy GPU", gpusWithLoads(busy(10, 11), busy(11)), 2, map[int]string{10: "GPU 0"}},
		{"the host's pids on one GPU", gpusWithLoads(busy(500), nil), 1, map[int]string{10: "GPU 0", 11: "GPU 0"}},
		{"the host's pids on two GPUs", gpusWithLoads(busy(500), busy(501)), 2, nil},
	} {
		got := diagnose.AwaitedGPUs(test.gpus, test.gpus[:test.jobGPUs], processes)
		if !maps.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", test.name, got, test.want)
		}
	}
}
