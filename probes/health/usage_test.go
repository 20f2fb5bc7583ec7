package health

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/inspect"
	"stepwatch/probes/nccl"
)

// usageOf takes one sample of processes, each given by its variables. The word "cuda" loads the driver.
func usageOf(processes ...string) usage {
	var sample []inspect.ProcessSettings
	for _, process := range processes {
		environ := strings.Fields(process)
		sample = append(sample, inspect.ProcessSettings{
			Place: launcher.RankInfoOf(environ), NCCL: nccl.SettingsOf(environ), CUDA: strings.Contains(process, "cuda"),
		})
	}
	var u usage
	u.note(sample)
	return u
}

// withSlurm sets the variables of a job step. An empty value stands for none.
func withSlurm(t *testing.T, nodes, tasksPerNode string) {
	t.Setenv("SLURM_STEP_NUM_NODES", nodes)
	t.Setenv("SLURM_STEP_TASKS_PER_NODE", tasksPerNode)
	t.Setenv("SLURM_NODEID", "3")
	t.Setenv("SLURM_PTY_PORT", "")
}

func TestPortsThatTheRanksUse(t *testing.T) {
	const (
		task       = "SLURM_PROCID=0 "
		twoNodes   = " WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 cuda "
		oneNode    = "the job is on one node"
		otherPorts = "NCCL_IB_HCA keeps the job off that port"
	)
	for _, c := range []struct {
		name, stepNodes string
		hasPeers        bool
		processes       []string
		want            string
	}{
		{"a lone process", "", false, []string{"cuda"}, oneNode},
		{"--nodes", "", true, []string{"cuda"}, ""},
		{"srun on one node", "1", false, []string{task}, oneNode},
		{"srun on two nodes", "2", false, []string{task}, ""},
		{"a separate torchrun on each node", "2", true, []string{task, task + "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2"}, oneNode},
		{"a wrapper that has no settings", "2", false, []string{task, task + "cuda NCCL_IB_HCA=mlx5_1", task}, otherPorts},
		{"a launcher that has no settings", "", false, []string{"cuda", "RANK=0" + twoNodes + "NCCL_IB_HCA=mlx5_1"}, otherPorts},
		{"an adapter for each rank", "", false, []string{"RANK=0" + twoNodes + "NCCL_IB_HCA=mlx5_1", "RANK=1" + twoNodes + "NCCL_IB_HCA=mlx5_0"}, ""},
		{"no sample", "2", false, nil, "the job's settings could not be read"},
	} {
		withSlurm(t, c.stepNodes, "")
		u := usageOf(c.processes...)
		if got := u.whyPortUnused("mlx5_0:1", c.hasPeers); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

type fakeJob struct{ lastAdvance time.Time }

func (fakeJob) Processes() []proc.Process { return nil }
func (fakeJob) Ranks() int                { return 1 }
func (fakeJob) UsingCUDA() int            { return 0 }
func (j fakeJob) LastAdvance() time.Time  { return j.lastAdvance }

// monitorOf returns a monitor that follows a job on three GPUs. Only the first two share a PCIe switch.
func monitorOf(job fakeJob) *Monitor {
	m := New(Config{}, func(error) {})
	m.Expect()
	m.Follow(job)
	for index := range 3 {
		m.selected = append(m.selected, gpu.GPU{Index: index, UUID: fmt.Sprint("GPU-", index), Vitals: &gpu.Vitals{}})
	}
	m.baseline.GPUs = m.selected
	m.latest.GPUs = m.selected
	m.topology = []gpu.Path{{Low: 0, High: 1, Type: gpu.PathPIX}, {Low: 0, High: 2, Type: gpu.PathSYS}, {Low: 1, High: 2, Type: gpu.PathSYS}}
	return m
}

func TestCopiesThatTheProbeTries(t *testing.T) {
	t.Setenv(inspect.SelectionVariable, "0,1,2")
	ranks := []string{"RANK=0 cuda", "RANK=1 cuda"}
	hang := Failure{Cause: diagnose.CollectiveHang, Stepped: true}
	crash := func(message string) Failure {
		return Failure{Cause: diagnose.Crash, Errors: []diagnose.ErrorLine{{Text: message}}}
	}
	for _, c := range []struct {
		name, tasksPerNode string
		processes, used    []string
		failure            Failure
		want               int
	}{
		{"two ranks hang", "", ranks, nil, hang, 1},
		{"all paths are allowed", "", []string{"RANK=0 cuda NCCL_P2P_LEVEL=SYS", "RANK=1 cuda NCCL_P2P_LEVEL=SYS"}, nil, hang, 3},
		{"one rank disables P2P", "", []string{"RANK=0 cuda", "RANK=1 cuda NCCL_P2P_DISABLE=1"}, nil, hang, 0},
		{"the ranks do not use CUDA", "", []string{"RANK=0", "RANK=1"}, nil, hang, 0},
		{"the ranks are on distant GPUs", "", ranks, []string{"GPU-0", "GPU-2"}, hang, 0},
		{"one process with workers", "", []string{"cuda", "cuda", "cuda"}, nil, hang, 0},
		{"one process on two GPUs", "", []string{"cuda"}, []string{"GPU-0", "GPU-1"}, hang, 1},
		{"other agents have the other ranks", "1(x3),2", []string{"SLURM_PROCID=3 cuda"}, []string{"GPU-0"}, hang, 1},
		{"one task on this node", "2(x3),1", []string{"SLURM_PROCID=6 cuda"}, nil, hang, 0},
		{"out of memory", "", ranks, nil, Failure{Cause: diagnose.OOM}, 0},
		{"NCCL is out of memory", "", ranks, nil, crash("ncclUnhandledCudaError: Cuda failure 2 'out of memory'"), 0},
		{"a missing file", "", ranks, nil, crash("FileNotFoundError: data"), 0},
		{"the first collective times out", "", ranks, nil, crash("Watchdog caught collective operation timeout"), 1},
	} {
		withSlurm(t, "", c.tasksPerNode)
		m := monitorOf(fakeJob{})
		m.usage = usageOf(c.processes...)
		for _, uuid := range c.used {
			m.used[uuid] = true
		}
		_, communicating := m.jobGPUs(symptomsOf(c.failure))
		if got := m.usage.planCopies(m.topology, communicating, false).paths; len(got) != c.want {
			t.Errorf("%s: the paths are %v, want %d", c.name, got, c.want)
		}
	}
}

func TestAFaultThatTheJobHasOutlivedProvesNoHang(t *testing.T) {
	fault := probes.Finding{Check: "nvml", Verdict: probes.Unhealthy, Reason: "nvlink", Message: "a link is down"}
	for advancedFor, want := range map[time.Duration]string{0: "GPU 0: a link is down", time.Hour: ""} {
		m := monitorOf(fakeJob{lastAdvance: time.Now().Add(advancedFor)})
		m.add(m.selected[0], fault)
		if got := m.Fault().String(); got != want {
			t.Errorf("after %v of progress the fault is %q, want %q", advancedFor, got, want)
		}
	}
}
