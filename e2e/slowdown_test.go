package e2e

import (
	"os"
	"strings"
	"testing"
)

// The job keeps each pace until stepwatch has seen that pace, so a crowded machine only makes these tests longer.
const slowdownCommand = "stepwatch --verbose --timeout 5 --startup-timeout 120 python slowdown.py "

func TestASlowdownIsTracedToItsNodeRankAndLine(t *testing.T) {
	h := slowTest(t)
	h.copyTestdata("slowdown.py")
	h.withEnv("STEPWATCH_LEADER="+freeAddress(t), "STEPWATCH_NODES=2", "STEPWATCH_SECRET=0123456789abcdef-hush")
	leader, agent := h.startPeer(0, slowdownCommand+"2"), h.startPeer(1, slowdownCommand+"2")

	leader.awaitOutput("usual step rate")
	h.write("slow", "")
	leader.awaitOutput(`warning: the job has slowed down from [\d.]+ to [\d.]+ \w+ per \w+; ` +
		`the other ranks wait for rank 1 on pod1; the extra time goes to load_batch \(slowdown.py:\d+\) > sleep`)
	must(t, os.Remove(h.path("slow")))
	leader.awaitOutput("sped up")
	h.write("done", "")
	wantAllExit(0, leader, agent)

	h.wantRunSummary("1 attempts")
	slowdown := h.latestRun().Attempts[0].Slowdowns[0]
	namesRank := slowdown.Rank != nil && *slowdown.Rank == 1
	if !namesRank || slowdown.Node != "pod1" || !slowdown.Ended.After(slowdown.Started) {
		t.Errorf("the record has %+v", slowdown)
	}
}

func TestAnEvaluationThatSendsBeatsIsNoSlowdown(t *testing.T) {
	h := slowTest(t)
	h.copyTestdata("slowdown.py")
	j := h.command(splitArgs(slowdownCommand + "1")...).start()

	j.awaitOutput("usual step rate")
	h.write("evaluate", "")
	j.awaitOutput("few steps, because the job evaluates or saves")
	h.write("done", "")
	must(t, os.Remove(h.path("evaluate")))
	equal(t, "the number of slowdowns", strings.Count(j.wantExit(0).stderr.String(), "slowed down"), 0)
}
