package e2e

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
)

var warmCampaignRestarts = flag.Int("warm-restarts", 7, "the number of warm restarts in a row, each after a fault")

// footprint is what must not grow from one warm restart to the next.
type footprint struct {
	processes                       int
	descriptors, standbyDescriptors int
	memoryMiB, standbyAnonymousMiB  float64
}

// measureFootprint measures a job while one of its attempts waits just before its fault.
func (h *home) measureFootprint(j *job, standby proc.Process, attempt int) footprint {
	eventually(h.t, "the attempt to wait", func() bool {
		_, err := os.Stat(h.path(fmt.Sprint("waiting-", attempt)))
		return err == nil || j.hasEnded()
	})
	root, _ := proc.Find(j.Process.Pid)
	isPassingHelper := func(p proc.Process) bool {
		return p.Name == "sw-stacks" || p.Name == "sw-host" || p.Name == "exe"
	}
	measured := footprint{
		processes:           len(slices.DeleteFunc(proc.WithDescendants(root), isPassingHelper)),
		descriptors:         len(procfs.Process(root.PID).FDs()),
		standbyDescriptors:  len(procfs.Process(standby.PID).FDs()),
		memoryMiB:           procMemoryMiB(root.PID, "status", "VmRSS"),
		standbyAnonymousMiB: procMemoryMiB(standby.PID, "status", "RssAnon"),
	}
	must(h.t, os.Remove(h.path(fmt.Sprint("hold-", attempt))))
	return measured
}

// TestWarmCampaign restarts one torchrun job from one standby again and again.
func TestWarmCampaign(t *testing.T) {
	h := slowTest(t).withWarmRestarts()
	if !*whole {
		h.withOlderTorch()
	}
	// torchrun then gives only the ranks this variable, which their libraries read as they are loaded.
	h.env = slices.DeleteFunc(h.env, func(entry string) bool { return entry == "OMP_NUM_THREADS=1" })
	script, err := os.ReadFile("testdata/warm_campaign.py")
	must(t, err)
	restarts := *warmCampaignRestarts
	train := torchrun(2, h.write("train.py", string(script)), fmt.Sprint(restarts), fmt.Sprint(*campaignSeed))
	wantWeights := h.command(append(train, "unbroken")...).start().wantExit(0).awaitOutput(`weights (\w+)`)

	const earlyAttempt = 3
	for _, attempt := range []int{1, earlyAttempt, restarts} {
		h.write(fmt.Sprint("hold-", attempt), "")
	}
	j := h.start(splitArgs(warmFlags+" --timeout 2 --kill-after 0.5", train...)...)
	standby := h.awaitStandby(1)
	h.measureFootprint(j, standby, 1)
	early := h.measureFootprint(j, standby, earlyAttempt)
	for attempt := earlyAttempt + 1; attempt <= restarts; attempt++ {
		h.awaitFirstStep(attempt)
	}
	late := h.measureFootprint(j, standby, restarts)
	equal(t, "the weights", j.wantExit(0).awaitOutput(`weights (\w+)`), wantWeights)
	h.wantStarts("cold" + strings.Repeat(" warm", restarts))

	t.Logf("attempt %d had %+v, and attempt %d had %+v", earlyAttempt, early, restarts, late)
	equal(t, "whether the processes have become more", late.processes > early.processes+1, false)
	equal(t, "whether stepwatch's descriptors have become more", late.descriptors > early.descriptors+4, false)
	equal(t, "whether stepwatch's memory has grown", late.memoryMiB > early.memoryMiB+12, false)
	equal(t, "the standby's descriptors", late.standbyDescriptors, early.standbyDescriptors)
	equal(t, "whether the standby's memory has grown", late.standbyAnonymousMiB > early.standbyAnonymousMiB+2, false)
	equal(t, "the standby's state at the end", processState(standby.PID), "")

	draws := strings.Fields(h.read("unseeded"))
	different := slices.Compact(slices.Sorted(slices.Values(draws)))
	equal(t, "the number of different random draws", len(different), len(draws))
	equal(t, "the ranks' numbers of threads", h.read("threads"), strings.Repeat("1\n", 2*(restarts+2)))
	warmModules := strings.Split(h.read("modules-2"), "\n")
	for line := range strings.SplitSeq(h.read("modules-1"), "\n") {
		equal(t, "whether a warm rank has the module "+line, slices.Contains(warmModules, line), true)
	}
	firstIncident := h.warmRun().Incidents[0]
	equal(t, "the cause of the first hang", string(firstIncident.Cause), "rank-stuck")
	equal(t, "whether the hook was missed", strings.Contains(j.stderr.String(), "stepwatch's hook"), false)
}
