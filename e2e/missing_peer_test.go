package e2e

import (
	"strings"
	"testing"
)

func TestLeaderWarnsOfAPeerThatNeverJoins(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const warning = `warning: 1 of the \d nodes did not join`
	t.Run("while the job runs", func(t *testing.T) {
		h := slowTest(t)
		address := freeAddress(t)
		h.withEnv("STEPWATCH_LEADER="+address, "STEPWATCH_NODES=3")
		h.writeSleeperJob(0, 1, 2)
		leader := h.startPeer(0, sleeperStepwatch+"bash job.sh")
		punctual := h.startPeer(1, sleeperStepwatch+"bash job.sh")
		leader.awaitOutput(warning + ` \(node rank 2\).*; check .* --nodes 3, can reach ` + address)

		late := h.startPeer(2, sleeperStepwatch+"bash job.sh")
		leader.awaitOutput("all 3 nodes have joined")
		for _, name := range []string{"done-0", "done-1", "done-2"} {
			h.write(name, "")
		}
		wantAllExit(0, leader, punctual, late)
		equal(t, "the number of warnings", strings.Count(leader.stderr.String(), "warning"), 1)
		h.wantRunSummary("1 attempts")
	})
	t.Run("at the end of a short job", func(t *testing.T) {
		h := quickTest(t).withEnv("STEPWATCH_LEADER="+freeAddress(t), "STEPWATCH_NODES=2")
		leader := h.startPeer(0, "stepwatch true").wantExit(0)
		matches(t, leader.stderr.String(), `^stepwatch: `+warning+` \(node rank 1\).*STEPWATCH_SECRET.*\n$`)
	})
}
