package health

import (
	"testing"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

var iommuFaultOfGPU0 = host.LogEntry{
	Bus:   "bus-0",
	Fault: &probes.Finding{Check: host.LogCheck, Verdict: probes.Unhealthy, Reason: host.IOMMUFault},
}

func TestTheProbeWaitsForTheJobsMemory(t *testing.T) {
	for freedAfter, want := range map[time.Duration]time.Duration{
		0:                       0,
		2900 * time.Millisecond: 3 * time.Second,
		time.Hour:               childTimeout,
	} {
		withNode(t, 1, func(t *testing.T, node *fakeNode) {
			monitor := node.launch(t)
			if freedAfter > 0 {
				node.runJobOn(0)
			}
			freeing := time.AfterFunc(freedAfter, func() { node.change(func() { node.gpus[0].Load = &gpu.Load{} }) })
			defer freeing.Stop()
			began := time.Now()
			monitor.Probe(t.Context(), probes.Symptoms{})
			if waited := time.Since(began); waited < want || waited > want+memoryReleasePeriod {
				t.Errorf("memory that is freed after %v is awaited for %v, want %v", freedAfter, waited, want)
			}
		})
	}
}

func TestTheProbeStaysOffTheGPUsOfOtherJobs(t *testing.T) {
	withNode(t, 3, func(t *testing.T, node *fakeNode) {
		monitor := node.launch(t)
		node.runJobOn(1)
		report := monitor.Probe(t.Context(), probes.Symptoms{})
		wantEqual(t, "CUDA_VISIBLE_DEVICES", node.probedVisibleDevices, "GPU-1,-1")
		wantEqual(t, "the GPUs in the report", len(report.GPUs), 1)
	})
}

func TestCopiesAreTriedOnlyIfTheSymptomsPointToThem(t *testing.T) {
	for symptoms, wantPaths := range map[probes.Symptoms]int{{}: 0, {SuspectCopies: true}: 1} {
		withNode(t, 3, func(t *testing.T, node *fakeNode) {
			node.processSettings = settingsOf("RANK=0 cuda", "RANK=1 cuda")
			report := node.launch(t).Probe(t.Context(), symptoms)
			wantEqual(t, "the paths", len(node.probedPlan.CopyPaths), wantPaths)
			wantEqual(t, "the verdict", report.Verdict, probes.Healthy)
		})
	}
}

func TestTheWatchersFaultStandsIfANewSurveyHangs(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		monitor := node.launch(t)
		node.change(func() { node.gpus[0].AddFindings(findingOf(probes.Unhealthy, "needs-recovery")) })
		node.sendSurvey()
		node.change(func() { node.nvmlHangs = true })
		wantEqual(t, "the fault", monitor.Probe(t.Context(), probes.Symptoms{}).Fault().Reason, "needs-recovery")
	})
}

func TestWhatTheProbeMakesTheKernelLogIsReported(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		node.loggedByProbe = []host.LogEntry{iommuFaultOfGPU0}
		report := node.launch(t).Probe(t.Context(), probes.Symptoms{})
		worst := probes.WorstFinding(report.GPUs[0].Findings)
		wantEqual(t, "the reason", worst.Reason, host.IOMMUFault)
		wantEqual(t, "the verdict, as no copy has failed", worst.Verdict, probes.Unknown)
	})
}

func TestAPortThatGoesDownCountsOnlyIfTheJobSpansNodes(t *testing.T) {
	for rank, wantReason := range map[string]string{
		"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1": "port-down",
		"RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1": "",
	} {
		withNode(t, 0, func(t *testing.T, node *fakeNode) {
			node.ports = host.Ports{"mlx5_0:1": "ACTIVE"}
			node.processSettings = settingsOf(rank)
			monitor := node.launch(t)
			advanceClock(firstSettingsDelay)
			node.change(func() {
				node.processSettings = nil // the ranks have exited
				node.ports = host.Ports{"mlx5_0:1": "DOWN"}
			})
			wantEqual(t, rank, monitor.Probe(t.Context(), probes.Symptoms{}).Fault().Reason, wantReason)
		})
	}
}

func TestAnEarlierFaultInTheLogIsNoVerdict(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		node.unreadLog = []host.LogEntry{
			{Bus: "bus-1", Text: "Xid 48", Xid: &gpu.XidEvent{Code: 48}},
			{Bus: "bus-1", Text: "Xid 79", Xid: &gpu.XidEvent{Code: 79}},
			{Bus: "bus-0", Text: "Xid 31", Xid: &gpu.XidEvent{Code: 31}},
		}
		report := node.newMonitor(t).probeWithoutJob(t.Context())
		wantEqual(t, "the verdict", report.Verdict, probes.Healthy)
		wantEqual(t, "the checks", len(report.Checks), 2)
		wantEqual(t, "the message", report.Checks[1].Message, "logged earlier for GPU 1: Xid 79")
	})
}
