package health

import (
	"strings"
	"testing"

	"stepwatch/probes/gpu"
)

// linkUsageOf takes stepwatch's own variables, and the variables of each of the job's processes.
func linkUsageOf(environ string, processes ...string) linkUsage {
	usage := linkUsage{layout: jobLayoutOf(strings.Fields(environ), false)}
	usage.add(settingsOf(processes...))
	return usage
}

func TestWhyPortUnused(t *testing.T) {
	const (
		twoNodeStep = "SLURM_STEP_NUM_NODES=2"
		task        = "SLURM_PROCID=0 "
		rank0       = "RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 cuda "
		rank1       = "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 cuda "
		thisPort    = "NCCL_IB_HCA=mlx5_0"
		otherPort   = "NCCL_IB_HCA=mlx5_1"

		oneNode  = "the job is on one node"
		excluded = "NCCL_IB_HCA keeps the job off that port"
	)
	remoteAgents := linkUsage{layout: jobLayoutOf(nil, true)}
	remoteAgents.add(settingsOf("cuda"))
	for _, test := range []struct {
		name  string
		usage linkUsage
		want  string
	}{
		{"a lone process", linkUsageOf("", "cuda"), oneNode},
		{"--nodes", remoteAgents, ""},
		{"srun on one node", linkUsageOf("SLURM_STEP_NUM_NODES=1", task), oneNode},
		{"srun on two nodes", linkUsageOf(twoNodeStep, task), ""},
		{
			"a separate torchrun on each node",
			linkUsageOf(twoNodeStep, task, task+"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2"), oneNode,
		},
		{"a wrapper that has no settings", linkUsageOf(twoNodeStep, task, task+"cuda "+otherPort, task), excluded},
		{"a launcher that has no settings", linkUsageOf("", "cuda", rank0+otherPort), excluded},
		{"an adapter for each rank", linkUsageOf("", rank0+otherPort, rank1+thisPort), ""},
		{"no settings", linkUsageOf(twoNodeStep), "the job's settings could not be read"},
	} {
		wantEqual(t, test.name, test.usage.whyPortUnused("mlx5_0:1"), test.want)
	}
}

func TestUCXSelects(t *testing.T) {
	for devices, want := range map[string]bool{
		"": true, "all": true, "eth0,mlx5_0:1": true, "mlx5_1:1": false, "^mlx5_0:1": false, "^mlx5_1:1": true,
	} {
		wantEqual(t, "UCX_NET_DEVICES="+devices, ucxSelects(devices, "mlx5_0:1"), want)
	}
}

func TestACopyAcrossAnAMDHostBridgeOnlyWarns(t *testing.T) {
	usage := linkUsageOf("", "RANK=0 cuda", "RANK=1 cuda")
	acrossBridge := []gpu.Path{{Low: 0, High: 1, Type: gpu.PathPHB}}
	wantEqual(t, "the paths on another CPU", len(usage.planCopies(acrossBridge, idleGPUs(2), false).paths), 0)
	plan := usage.planCopies(acrossBridge, idleGPUs(2), true)
	wantEqual(t, "the paths on an AMD CPU", len(plan.paths), 1)
	wantEqual(t, "a failure only warns", plan.warnOnly, true)
}
