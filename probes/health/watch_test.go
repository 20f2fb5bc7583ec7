package health

import (
	"errors"
	"io"
	"testing"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/host"
)

const (
	assigned     = "CUDA_VISIBLE_DEVICES=0,1"
	xidLostGPU   = 79
	lostGPUFault = "GPU 1: Xid 79: the GPU has fallen off the bus"
	leftAlone    = "; the job is left alone while it advances"
)

func TestAFatalFaultNeedsAGPUThatIsCertainlyTheJobs(t *testing.T) {
	for _, test := range []struct {
		name      string
		environ   []string
		jobRunsOn []int
		cudaRanks int
		wantFatal string
		warnings  []string
	}{
		{name: "NVML lists the job on the GPU", jobRunsOn: []int{1}, wantFatal: lostGPUFault},
		{name: "the GPU was assigned", environ: []string{assigned}, wantFatal: lostGPUFault},
		{name: "every GPU has a rank", cudaRanks: 2, wantFatal: lostGPUFault},
		{name: "a GPU has no rank", cudaRanks: 1, warnings: []string{lostGPUFault + leftAlone}},
		{name: "the job is on another GPU", jobRunsOn: []int{0}},
		{
			name: "the job leaves an assigned GPU unused", environ: []string{assigned}, jobRunsOn: []int{0},
			warnings: []string{lostGPUFault + leftAlone},
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			withNode(t, 2, func(t *testing.T, node *fakeNode) {
				node.cudaRanks = test.cudaRanks
				monitor := node.launch(t, test.environ...)
				for _, index := range test.jobRunsOn {
					node.runJobOn(index)
				}
				node.sendXid("GPU-1", xidLostGPU)
				advanceClock(10 * time.Second)
				wantEqual(t, "the fatal fault", monitor.FatalFault().String(), test.wantFatal)
				node.wantWarnings(t, test.warnings...)
				if counts := read(node, &node.cudaCounts); counts > 1 {
					t.Errorf("the ranks with CUDA were counted %d times", counts)
				}
			})
		})
	}
}

func TestEventsCountOnlyFromTheLaunchToTheKill(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		monitor := node.newMonitor(t, assigned)
		monitor.Baseline(t.Context())
		node.sendXid("GPU-1", xidLostGPU)
		monitor.BeginAttempt()
		monitor.FollowJob(node)
		wantEqual(t, "an Xid before the launch", monitor.ExplainingFault().String(), "")

		node.sendXid("GPU-1", xidLostGPU)
		wantEqual(t, "an Xid during the attempt", monitor.ExplainingFault().String(), lostGPUFault)

		monitor.BeginAttempt()
		monitor.FollowJob(node)
		wantEqual(t, "an Xid of the last attempt", monitor.FatalFault().String(), "")

		monitor.StopCountingEvents()
		node.sendXid("GPU-1", xidLostGPU)
		wantEqual(t, "an Xid after the kill", monitor.ExplainingFault().String(), "")
	})
}

func TestAnXidInTheKernelsLogIsFatalToo(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		monitor := node.launch(t, assigned)
		node.change(func() { node.unreadLog = []host.LogEntry{{Bus: "bus-1", Xid: &gpu.XidEvent{Code: xidLostGPU}}} })
		advanceClock(kernelLogPeriod)
		wantEqual(t, "the fatal fault", monitor.FatalFault().String(), lostGPUFault)
	})
}

func TestTheFailureOfASwitchPortIsToldOnceForAllGPUs(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		node.launch(t, assigned)
		node.change(func() { node.unreadLog = []host.LogEntry{{Fault: new(gpu.InterpretSXid(20034))}} })
		advanceClock(kernelLogPeriod)
		node.wantWarnings(t, "GPU 0: SXid 20034: a fatal error on a port of an NVSwitch"+leftAlone)
	})
}

func TestADoubtfulFindingIsToldOnceTwoSurveysShowIt(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		node.launch(t)
		node.change(func() { node.gpus[0].AddFindings(findingOf(probes.Unknown, gpu.Slowdown)) })
		node.sendSurvey()
		node.wantWarnings(t)
		node.sendSurvey()
		node.sendSurvey()
		node.wantWarnings(t, "GPU 0: slowdown")
	})
}

func TestAFaultThatTheJobHasOutlivedProvesNoHang(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		monitor := node.launch(t)
		node.change(func() { node.gpus[0].AddFindings(findingOf(probes.Unhealthy, "nvlink")) })
		node.sendSurvey()
		wantEqual(t, "the fault at first", monitor.ExplainingFault().String(), "GPU 0: nvlink")

		advanceClock(2 * queuedWorkTime)
		node.change(func() { node.lastAdvance = time.Now() })
		node.sendSurvey()
		wantEqual(t, "the fault after more steps", monitor.ExplainingFault().String(), "")
	})
}

func TestAnIOMMUFaultExplainsTheHangOfRanksThatCopy(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		node.processSettings = settingsOf("RANK=0 cuda", "RANK=1 cuda")
		monitor := node.launch(t)
		node.change(func() { node.unreadLog = []host.LogEntry{iommuFaultOfGPU0} })
		advanceClock(kernelLogPeriod)
		wantEqual(t, "the fault", monitor.ExplainingFault().Reason, host.IOMMUFault)
	})
}

func TestASilentWatcherIsReported(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		node.launch(t)
		advanceClock(maxWatcherSilence)
		node.wantWarnings(t)
		advanceClock(maxWatcherSilence)
		node.wantWarnings(t, "NVML has stopped answering, so the health of the GPUs is unknown")
	})
}

func TestOnlyAnUnexpectedEndOfTheWatcherIsReported(t *testing.T) {
	for err, want := range map[error][]string{
		io.EOF:              nil,
		errors.New("crash"): {"the GPUs are no longer watched: crash"},
	} {
		withNode(t, 1, func(t *testing.T, node *fakeNode) {
			node.watcherErr = err
			node.launch(t)
			close(node.updates)
			advanceClock(2 * maxWatcherSilence)
			node.wantWarnings(t, want...)
		})
	}
}

func TestGPUOf(t *testing.T) {
	withNode(t, 3, func(t *testing.T, node *fakeNode) {
		monitor := node.launch(t)
		node.runJobOn(0)
		node.runJobOn(2)
		wantEqual(t, "the job's process", monitor.GPUOf(jobPID), "0,2")
		wantEqual(t, "another process", monitor.GPUOf(1), "")
	})
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		wantEqual(t, "a process on a node with one GPU", node.launch(t).GPUOf(1), "0")
	})
}

func TestOOMKill(t *testing.T) {
	withNode(t, 0, func(t *testing.T, node *fakeNode) {
		node.oomKillCount = 5
		monitor := node.launch(t)
		pids := []int{jobPID}
		node.change(func() { node.unreadLog = []host.LogEntry{{OOMKilledPID: 1}} })
		wantEqual(t, "the kill of another process", monitor.OOMKill(pids), "")

		node.change(func() { node.oomKillCount++ })
		wantEqual(t, "a kill in the control group", monitor.OOMKill(pids),
			"the kernel has killed a process in the job's control group for lack of memory")

		node.change(func() { node.unreadLog = []host.LogEntry{{OOMKilledPID: jobPID}} })
		wantEqual(t, "a kill in the log", monitor.OOMKill(pids), "the kernel has killed pid 77 for lack of memory")
	})
}

func TestAnXidThatTheProgramHasCausedIsNoFault(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		const xidBadAddress = 31
		monitor := node.launch(t, assigned)
		node.sendXid("GPU-0", xidBadAddress)
		wantEqual(t, "the fault", monitor.ExplainingFault(), probes.Fault{})
		node.wantWarnings(t)
	})
}
