package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
)

// sleeperScript is a job that costs no CPU. A rank prints steps while the file "step-RANK" exists, fails once for a
// file "crash-RANK", and ends when "done-RANK" appears. The rank appends its start, each SIGUSR1 and its end to the
// file "notes", as "EVENT ATTEMPT RANK". It sleeps by reading from an empty FIFO, which needs no child process.
const sleeperScript = `
note() { echo "$1 $STEPWATCH_ATTEMPT $RANK" >>notes; }
trap 'note USR1' USR1
note start
exec 3<>idle
step=0
until [ -e "done-$RANK" ]; do
	if [ -e "step-$RANK" ]; then
		step=$((step + 1))
		echo "step $step"
	fi
	if [ -e "crash-$RANK" ]; then
		rm "crash-$RANK"
		exit 3
	fi
	read -r -t 0.3 -u 3
done
note end
`

// sleeperStepwatch is the start of a command line that supervises sleeperScript.
const sleeperStepwatch = `stepwatch --timeout 4 --startup-timeout 120 --progress-regex ^step.(\d+) `

// writeSleeperJob writes sleeperScript to "job.sh". Only the given ranks will print steps.
func (h *home) writeSleeperJob(steppingRanks ...int) {
	h.write("job.sh", sleeperScript)
	h.shell(0, "mkfifo idle")
	for _, rank := range steppingRanks {
		h.write(fmt.Sprint("step-", rank), "")
	}
}

// proxiedPeers is two peers that run sleeperScript, with a proxy between them.
type proxiedPeers struct {
	*home
	network       *faultyProxy
	leader, agent *job
}

// startProxiedPeers returns when the agent has joined the leader. Only the given ranks print steps.
func (h *home) startProxiedPeers(flags string, steppingRanks ...int) proxiedPeers {
	h.withEnv("STEPWATCH_SECRET=0123456789abcdef-hush", "STEPWATCH_NODES=2", "WORLD_SIZE=2")
	h.writeSleeperJob(steppingRanks...)
	address := freeAddress(h.t)
	p := proxiedPeers{home: h, network: newFaultyProxy(h.t, address)}
	p.leader = h.startPeer(0, sleeperStepwatch+flags+" --leader "+address+" bash job.sh")
	p.agent = h.startPeer(1, sleeperStepwatch+flags+" --leader "+p.network.address+" bash job.sh")
	h.awaitNotes("start 1", 2)
	p.agent.awaitOutput("step 3")
	p.awaitJoined()
	return p
}

// awaitJoined waits until the leader's dump includes the agent's node.
func (p proxiedPeers) awaitJoined() {
	eventually(p.t, "both peers to be seen", func() bool {
		dump := p.start("dump", "--json")
		eventually(p.t, "the dump", dump.hasEnded)
		return strings.Contains(dump.stdout.String(), `"pod1"`)
	})
}

// finish lets the job end, and checks that the run had the given number of attempts on both nodes.
func (p proxiedPeers) finish(attempts int) {
	p.write("done-0", "")
	p.write("done-1", "")
	wantAllExit(0, p.leader, p.agent)
	equal(p.t, "the number of starts", p.countNotes("start"), 2*attempts)
	equal(p.t, "the number of ends", p.countNotes("end"), 2)
}

func TestBrokenConnectionDoesNotEndASteppingJob(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	t.Run("closed, and healed", func(t *testing.T) {
		// Only the agent's rank takes steps, so the leader sees no step while the connection is down.
		p := quickTest(t).startProxiedPeers("", 1)
		p.network.setFault(connectionsClosed)
		p.leader.awaitOutput("no answer from pod1")
		p.leader.signal(syscall.SIGUSR1)
		p.awaitNotes("USR1 1 0", 1)
		sleepSeconds(5) // This is longer than --timeout.
		p.network.setFault(networkIsHealthy)
		p.leader.awaitOutput("in touch with pod1 again")
		p.awaitNotes("USR1 1 1", 1) // The signal that the agent has missed arrives now.
		p.finish(1)
	})
	t.Run("reset for good, and the agent ends first", func(t *testing.T) {
		p := quickTest(t).startProxiedPeers("", 0, 1)
		p.network.setFault(connectionsReset)
		p.agent.awaitOutput("this node has no leader")
		p.write("done-1", "")
		p.agent.wantExit(0)
		sleepSeconds(1)
		p.finish(1)
	})
}

// The agent carries out a call, but its answer is lost. The leader repeats the call on the next connection.
func TestRepeatedCallIsCarriedOutOnce(t *testing.T) {
	t.Parallel()
	t.Run("a signal", func(t *testing.T) {
		p := quickTest(t).startProxiedPeers("", 0, 1)
		p.network.setFault(agentIsMuted)
		p.leader.signal(syscall.SIGUSR1)
		p.awaitNotes("USR1 1 1", 1)
		p.network.setFault(networkIsHealthy)
		p.awaitJoined()
		sleepSeconds(1)
		p.finish(1)
		equal(t, "the number of signals", p.countNotes("USR1"), 2)
	})
	t.Run("a launch", func(t *testing.T) {
		skipIfShort(t)
		p := quickTest(t).startProxiedPeers("--backoff 2", 0, 1)
		p.write("crash-1", "")
		p.leader.awaitOutput("action +restart")
		p.network.setFault(agentIsMuted)
		p.awaitNotes("start 2 0", 1)
		sleepSeconds(1)
		p.network.setFault(networkIsHealthy)
		p.awaitNotes("start 2 1", 1)
		p.awaitJoined()
		p.finish(2)
	})
}

// The connection breaks during the backoff, so the agent misses the launch of the second attempt.
func TestRestartReachesAPeerThatWasCutOff(t *testing.T) {
	skipIfShort(t)
	p := quickTest(t).startProxiedPeers("--backoff 2", 0, 1)
	p.write("crash-1", "")
	p.leader.awaitOutput("action +restart")
	p.network.setFault(connectionsReset)
	p.leader.awaitOutput("no answer from pod1")
	sleepSeconds(1)
	p.network.setFault(networkIsHealthy)
	p.awaitNotes("start 2 1", 1)
	p.awaitJoined()
	p.finish(2)
}

func TestKilledAgentIsRecognisedBehindAProxy(t *testing.T) {
	skipIfShort(t)
	p := quickTest(t).startProxiedPeers("", 0, 1)
	p.agent.signal(syscall.SIGKILL)
	matches(t, p.leader.wantExit(137).stderr.String(), `node-lost: stepwatch was killed on pod1`)
}

// The leader's rank crashes while the agent is silent. The cause must be node-lost, because gpu-fault could get
// a healthy node drained.
func TestCrashBesideASilentNodeIsNoGPUFault(t *testing.T) {
	skipIfShort(t)
	p := quickTest(t).startProxiedPeers("", 0, 1)
	p.network.setFault(agentIsMuted)
	p.leader.awaitOutput("no answer from pod1")
	p.write("crash-0", "")
	p.leader.awaitOutput(`cause +node-lost: no answer from pod1\n(?s:.*)the job then failed`)
	p.write("done-1", "")
	p.agent.wantExit(0)
	eventually(t, "the leader's exit", p.leader.hasEnded)
}
