package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
)

// sleeper is a job that costs no CPU. It steps while the file "step-RANK" exists, fails once for a file
// "crash-RANK", and ends when "done-RANK" appears. It notes its starts, its signals and its end.
const sleeper = `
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

// proxiedPeers is two peers that run sleeper, with a proxy between them.
type proxiedPeers struct {
	*home
	network       *proxy
	leader, agent *job
}

func (h *home) withSleeper(stepping ...int) {
	h.write("job.sh", sleeper)
	h.shell(0, "mkfifo idle")
	for _, rank := range stepping {
		h.write(fmt.Sprint("step-", rank), "")
	}
}

const sleeperFlags = `stepwatch --timeout 4 --startup-timeout 120 --progress-regex ^step.(\d+) `

// startProxiedPeers returns when both peers have joined. Only the given ranks report steps.
func (h *home) startProxiedPeers(flags string, stepping ...int) proxiedPeers {
	h.withEnv("STEPWATCH_SECRET=0123456789abcdef-hush", "STEPWATCH_NODES=2", "WORLD_SIZE=2")
	h.withSleeper(stepping...)
	address := freeAddress(h.t)
	p := proxiedPeers{home: h, network: newProxy(h.t, address)}
	p.leader = h.startPeer(0, sleeperFlags+flags+" --leader "+address+" bash job.sh")
	p.agent = h.startPeer(1, sleeperFlags+flags+" --leader "+p.network.address+" bash job.sh")
	h.awaitNotes("start 1", 2)
	p.agent.awaitOutput("step 3")
	p.awaitJoined()
	return p
}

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
	equal(p.t, "the starts", strings.Count(p.read("notes"), "start"), 2*attempts)
	equal(p.t, "the ends", strings.Count(p.read("notes"), "end"), 2)
}

func TestBrokenConnectionDoesNotEndASteppingJob(t *testing.T) {
	t.Parallel()
	t.Run("closed, and healed", func(t *testing.T) {
		p := quickTest(t).startProxiedPeers("", 1) // the leader's own rank is idle, so the leader sees no step meanwhile
		p.network.set(closed)
		p.leader.awaitOutput("no word from pod1")
		p.leader.signal(syscall.SIGUSR1)
		p.awaitNotes("USR1 1 0", 1)
		sleepSeconds(5)
		p.network.set(noFault)
		p.leader.awaitOutput("in touch with pod1 again")
		p.awaitNotes("USR1 1 1", 1)
		p.finish(1)
	})
	t.Run("reset for good, and the agent ends first", func(t *testing.T) {
		p := quickTest(t).startProxiedPeers("", 0, 1)
		p.network.set(reset)
		p.agent.awaitOutput("this node has no leader")
		p.write("done-1", "")
		p.agent.wantExit(0)
		sleepSeconds(1)
		p.finish(1)
	})
}

func TestRepeatedCallIsCarriedOutOnce(t *testing.T) {
	t.Parallel()
	t.Run("a signal", func(t *testing.T) {
		p := quickTest(t).startProxiedPeers("", 0, 1)
		p.network.set(answersLost)
		p.leader.signal(syscall.SIGUSR1)
		p.awaitNotes("USR1 1 1", 1)
		p.network.set(noFault)
		p.awaitJoined()
		sleepSeconds(1)
		p.finish(1)
		equal(t, "the signals", strings.Count(p.read("notes"), "USR1"), 2)
	})
	t.Run("a launch", func(t *testing.T) {
		p := quickTest(t).startProxiedPeers("--backoff 2", 0, 1)
		p.write("crash-1", "")
		p.leader.awaitOutput("action +restart")
		p.network.set(answersLost)
		p.awaitNotes("start 2 0", 1)
		sleepSeconds(1)
		p.network.set(noFault)
		p.awaitNotes("start 2 1", 1)
		p.awaitJoined()
		p.finish(2)
	})
}

func TestRestartReachesAPeerThatWasCutOff(t *testing.T) {
	p := quickTest(t).startProxiedPeers("--backoff 2", 0, 1)
	p.write("crash-1", "")
	p.leader.awaitOutput("action +restart")
	p.network.set(reset)
	p.leader.awaitOutput("no word from pod1")
	sleepSeconds(1)
	p.network.set(noFault)
	p.awaitNotes("start 2 1", 1)
	p.awaitJoined()
	p.finish(2)
}

func TestKilledAgentIsRecognisedBehindAProxy(t *testing.T) {
	p := quickTest(t).startProxiedPeers("", 0, 1)
	p.agent.signal(syscall.SIGKILL)
	matches(t, p.leader.wantExit(137).stderr.String(), `node-lost: stepwatch was killed on pod1`)
}

func TestCrashBesideASilentNodeIsNoGPUFault(t *testing.T) {
	p := quickTest(t).startProxiedPeers("", 0, 1)
	p.network.set(answersLost)
	p.leader.awaitOutput("no word from pod1")
	p.write("crash-0", "")
	p.leader.awaitOutput(`cause +node-lost: no word from pod1\n(?s:.*)the job then failed`)
	p.write("done-1", "")
	p.agent.wantExit(0)
	eventually(t, "the leader's exit", p.leader.hasEnded)
}
