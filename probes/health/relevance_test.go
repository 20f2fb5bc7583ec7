package health

import (
	"testing"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

// relevanceOf describes a job that was assigned some GPUs, and that NVML has listed on the GPUs with these UUIDs.
func relevanceOf(gpus int, links linkUsage, usedUUIDs ...string) relevance {
	used := map[string]bool{}
	for _, uuid := range usedUUIDs {
		used[uuid] = true
	}
	return relevance{
		job:       jobStatus{launched: true, ranks: 1},
		ownership: ownership{visible: idleGPUs(gpus), assigned: true, used: used},
		links:     links,
		topology:  threeGPUTopology,
	}
}

func TestPathsThatAHungJobCanHaveUsed(t *testing.T) {
	const fourthNode = "SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE="
	twoRanks := func(first, second string) linkUsage { return linkUsageOf("", "RANK=0 "+first, "RANK=1 "+second) }
	for _, test := range []struct {
		name      string
		links     linkUsage
		usedUUIDs []string
		wantPaths int
	}{
		{"two ranks", twoRanks("cuda", "cuda"), nil, 1},
		{"all paths are allowed", twoRanks("cuda NCCL_P2P_LEVEL=SYS", "cuda NCCL_P2P_LEVEL=SYS"), nil, 3},
		{"one rank disables P2P", twoRanks("cuda", "cuda NCCL_P2P_DISABLE=1"), nil, 0},
		{"the ranks do not use CUDA", twoRanks("", ""), nil, 0},
		{"the ranks are on distant GPUs", twoRanks("cuda", "cuda"), []string{"GPU-0", "GPU-2"}, 0},
		{"one process with workers", linkUsageOf("", "cuda", "cuda", "cuda"), nil, 0},
		{"one process on two GPUs", linkUsageOf("", "cuda"), []string{"GPU-0", "GPU-1"}, 1},
		{"a rank under another agent", linkUsageOf(fourthNode+"1(x3),2", "SLURM_PROCID=3 cuda"), []string{"GPU-0"}, 1},
		{"one task on this node", linkUsageOf(fourthNode+"2(x3),1", "SLURM_PROCID=6 cuda"), nil, 0},
	} {
		communicating := relevanceOf(3, test.links, test.usedUUIDs...).communicatingGPUs(true)
		plan := test.links.planCopies(threeGPUTopology, communicating, false)
		wantEqual(t, test.name, len(plan.paths), test.wantPaths)
	}
}

func TestExplainsHang(t *testing.T) {
	gpus := idleGPUs(3)
	oneRank := relevanceOf(1, linkUsageOf("", "cuda"))
	twoRanks := relevanceOf(3, linkUsageOf("", "RANK=0 cuda", "RANK=1 cuda"))
	link := findingOf(probes.Unhealthy, "nvlink")
	iommu := findingOf(probes.Unhealthy, host.IOMMUFault)
	port := findingOf(probes.Unhealthy, gpu.SwitchPortFailed)
	advancedFor := func(duration time.Duration) relevance {
		facts := oneRank
		occurred := time.Unix(1000, 0)
		facts.faultTimes = map[faultKey]time.Time{keyOf(gpus[0], link): occurred}
		facts.job.lastAdvance = occurred.Add(duration)
		return facts
	}
	for _, test := range []struct {
		name    string
		facts   relevance
		device  gpu.GPU
		finding probes.Finding
		want    bool
	}{
		{"a doubtful finding", oneRank, gpus[0], findingOf(probes.Unknown, gpu.Slowdown), false},
		{"a fault after which only queued work ran", advancedFor(queuedWorkTime), gpus[0], link, true},
		{"a fault that the job has outlived", advancedFor(time.Minute), gpus[0], link, false},
		{"an IOMMU fault of a GPU that copies directly", twoRanks, gpus[1], iommu, true},
		{"an IOMMU fault of a GPU that copies through the host", twoRanks, gpus[2], iommu, false},
		{"an IOMMU fault under one rank", oneRank, gpus[0], iommu, false},
		{"a switch port under several GPUs", twoRanks, gpus[0], port, true},
		{"a switch port under one GPU", oneRank, gpus[0], port, false},
	} {
		wantEqual(t, test.name, test.facts.explainsHang(test.device, test.finding), test.want)
	}
}

func TestDowngradeFaults(t *testing.T) {
	iommu := findingOf(probes.Unhealthy, host.IOMMUFault)
	failedCopy := probes.Finding{Check: gpu.CopyCheck, Verdict: probes.Unhealthy, Reason: "peer-timeout"}
	for _, test := range []struct {
		name     string
		findings []probes.Finding
		warnOnly bool
		// want is the verdict of the first finding.
		want probes.Verdict
	}{
		{"a lost GPU", []probes.Finding{gpu.LostFinding()}, false, probes.Unhealthy},
		{"a failed copy", []probes.Finding{failedCopy}, false, probes.Unhealthy},
		{"a failed copy across a host bridge", []probes.Finding{failedCopy}, true, probes.Unknown},
		{"an IOMMU fault alone", []probes.Finding{iommu}, false, probes.Unknown},
		{"an IOMMU fault and a failed copy", []probes.Finding{iommu, failedCopy}, false, probes.Unhealthy},
		{"an IOMMU fault across a host bridge", []probes.Finding{iommu, failedCopy}, true, probes.Unknown},
		{"a switch port that the job did not need", []probes.Finding{gpu.InterpretSXid(20034)}, false, probes.Unknown},
	} {
		probed := []gpu.GPU{{Findings: test.findings}}
		relevanceOf(1, linkUsageOf("", "cuda")).downgradeFaults(probed, copyPlan{warnOnly: test.warnOnly})
		wantEqual(t, test.name, probed[0].Findings[0].Verdict, test.want)
	}
}
