package health

import (
	"testing"
	"time"

	"stepwatch/probes"
	"stepwatch/probes/gpu"
)

func TestAHealthyBaselineIsSilent(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		report := node.newMonitor(t).Baseline(t.Context())
		wantEqual(t, "the verdict", report.Verdict, probes.Healthy)
		wantEqual(t, "the GPUs", len(report.GPUs), 2)
		node.wantWarnings(t)
	})
}

func TestTheBaselineWarnsOfWhatIsDoubtful(t *testing.T) {
	withNode(t, 2, func(t *testing.T, node *fakeNode) {
		node.gpus[0].AddFindings(findingOf(probes.Unknown, gpu.Slowdown))
		node.gpus[1].Load.MemoryUsed = 8 << 30
		node.checkVerdict = probes.Unknown
		node.newMonitor(t).Baseline(t.Context())
		node.wantWarnings(t, "GPU 1: other processes hold 8.0 GiB of its memory", "check")
	})
}

func TestAHungDriverDelaysTheLaunchOnlyUntilTheTimeout(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		node.nvmlHangs = true
		began := time.Now()
		report := node.newMonitor(t).Baseline(t.Context())
		wantEqual(t, "the delay", time.Since(began), childTimeout)
		wantEqual(t, "the verdict", report.Verdict, probes.Unknown)
		node.wantWarnings(t, "the GPUs are not watched: NVML did not answer in time")
	})
}

func TestFaultsOfTheBaselineDoNotCountAgain(t *testing.T) {
	withNode(t, 1, func(t *testing.T, node *fakeNode) {
		node.gpus[0].AddFindings(findingOf(probes.Unhealthy, "needs-recovery"))
		node.checkVerdict = probes.Unhealthy
		monitor := node.newMonitor(t, assigned)
		wantEqual(t, "the baseline", monitor.Baseline(t.Context()).Verdict, probes.Unhealthy)

		monitor.BeginAttempt()
		monitor.FollowJob(node)
		node.sendSurvey()
		wantEqual(t, "the fatal fault", monitor.FatalFault(), probes.Fault{})
		report := monitor.Probe(t.Context(), probes.Symptoms{})
		wantEqual(t, "the probe", report.Verdict, probes.Unknown)
		wantEqual(t, "the check", report.Checks[0].Message, "check, which was already so before the job started")
	})
}

func TestInAContainerACheckCountsOnlyIfItHasPassedAtTheLaunch(t *testing.T) {
	for atLaunch, wantLater := range map[probes.Verdict]probes.Verdict{
		probes.Healthy:   probes.Unhealthy,
		probes.Unknown:   probes.Unknown,
		probes.Unhealthy: probes.Unknown,
	} {
		withNode(t, 1, func(t *testing.T, node *fakeNode) {
			node.checkVerdict = atLaunch
			monitor := node.newMonitor(t)
			monitor.config.ChecksRunInContainer = true
			wantEqual(t, "whether the launch has a fault", monitor.Baseline(t.Context()).Fault().Found(), false)
			later := monitor.state.baseline.discountCheck("check", probes.Finding{Verdict: probes.Unhealthy})
			wantEqual(t, "the verdict of a later failure", later.Verdict, wantLater)
		})
	}
}
