package e2e

import (
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// startPeersWithBlockedLaunch starts a leader and an agent. The exec of the agent's command blocks, as it would on a
// stalled file system, because the test holds a lease on the command's file. Calling release ends the lease.
func startPeersWithBlockedLaunch(h *home) (leader, agent *job, release func()) {
	h.withEnv("STEPWATCH_LEADER="+freeAddress(h.t), "STEPWATCH_NODES=2")
	program, err := os.Open(h.write("blocked", "#!/bin/sh\nexec sleep 600\n"))
	must(h.t, err)
	_, err = unix.FcntlInt(program.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	need(h.t, err == nil, "file leases")
	leader = h.startPeer(0, "stepwatch sleep 600")
	agent = h.startPeer(1, "stepwatch ./blocked")
	// The kernel reports another type of lease as soon as a process waits for the file.
	eventually(h.t, "the exec to block", func() bool {
		lease, _ := unix.FcntlInt(program.Fd(), unix.F_GETLEASE, 0)
		return lease != unix.F_WRLCK
	})
	return leader, agent, func() { program.Close() }
}

func TestAgentWhoseLaunchIsBlocked(t *testing.T) {
	t.Parallel()
	t.Run("obeys TERM", func(t *testing.T) {
		h := quickTest(t)
		leader, agent, release := startPeersWithBlockedLaunch(h)
		agent.signal(syscall.SIGTERM)
		agent.awaitOutput("its launch is blocked")
		eventually(t, "the agent's exit", func() bool { return processState(agent.Process.Pid) == "" })
		release()
		wantAllExit(143, leader, agent)
		// Until its exec completes, the late command still has the keeper's name. So wait for the helpers too.
		eventually(t, "the end of the late command", func() bool { return len(h.processesWithHelpers()) == 0 })
	})
	t.Run("keeps a signal for its command", func(t *testing.T) {
		skipIfShort(t)
		h := quickTest(t)
		leader, agent, release := startPeersWithBlockedLaunch(h)
		agent.signal(syscall.SIGUSR1)
		sleepSeconds(1) // The signal arrives while the launch is still blocked.
		release()
		wantAllExit(128+int(syscall.SIGUSR1), leader, agent)
	})
}
