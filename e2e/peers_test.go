package e2e

// Peers are stepwatches that run side by side, one on each node, with no stepwatch above them. The first peer is the
// leader, and the others are its agents. In these tests the peers meet on loopback.

import (
	"fmt"
	"net"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
)

// portsTried counts the ports that freeAddress has tried, so that no two tests get the same port.
var portsTried atomic.Int32

// freeAddress returns an unused address on loopback. The port is below the range that the kernel hands out, so no other
// connection takes the port before the test does.
func freeAddress(t testing.TB) (address string) {
	eventually(t, "a free port", func() bool {
		address = fmt.Sprint("127.0.0.1:", 21000+portsTried.Add(1))
		listener, err := net.Listen("tcp", address)
		return err == nil && listener.Close() == nil
	})
	return address
}

// startPeer starts a command with the variables of a pod in an indexed Kubernetes Job. The node's name is "podINDEX".
func (h *home) startPeer(index int, command string) *job {
	variables := fmt.Sprintf("JOB_COMPLETION_INDEX=%[1]d RANK=%[1]d NODE_NAME=pod%[1]d", index)
	return h.command(splitArgs(variables + " " + command)...).start()
}

// startLockstepPeers starts peers that each run one rank of lockstepScript. It returns when all ranks take steps, and
// all peers have joined the leader.
func (h *home) startLockstepPeers(count int, flags string) (peers []*job) {
	train := h.writeLockstepJob(count)
	h.withEnv("STEPWATCH_LEADER="+freeAddress(h.t), fmt.Sprint("STEPWATCH_NODES=", count))
	for index := range count {
		peers = append(peers, h.startPeer(index, "stepwatch --timeout 3 --startup-timeout 120 "+flags+" "+train))
	}
	h.awaitNotes("stepping 1", count)
	eventually(h.t, "all peers to join", func() bool { return h.countRanksInDump() == count })
	return peers
}

func (h *home) countRanksInDump() (count int) {
	dump := decodeStdout[struct{ Groups []struct{ Ranks []int } }](h.run(0, "dump", "--json"))
	for _, group := range dump.Groups {
		count += len(group.Ranks)
	}
	return count
}

func wantAllExit(code int, jobs ...*job) {
	for _, j := range jobs {
		j.wantExit(code)
	}
}

func TestPeers(t *testing.T) {
	t.Parallel()
	const (
		secret        = "STEPWATCH_SECRET=0123456789abcdef-hush"
		leader, agent = 0, 1
	)
	t.Run("restart behind a barrier", func(t *testing.T) {
		skipIfShort(t)
		h := quickTest(t).withEnv(secret)
		peers := h.startLockstepPeers(3, "--collect env")
		h.write("crash-1", "")
		h.awaitNotes("stepping 2", 3)
		h.write("hang-2", "")
		h.awaitNotes("stepping 3", 3)
		h.write("done", "")
		wantAllExit(0, peers...)
		// All notes of one attempt come before the first note of the next attempt.
		matches(t, h.read("notes"),
			`(?s)^(?:(?:start|stepping|SIGTERM|saved) 1 [^\n]*\n)+(?:\w+ 2 [^\n]*\n)+(?:\w+ 3 [^\n]*\n)+$`)
		matches(t, peers[leader].stderr.String(), `crash: pod1: rank 1 failed with KeyError`, `rank 2 +pod2, pid`)
		h.wantRunSummary("3 attempts; crash [1] restart; rank-stuck [2] restart")
		// --collect has run on the stuck rank's node, and its output does not reveal the secret.
		matches(t, h.latestRun().Incidents[1].Collected[0].Output, `NODE_NAME=pod2`)
		h.shell(0, "! grep -r hush .local")
	})
	t.Run("share a secret through the home, and refuse another secret", func(t *testing.T) {
		skipIfShort(t)
		h := quickTest(t)
		peers := h.startLockstepPeers(2, "")
		stranger := h.startPeer(1, secret+" stepwatch true").wantExit(0)
		matches(t, stranger.stderr.String(), `no leader: .*another job's secret`)
		h.write("done", "")
		wantAllExit(0, peers...)
		equal(t, "the leader's messages", peers[leader].stderr.String(), "")
	})
	t.Run("end together", func(t *testing.T) {
		h := quickTest(t)
		peers := h.startLockstepPeers(2, "")
		peers[agent].signal(syscall.SIGTERM)
		wantAllExit(15, peers...) // The ranks exit with the signal's number.
		equal(t, "the number of saves", h.countNotes("saved"), 2)
		h.wantRunSummary("1 attempts")
	})
	t.Run("stop when one is killed", func(t *testing.T) {
		skipIfShort(t)
		h := quickTest(t)
		peers := h.startLockstepPeers(2, "--timeout 0")
		peers[agent].signal(syscall.SIGKILL)
		matches(t, peers[leader].wantExit(137).stderr.String(),
			`node-lost: stepwatch was killed on pod1`,
			`stop: the job cannot start again without pod1`)
		h.wantCordonedNodes("")
	})
	t.Run("never restart without their leader", func(t *testing.T) {
		skipIfShort(t)
		h := quickTest(t)
		peers := h.startLockstepPeers(2, "")
		peers[leader].signal(syscall.SIGKILL)
		matches(t, peers[agent].wantExit(124).stderr.String(),
			`this node has no leader`,
			`stop: this node has no leader, and never restarts alone`)
		equal(t, "the number of starts", h.countNotes("start"), 2)
	})
	t.Run("outlast a leader that is stopped", func(t *testing.T) {
		h := slowTest(t)
		peers := h.startLockstepPeers(2, "")
		peers[leader].signal(syscall.SIGSTOP)
		peers[agent].awaitOutput(`this node has no leader`)
		sleepSeconds(5)
		peers[leader].signal(syscall.SIGCONT)
		eventually(t, "the agent's return", func() bool { return h.countRanksInDump() == 2 })
		h.write("done", "")
		wantAllExit(0, peers...)
		h.wantRunSummary("1 attempts")
	})
}

// For a job on one node, stepwatch opens no network port: all of its sockets must be Unix sockets.
func TestNothingListensOnOneNode(t *testing.T) {
	h := quickTest(t)
	j := h.start("sh", "-c", "echo up; sleep 600")
	j.awaitOutput("up")
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", j.Process.Pid))
	sockets := 0
	for _, path := range descriptors {
		// Only a socket has this attribute. A table of Unix sockets may lack one that has just been opened.
		protocol := make([]byte, 64)
		if length, err := syscall.Getxattr(path, "system.sockprotoname", protocol); err == nil {
			sockets++
			matches(t, string(protocol[:length]), `^UNIX`)
		}
	}
	equal(t, "whether any socket was seen", sockets > 0, true)
	j.signal(syscall.SIGTERM)
	j.wantExit(143)
}
